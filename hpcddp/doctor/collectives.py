"""Each collective that training uses, against known answers, and the speed of all-reduce.

Tensors are contiguous fp32 and hold small positive integers: Neuron narrows wider types, is exact only to 2^24, and
broadcasts by summing. All ranks do the same device work, and read values only after the step's end, as XLA needs.
Verdicts and barriers go over the host channel.
"""

import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from hpcddp.backends.base import Backend
from hpcddp.backends.choice import check_supported
from hpcddp.compat import all_gather_single, reduce_scatter_single
from hpcddp.config.settings import EngineConfig
from hpcddp.doctor.table import Row, Timing
from hpcddp.errors import UsageError, format_bytes

LENGTH = 64
SIZES = (4, 64 << 10, 1 << 20, 16 << 20)
DEVICE_SIZES = (*SIZES, 256 << 20)
REPEATS = 7
Outcome = tuple[Tensor, Tensor]  # what arrived on the device, and what should have


def _values(ranks: Iterable[int], start: int = 0, length: int = LENGTH) -> Tensor:
    """A row for each rank, from 1 to 251, which changes with both rank and position."""
    return ((torch.tensor(list(ranks))[:, None] * 37 + torch.arange(start, start + length) * 11) % 251 + 1).float()


def _own(backend: Backend, length: int = LENGTH) -> Tensor:
    return _values([backend.job.rank], 0, length)[0].clone().to(backend.device)


def _all_reduce(backend: Backend, op: str = "sum") -> Outcome:
    tensor, rows = _own(backend), _values(range(backend.job.size))
    backend.all_reduce([tensor], op)
    return tensor, rows.sum(0) if op == "sum" else rows.amax(0)


def _broadcast(backend: Backend) -> Outcome:
    tensor = _own(backend)
    dist.broadcast(tensor, 0)
    return tensor, _values([0])[0]


def _all_gather(backend: Backend) -> Outcome:
    whole = torch.zeros(backend.job.size * LENGTH).to(backend.device)
    all_gather_single(whole, _own(backend))
    return whole, _values(range(backend.job.size)).flatten()


def _reduce_scatter(backend: Backend) -> Outcome:
    job, part = backend.job, torch.zeros(LENGTH).to(backend.device)
    reduce_scatter_single(part, _own(backend, job.size * LENGTH))
    return part, _values(range(job.size), job.rank * LENGTH).sum(0)


def _send_recv(backend: Backend) -> Outcome:
    job, received = backend.job, torch.zeros(LENGTH).to(backend.device)
    before, after = (job.rank - 1) % job.size, (job.rank + 1) % job.size
    ring = [dist.P2POp(dist.isend, _own(backend), after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    return received, _values([before])[0]


def _collectives(backend: Backend) -> dict[str, Callable[[Backend], Outcome]]:
    chosen: dict[str, Callable[[Backend], Outcome]] = {
        "all-reduce": _all_reduce,
        "all-reduce (max)": partial(_all_reduce, op="max"),
        "broadcast": _broadcast,
        "all-gather": _all_gather,
        "reduce-scatter": _reduce_scatter,
    }
    try:
        check_supported(backend.choice, backend.job.size, EngineConfig("pipeline"))
    except UsageError:  # only a pipeline sends, and where it is refused a send would hang
        return chosen
    return chosen | {"send/recv": _send_recv}


def check_collectives(backend: Backend) -> tuple[Row, list[Timing]]:
    """Every rank must call it."""
    job = backend.job
    if job.size == 1:
        return Row("collectives", "not_applicable", "one rank has no peer"), []
    collectives, wrong, timings = _collectives(backend), [], []
    for name, collective in collectives.items():
        job.progress.mark(name)
        found, expected = collective(backend)
        backend.end_step()
        if not torch.equal(found.cpu(), expected):
            wrong.append(name)
    for size in SIZES if backend.on_host else DEVICE_SIZES:
        job.progress.mark(name := f"all-reduce of {format_bytes(size)}")
        timing, right = _time_all_reduce(backend, size)
        timings.append(timing)
        if not right:
            wrong.append(name)
    by_rank = job.channel.allgather(wrong)
    if ranks := [rank for rank, names in enumerate(by_rank) if names]:
        detail = f"wrong values from {', '.join(dict.fromkeys(name for names in by_rank for name in names))}"
        fix = "Do not train here. If every rank is named, run the doctor on halves of the nodes to find the source."
        return Row("collectives", "failed", detail, fix, ranks), timings
    return Row("collectives", "passed", f"known answers from {', '.join(collectives)}"), timings


def _time_all_reduce(backend: Backend, size: int) -> tuple[Timing, bool]:
    """Also whether the answer was right: libraries change algorithm and wire with the size."""
    job, seconds = backend.job, []
    pattern = torch.arange(1.0, 62).repeat(size // 4 // 61 + 1)[: size // 4]
    for _ in range(1 + REPEATS):  # the first compiles and connects
        tensor = (pattern + job.rank % 7).to(backend.device)
        backend.synchronize()
        job.channel.barrier()
        began = time.perf_counter()
        backend.all_reduce([tensor])
        backend.end_step()
        backend.synchronize()
        seconds.append(time.perf_counter() - began)
    right = torch.equal(tensor.cpu(), pattern * job.size + sum(rank % 7 for rank in range(job.size)))
    latency = statistics.median(map(max, zip(*job.channel.allgather(seconds[1:]))))
    return Timing(size, latency, size / latency * 2 * (job.size - 1) / job.size), right
