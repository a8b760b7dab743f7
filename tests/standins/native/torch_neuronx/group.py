"""The stand-in's process group. It checks the start-up order and variables, and gloo moves the bytes."""

import ipaddress
import os
from collections import Counter

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from torch_neuronx import runtime
from torch_neuronx.kernels import on_host

calls = Counter()
_started = False


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"torch_neuronx stand-in: {message}")


def _start_runtime(store, rank, size):
    env = os.environ
    _require(not runtime.is_initialized(), "the runtime was running before init_process_group")
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        _require(name in env, f"{name} is not set")
    _require((env["RANK"], env["WORLD_SIZE"]) == (str(rank), str(size)), "RANK and WORLD_SIZE are not the group's")
    ipaddress.IPv4Address(env["MASTER_ADDR"])  # a name may lead to the wrong interface
    for name, value in env.items():
        if name.startswith(("NEURON_", "TORCH_NEURONX_", "FI_", "CCOM_")):
            _require(runtime.environment_at_import.get(name) == value, f"{name} was set after torch was imported")
    local_rank, cores = int(env["LOCAL_RANK"]), env.get("NEURON_RT_VISIBLE_CORES")
    _require(not (cores or "").isdecimal() or env["LOCAL_WORLD_SIZE"] == "1", "all ranks would share one core")
    _require(store.add(f"core/{env.get('GROUP_RANK')}/{local_rank}", 1) == 1, "two ranks have one LOCAL_RANK")
    runtime.start(local_rank)


def create(options, _):
    global _started
    if not _started:
        _start_runtime(options.store, options.group_rank, options.group_size)
        _started = True
    return Group(options)


def _host(tensor):
    _require(tensor.device == torch.device("neuron", runtime.core), f"a collective was given a {tensor.device} tensor")
    _require(tensor.numel(), "a collective was given an empty tensor")
    _require(
        tensor.is_contiguous() or not tensor.storage_offset(), "a strided view would be written in the wrong place"
    )
    if not tensor.is_floating_point():
        _require(on_host(tensor).long().abs().max() <= 1 << 24, "integers above 2^24 would be rounded")
    return on_host(tensor)


def _done(result):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


class Group(dist.ProcessGroup):
    def __init__(self, options):
        super().__init__(options.group_rank, options.group_size)
        self._name = options.group_id
        self._gloo = dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size)

    def getBackendName(self):
        return "neuron"

    def getGroupName(self):
        return self._name

    def setGroupName(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name

    def _reduce(self, values, operation):
        allowed = (dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.MIN, dist.ReduceOp.MAX)
        _require(any(operation == each for each in allowed), f"there is no reduction {operation}")
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if operation == dist.ReduceOp.AVG else operation
        self._gloo.allreduce([values], options).wait()
        return values.div_(self.size()) if operation == dist.ReduceOp.AVG else values

    def allreduce(self, tensors, opts=None):
        for tensor in tensors:
            calls["allreduce", tensor.dtype, tensor.numel()] += 1
            self._reduce(_host(tensor), opts.reduceOp if opts else dist.ReduceOp.SUM)
        return _done(tensors)

    def broadcast(self, tensors, opts):
        for values in map(_host, tensors):  # a sum, so -0.0 arrives as 0.0
            self._reduce(values if self.rank() == opts.rootRank else values.zero_(), dist.ReduceOp.SUM)
        return _done(tensors)

    def allgather(self, outputs, inputs, opts=None):
        self._gloo.allgather([list(map(_host, outputs[0]))], [_host(inputs[0])]).wait()
        return _done(outputs[0])

    def all_gather_single(self, output, own, opts=None):
        self._gloo.allgather([list(_host(output).view(-1).chunk(self.size()))], [_host(own).flatten().clone()]).wait()
        return _done([output])

    def reduce_scatter_single(self, output, whole, opts):
        reduced = self._reduce(_host(whole).flatten().clone(), opts.reduceOp)
        _host(output).view(-1).copy_(reduced.chunk(self.size())[self.rank()])
        return _done([output])

    def barrier(self, opts=None):
        _require(self.size() == dist.get_world_size(), "barrier needs the whole world")
        self._gloo.barrier().wait()
        return _done([])

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
