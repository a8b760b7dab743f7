"""Real XLA collectives: two CPU devices in one process, each driven by a thread that stands for a rank."""

import copy
import json
import os
import queue
import re
import threading
import traceback
from types import SimpleNamespace

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla.debug import metrics

import hpcddp
from hpcddp.backends.choice import choose
from hpcddp.backends.hardware import find_hardware
from hpcddp.backends.xla import XlaBackend
from hpcddp.checks.reduction.checksum import ReductionAudit
from hpcddp.checks.reduction.diagnosis import ExpectedScale
from hpcddp.data.order import samples_at
from hpcddp.launch.channel import Channel
from hpcddp.launch.progress import Progress
from hpcddp.launch.topology import Topology, own_seat
from hpcddp.tensors.nested import take_rows
from hpcddp.tensors.transfer import gather_whole
from hpcddp.world import World
from tests import oracle, workloads
from tests.xla import models

SIZE, STEPS, BATCH, CLIP = 2, 5, 8, 0.02
CASES = [(strategy, workload) for strategy in ("ddp", "zero1", "fsdp") for workload in (workloads.Odd, models.Masked)]
gate = threading.Barrier(SIZE)
board = [None] * SIZE
mail = {(source, to): queue.Queue() for source in range(SIZE) for to in range(SIZE)}


class ThreadChannel(Channel):
    name, size = "threads", SIZE

    def __init__(self, rank):
        self.rank = rank

    def _gather(self, raw, everywhere):
        board[self.rank] = raw
        gate.wait()
        rows = np.stack(board)
        gate.wait()
        return rows

    def sum(self, array):
        return self._gather(array, True).sum(0)

    def barrier(self):
        gate.wait()

    def _broadcast(self, raw, root):
        raw[...] = self._gather(raw, True)[root]

    def _send(self, raw, to):
        mail[self.rank, to].put(raw.copy())

    def _receive(self, raw, source):
        raw[...] = mail[source, self.rank].get()


def share_compilations():
    """Devices meet in a collective only if they run one program, so the first compiles it and the second finds it
    in the cache. It follows that a case hangs unless both ranks trace the very same graph."""
    real, returned = torch_xla._XLAC._xla_step_marker, threading.Event()

    def programs_ready():
        return xr.get_num_cached_compilation_graph(), metrics.counter_value("CachedCompile")

    def step_marker(*args, wait=False, **kwargs):
        gate.wait()
        returned.clear()
        before = programs_ready()
        gate.wait()
        # The first thread's call may not return before the collective has, so the cache says when to follow.
        while xr.global_ordinal() and programs_ready() == before and not returned.wait(0.002):
            pass
        real(*args, wait=False, **kwargs)
        returned.set()
        gate.wait()
        xm.wait_device_ops()
        gate.wait()

    torch_xla._XLAC._xla_step_marker = step_marker


def open_world():
    xm.set_replication(torch_xla.device(), xm.get_xla_supported_devices())
    rank = xr.global_ordinal()
    topology = Topology(rank, [own_seat()] * SIZE)
    job = SimpleNamespace(rank=rank, size=SIZE, channel=ThreadChannel(rank), topology=topology, progress=Progress())
    backend = XlaBackend(job, choose("xla", find_hardware()))
    backend.device = torch_xla.device()
    backend._check_world()
    return World(job, backend)


def count(metric):
    return (metrics.metric_data(metric) or [0])[0]


def collectives(tensors):
    """The number of elements that each kind of collective produces, in the graph that would compute these tensors."""
    found = dict.fromkeys(["all-reduce", "reduce-scatter"], 0)
    for result, kind in re.findall(
        r"= (.*?) (all-reduce|reduce-scatter)\(", torch_xla._XLAC._get_xla_tensors_hlo(tensors)
    ):
        found[kind] += sum(int(np.prod(json.loads(shape))) for shape in re.findall(r"f32(\[[0-9,]+\])", result))
    return found


