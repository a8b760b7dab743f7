"""Real jobs that take turns on the same cores, so that a slow spell of the machine falls on all of them alike."""

import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import Client, Listener

RANKS = 2
# The peers get the huge pages and the thresholds that hpcddp arranges for itself at its fastest.
FAST_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


def pin(rank):
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[rank % len(cpus)]})


class Turn:
    """A rank's side. Call it between blocks of steps; it reports the last block and sleeps until the next turn."""

    def __init__(self):
        self._driver, self._began = Client(os.environ["BENCHMARK_SOCKET"]), time.perf_counter()

    def __call__(self, note=None):
        self._driver.send((time.perf_counter() - self._began, note))
        self._driver.recv()
        self._began = time.perf_counter()


def race(commands, rounds, turns=8):
    """By name, each job's mean seconds for a block in each round of several turns, and its last note."""
    from tests.launching import environment, finish, started

    with ExitStack() as stack:
        folder, jobs = stack.enter_context(tempfile.TemporaryDirectory()), {}
        for number, (name, command) in enumerate(commands.items()):
            listener = stack.enter_context(Listener(f"{folder}/{number}"))
            listener._listener._socket.settimeout(120)
            env = environment(BENCHMARK_SOCKET=listener.address, GLOO_SOCKET_IFNAME="lo", THP_MEM_ALLOC_ENABLE=1)
            env |= FAST_ALLOCATOR if "benchmarks.peers" in command else {}
            process = stack.enter_context(started(command, folder, env))
            try:
                jobs[name] = [listener.accept() for _ in range(RANKS)]
                for rank in jobs[name]:
                    rank.recv()
            except (OSError, EOFError):
                raise SystemExit(f"{name} did not start: {finish(process, 10)}") from None
        seconds, notes, order = {name: [0.0] * (rounds + 1) for name in jobs}, {}, random.Random(0)
        for turn in range((rounds + 1) * turns):
            for name in order.sample(list(jobs), len(jobs)):
                for rank in jobs[name]:
                    rank.send(None)
                took, notes[name] = max((rank.recv() for rank in jobs[name]), key=lambda pair: pair[0])
                seconds[name][turn // turns] += took / turns
        return {name: times[1:] for name, times in seconds.items()}, notes  # the first round warms up


def ratio(ours, theirs):
    """The median of the rounds' ratios, with their quartiles."""
    ratios = [one / other for one, other in zip(ours, theirs)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive") if len(ratios) > 1 else ratios * 3
    return middle, low, high
