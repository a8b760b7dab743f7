"""Real jobs that take turns on the same cores, so that a slow spell of the machine falls on all of them alike."""

import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path
from time import perf_counter  # by name, since `ours` stops the clock that hpcddp reads

from tests.launching import environment, started

RANKS = 2
_PATIENCE_SECONDS = 900
# The peers get the huge pages and the thresholds that hpcddp arranges for itself at its fastest.
FAST_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


def sized(usual, tiny):
    return tiny if os.environ.get("BENCHMARK_TINY") else usual


def pin(rank):
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[rank % len(cpus)]})


class Turn:
    """A rank's side. Call it between blocks of steps; it reports the last block and sleeps until the next turn."""

    def __init__(self):
        self._driver, self._began = Client(os.environ["BENCHMARK_SOCKET"]), 0.0

    def races(self):
        """The arguments, a block's steps and the number of blocks, for one race after another."""
        while True:
            self._driver.send("ready")
            yield self._driver.recv()

    def __call__(self, note):
        """`note()` gives a dict, and is not timed."""
        self._driver.send((perf_counter() - self._began, note()))
        self._driver.recv()
        self._began = perf_counter()


@dataclass
class Result:
    seconds: list = field(default_factory=list)  # for a step, in each round
    notes: list = field(default_factory=list)  # for each timed block, of each rank

    @property
    def loss(self):
        """At the last step, over the ranks that have one."""
        return statistics.mean(note["loss"] for note in self.notes[-1] if note["loss"] is not None)


class Job:
    """Started once for many races, since importing torch takes longer than most of them."""

    def __init__(self, process, listener, log):
        self._process, self._listener, self._log, self._ranks = process, listener, log, []

    def _receive(self, source, take):
        until = time.monotonic() + _PATIENCE_SECONDS
        try:
            while not wait([source], 1):
                if self._process.poll() is not None or time.monotonic() > until:
                    raise EOFError
            return take()
        except (EOFError, OSError):
            time.sleep(1)  # for its last words
            raise RuntimeError(f"{self._process.args} has stopped:\n{self._log.read_text()[-6000:]}") from None

    def connect(self):
        socket = self._listener._listener._socket
        self._ranks = [self._receive(socket, self._listener.accept) for _ in range(RANKS)]
        self.answers()

    def tell(self, message):
        for rank in self._ranks:
            rank.send(message)

    def answers(self):
        return [self._receive(rank, rank.recv) for rank in self._ranks]


@contextmanager
def jobs(*commands, **variables):
    """A command that does not run `benchmarks.ours` is a peer's."""
    with ExitStack() as stack:
        folder, running = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for number, command in enumerate(commands):
            listener, log = stack.enter_context(Listener(f"{folder}/{number}")), folder / f"{number}.log"
            env = environment(BENCHMARK_SOCKET=listener.address, GLOO_SOCKET_IFNAME="lo", THP_MEM_ALLOC_ENABLE=1)
            env |= ({} if "benchmarks.ours" in command else FAST_ALLOCATOR) | variables
            process = stack.enter_context(started(command, folder, env, stack.enter_context(log.open("w"))))
            running.append(Job(process, listener, log))
        for job in running:
            job.connect()
        yield running


def race(entries, block, rounds, turns=8, warm_up=2):
    """`entries` are pairs of a job and its arguments. A round has `turns` blocks of steps. Gives a result for each."""
    rounds, turns, warm_up = sized((rounds, turns, warm_up), (2, 1, 1))
    results, order = [Result([0.0] * rounds) for _ in entries], random.Random(0)
    for job, arguments in entries:
        job.tell((list(map(str, arguments)), block, warm_up + rounds * turns))
        job.answers()  # the first block
    for turn in range(1 - warm_up, rounds * turns):
        for (job, _), result in order.sample(list(zip(entries, results)), len(entries)):
            job.tell(None)
            times, notes = zip(*job.answers())
            if turn >= 0:
                result.seconds[turn // turns] += max(times) / turns / block
                result.notes.append(notes)
    for job, _ in entries:
        job.tell(None)
    for job, _ in entries:
        job.answers()
    return results


def ratio(ours, theirs):
    """The median of the rounds' ratios, with their quartiles."""
    ratios = [one / other for one, other in zip(ours, theirs)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive") if len(ratios) > 1 else ratios * 3
    return middle, low, high