def train(world, strategy, workload, start):
    model = copy.deepcopy(start)
    if world.rank:  # only rank 0's weights count
        for parameter in model.parameters():
            parameter.detach().zero_()
    engine = hpcddp.parallelize(
        world, model, loss=workload.loss, optimizer=oracle.sgd(0.1), strategy=strategy, microbatches=2, clip_norm=CLIP
    )
    inner, backend, seen = engine._strategy, world.backend, {"findings": []}
    reduction_audit = ReductionAudit(world.job, inner.names.shapes)
    reduction_audit.armed = strategy != "fsdp"
    if reduction_audit.armed:
        inner.hook_gradients(lambda name, _, gradient: reduction_audit.capture(name, gradient))
        inner.on_begin.append(reduction_audit.forget)

    def end_step():
        seen["collectives"] = collectives([inner.norm, inner.totals, *inner.parameters.values()])
        XlaBackend.end_step(backend)

    dataset, collate = workload.dataset(), getattr(workload, "collate", torch.utils.data.default_collate)
    backend.end_step = end_step
    for step in range(STEPS):
        indices = samples_at(np.arange(step * BATCH, (step + 1) * BATCH), 1234, len(dataset))
        compiled = count("CompileTime")
        engine.forward_backward(*collate([dataset[int(index)] for index in indices.reshape(SIZE, -1)[world.rank]]))
        engine.step()
        if reduction_audit.armed:
            claim = ExpectedScale(inner.local_totals.cpu()[1].item(), float(inner.clip_factor.cpu()), 2)
            findings, _, (seen["audited"], _) = reduction_audit.verify(step + 1, inner.gradient_pieces(), claim)
            seen["findings"] += map(str, findings)
    del backend.end_step
    executed = count("ExecuteTime")
    whole = gather_whole(world.job, inner.pieces(), ("weights", "grads", "optimizer"))
    gate.wait()
    seen["late_compilations"], seen["graphs_to_read"] = count("CompileTime") - compiled, count("ExecuteTime") - executed
    gate.wait()
    # Rank 0 gets two batches, the second short, and rank 1 gets one.
    held_out = collate([workload.eval_dataset()[index] for index in range(11)])
    batches = [take_rows(held_out, 11, slice(at, at + 4)) for at in (0, 4, 8)][world.rank :: SIZE]
    seen |= {"loss": engine.loss(), "norm": engine.grad_norm(), "evaluation": engine.evaluate(batches)}
    replicas = world.job.channel.allgather(
        [each.detach().cpu().numpy().tobytes() for each in inner.parameters.values()]
    )
    seen["replicas_agree"] = len(set(map(tuple, replicas))) == 1
    return seen, whole, held_out


def judge(workload, seen, whole, held_out):
    model, history = oracle.train(workload, STEPS, BATCH, oracle.sgd(0.1), clip=(CLIP,))
    named = dict(model.named_parameters())
    inputs, target = held_out
    loss = workload.loss(model(**inputs) if isinstance(inputs, dict) else model(inputs), target)
    return seen | {
        "weights_gap": max((whole[f"weights/{name}"] - each).abs().max().item() for name, each in named.items()),
        "grads_gap": max((whole[f"grads/{name}"] - each.grad).abs().max().item() for name, each in named.items()),
        "expected": [*history[-1], (loss[0] / loss[1] if isinstance(loss, tuple) else loss).item()],
        "shapes": [list(each.shape) for each in named.values()],
    }


def on_each_device(_, starts, outcomes):
    try:
        world = open_world()
        for strategy, workload in CASES:
            # One workload also takes the path that Neuron's bucket size selects.
            os.environ["ALLREDUCE_GRADIENTS_BUCKET_SIZE_MB"] = "50" if workload is models.Masked else "0"
            outcome = train(world, strategy, workload(), starts[workload])
            if world.rank == 0:
                outcomes[strategy, workload] = outcome
            gate.wait()
    except BaseException:  # the other thread is waiting for this one
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    from torch_xla._internal import pjrt

    starts, outcomes = {}, {}
    for _, workload in CASES:
        torch.manual_seed(1234)
        starts[workload] = workload().model()
    share_compilations()
    pjrt.spawn_threads(on_each_device, (starts, outcomes))
    verdicts = {f"{name} {workload.__name__}": judge(workload(), *each) for (name, workload), each in outcomes.items()}
    print("seen", json.dumps(verdicts))
