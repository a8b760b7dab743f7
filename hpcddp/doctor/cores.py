"""One seeded computation on every rank, which exposes a core that is wrong or slow."""

import statistics
import time
from collections.abc import Sequence

import numpy as np
import torch

from hpcddp.backends import known_answer
from hpcddp.backends.base import Backend
from hpcddp.doctor.table import Row
from hpcddp.errors import counted

REPEATS = 40
ROUNDS = 5
# A CPU core runs at half speed while its sibling thread is busy, and is none the worse for it.
SLOW_ON_HOST, SLOW_ON_DEVICE = 3.0, 2.0


def check_cores(backend: Backend) -> list[Row]:
    """Every rank must call it.

    Other work on the machine can only lengthen a run, so a rank's best one counts. On a CPU a run takes one thread
    and far less than the scheduler's time slice, so that some runs go undisturbed however crowded the machine is.
    """
    size, factor = (192, SLOW_ON_HOST) if backend.on_host else (1024, SLOW_ON_DEVICE)
    # Small integers make every product and sum exact in any order.
    left, right = np.random.RandomState(0).randint(-7, 8, (2, size, size)).astype(np.float64)
    expected = np.maximum(left @ right, 0) * 3 - left
    operands = [torch.from_numpy(each).float().to(backend.device) for each in (left, right)]
    best, wrong, threads = float("inf"), 0, torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(ROUNDS):
            backend.job.progress.mark("the seeded computation")
            for _ in range(REPEATS):
                backend.synchronize()
                began = time.perf_counter()
                found = known_answer.compute(*operands)
                backend.end_step()
                backend.synchronize()
                best = min(best, time.perf_counter() - began)
                wrong = max(wrong, int((found.cpu().numpy() != expected).sum()))
            backend.job.progress.mark("waiting for the other ranks")
            seconds, wrongs = zip(*backend.job.channel.allgather((best, wrong)))
            speed = judge_speed(seconds, factor)
            if speed.status != "failed":
                break
            time.sleep(0.2)  # lets a burst of other work pass
    finally:
        torch.set_num_threads(threads)
    return [_judge_answers(wrongs, size), speed]


def _judge_answers(wrongs: Sequence[int], size: int) -> Row:
    if ranks := [rank for rank, count in enumerate(wrongs) if count]:
        detail = f"a seeded matrix product that is exact on a working device had {counted(max(wrongs), 'wrong value')}"
        fix = "Do not train on that node; report it."
        if len(ranks) == len(wrongs):
            fix = "Unset whatever lowers fp32 precision, such as --auto-cast in NEURON_CC_FLAGS."
        return Row("computation", "failed", detail, fix, ranks)
    return Row("computation", "passed", f"a seeded {size} x {size} matrix product is exact on every rank")


def judge_speed(seconds: Sequence[float], factor: float) -> Row:
    """Name the ranks that take `factor` times the usual seconds."""
    if len(seconds) == 1:
        return Row("speed", "not_applicable", f"it takes {seconds[0] * 1e3:.3g} ms; one rank has no peer to compare")
    usual = statistics.median_low(seconds)  # the low one, so that one slow node of two is outvoted
    if slow := [rank for rank, each in enumerate(seconds) if each > factor * usual]:
        detail = f"it takes up to {max(seconds) * 1e3:.3g} ms, against the usual {usual * 1e3:.3g} ms"
        fix = "Every step would wait for the slowest rank. Look for throttling or a leftover job, or avoid that node."
        return Row("speed", "failed", detail, fix, slow)
    return Row("speed", "passed", f"it takes {min(seconds) * 1e3:.3g} to {max(seconds) * 1e3:.3g} ms")
