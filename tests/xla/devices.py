"""Real XLA collectives without an accelerator: N CPU devices in one process, each driven by a thread that stands for
a rank. Start the process with `test_launches.devices(N)` in its environment, and call `run`."""

import json
import os
import queue
import re
import threading
import traceback
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import pjrt
from torch_xla.debug import metrics

from hpcddp.backends.choice import choose
from hpcddp.backends.hardware import find_hardware
from hpcddp.backends.xla import XlaBackend
from hpcddp.launch.channel import Channel
from hpcddp.launch.job import Job
from hpcddp.launch.progress import Progress
from hpcddp.launch.topology import Topology, own_rank_info
from hpcddp.world import World


class ThreadChannel(Channel):
    """The host channel between threads. `shared` is the same `_Shared` for all of them."""

    name = "threads"

    def __init__(self, rank, shared):
        self.rank, self.size, self._shared = rank, shared.gate.parties, shared

    def _gather(self, raw, everywhere):
        self._shared.board[self.rank] = raw
        self.barrier()
        rows = np.stack(self._shared.board)
        self.barrier()
        return rows

    def sum(self, array):
        return self._gather(array, True).sum(0)

    def barrier(self):
        self._shared.gate.wait()

    def _broadcast(self, raw, root):
        raw[...] = self._gather(raw, True)[root]

    def _send(self, raw, to):
        self._shared.mail[self.rank, to].put(raw.copy())

    def _receive(self, raw, source):
        raw[...] = self._shared.mail[source, self.rank].get()


class _Shared:
    def __init__(self, size):
        self.gate, self.board = threading.Barrier(size), [None] * size
        self.mail = {(source, to): queue.Queue() for source in range(size) for to in range(size)}


def _share_compilations(gate):
    """Devices meet in a collective only if they run one program, so the first compiles it and the others find it in
    the cache. It follows that all ranks must trace the very same graph, which is also what Trainium is best at."""
    real = torch_xla._XLAC._xla_step_marker

    def step_marker(*args, wait=False, **kwargs):
        for turn in range(gate.parties):
            gate.wait()
            if turn == xr.global_ordinal():
                compiled = metrics.counter_value("UncachedCompile")
                real(*args, wait=False, **kwargs)
                assert turn == 0 or metrics.counter_value("UncachedCompile") == compiled, "ranks traced other graphs"
        gate.wait()
        xm.wait_device_ops()
        gate.wait()

    torch_xla._XLAC._xla_step_marker = step_marker


def _open_world(shared):
    xm.set_replication(torch_xla.device(), xm.get_xla_supported_devices())
    rank, size = xr.global_ordinal(), shared.gate.parties
    topology = Topology(rank, [own_rank_info()] * size)
    job = SimpleNamespace(
        rank=rank, size=size, channel=ThreadChannel(rank, shared), topology=topology, progress=Progress()
    )
    job.first_reason = partial(Job.first_reason, job)
    backend = XlaBackend(job, choose("xla", find_hardware()))
    backend.device = torch_xla.device()
    backend._check_world()
    return World(job, backend)


def run(function):
    """Call `function(world)` on every rank, and give rank 0's result. Once in a process."""
    shared, results = _Shared(int(os.environ["CPU_NUM_DEVICES"])), {}

    def on_each_device(_):
        try:
            world = _open_world(shared)
            results[world.rank] = function(world)
        except BaseException:  # the other threads are waiting for this one
            traceback.print_exc()
            os._exit(1)

    _share_compilations(shared.gate)
    pjrt.spawn_threads(on_each_device)
    return results[0]


def count(metric):
    """How often XLA has compiled ("CompileTime") or executed ("ExecuteTime") a graph, over all devices."""
    return (metrics.metric_data(metric) or [0])[0]


def collectives(tensors):
    """The kind of each collective in the graph that would compute these tensors, and the elements that it produces."""
    hlo = torch_xla._XLAC._get_xla_tensors_hlo(tensors)
    return [
        (kind, sum(int(np.prod(json.loads(shape))) for shape in re.findall(r"f32(\[[0-9,]+\])", result)))
        for result, kind in re.findall(r"= (.*?) (all-reduce|reduce-scatter|all-gather)\(", hlo)
    ]
