"""The stall watchdog. It relies on no backend's timeout, and on no one rank being alive."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hpcddp.errors import EXIT_STALL, Finding, HpcddpError, StallError, name_ranks
from hpcddp.launch import exits
from hpcddp.launch.logs import log
from hpcddp.launch.topology import Topology
from hpcddp.record import Record
from hpcddp.runs.folder import to_json, write_atomically

# A main thread whose innermost frame is in one of these is taken to be waiting for other ranks.
_WAITING_IN = (
    "hpcddp/launch/mpi.py",
    "hpcddp/launch/gloo.py",
    "torch/distributed/",
    "torch/nn/parallel/",
    "torch/autograd/graph.py",
    "torch/cuda/",
    "torch_xla/",
    "torch_neuronx/",
)
_PLUMBING = ("runpy", "hpcddp/__main__", "hpcddp/cli/", "hpcddp/attach/script", "torch/nn/modules/module.py")
Status = dict[str, Any]


def is_waiting(status: Status) -> bool:
    """Whether a rank seems to be inside a collective."""
    return bool(status["stack"]) and any(part in status["stack"][-1][0] for part in _WAITING_IN)


def _whereabouts(ranks: list[int], status: Status) -> str:
    frames = [
        f"{file}:{line} in {name}"
        for file, line, name in status["stack"]
        if not any(part in file for part in _PLUMBING)
    ]
    place = f"{name_ranks(ranks).capitalize()}: step {status['step']}, phase '{status['phase']}', innermost call last:"
    return "\n".join([place, *frames[-8:]])


def blame(topology: Topology, statuses: list[Status | None], step: int, seconds: float) -> Finding:
    """Name the ranks that stopped, and not those that wait for them."""

    def report(code: str, ranks: list[int], evidence: str, cause: str, advice: str) -> Finding:
        evidence = f"No progress for {seconds:.0f} s. {evidence}"
        return Finding("stall", code, step, ranks, topology.hosts_of(ranks), [], evidence, cause, advice)

    silent = [rank for rank, status in enumerate(statuses) if status is None]
    if silent:
        gone = set(silent)
        whole = len(topology.nodes) > 1 and all(
            gone.issuperset(node) or gone.isdisjoint(node) for node in topology.nodes
        )
        cause = (
            "The whole node cannot be reached: it is down, cut off or frozen."
            if whole
            else "The process is frozen, or stuck in native code that holds Python's lock."
        )
        evidence = f"No answer from {name_ranks(silent)}, so no stack can be had; the others are waiting."
        return report("unreachable", silent, evidence, cause, "Look at the host's kernel log, and resume without it.")
    known = {rank: status for rank, status in enumerate(statuses) if status is not None}
    busy = {rank: status for rank, status in known.items() if not is_waiting(status)}
    places: dict[object, list[int]] = {}
    for rank, status in (busy or known).items():
        places.setdefault((status["step"], str(status["stack"])), []).append(rank)
    groups = sorted(places.values(), key=len)
    if busy:
        code, behind = "stuck", min(status["step"] for status in busy.values())
        groups = [group for group in groups if busy[group[0]]["step"] == behind]
        ranks = sorted(rank for group in groups for rank in group)
    else:  # all wait, so those that wait somewhere else have left the common path
        code = "mismatched_collectives" if len(groups) > 1 else "all_waiting"
        outvoted = len(groups) > 1 and 2 * len(groups[-1]) > len(known)
        ranks = sorted(set(known) - set(groups[-1] if outvoted else ()))
    evidence = "\n".join(_whereabouts(group, known[group[0]]) for group in groups[:3])
    others = " The others are waiting for them." if len(ranks) < len(known) else ""
    cause, advice = {
        "stuck": (
            f"These ranks stopped outside any collective.{others}",
            "See what the last call waits for, often a file system or a loader. If it is only slow, raise "
            "--stall-timeout.",
        ),
        "mismatched_collectives": (
            "The ranks wait in different collectives, so they took different paths through the code.",
            "Give every rank the same number of batches and the same layers, and evaluate on one rank only with the "
            "unwrapped model.",
        ),
        "all_waiting": (
            "Every rank waits at the same line. The evidence is ambiguous: the network or a device has hung, or the "
            "ranks have called it a different number of times.",
            "Run `hpcddp doctor` on this allocation.",
        ),
    }[code]
    return report(code, ranks, evidence, cause, advice)


class _Watchdog:
    """Rank 0 keeps watch. Rank 1 and each other node's first rank stand in when none before them answers."""

    def __init__(self, record: Record, timeout: float, fatal: bool) -> None:
        self._record, self._job, self._timeout, self._fatal = record, record.job, timeout, fatal
        self.watchdog_ranks = sorted(
            {min(1, self._job.size - 1), *(node[0] for node in self._job.topology.nodes)} | {0}
        )
        self.done = threading.Event()

    def run(self) -> None:
        job, timeout = self._job, self._timeout
        before = self.watchdog_ranks[: self.watchdog_ranks.index(job.rank)][:4]
        reported = None
        while not self._sleep(min(timeout / 8, 5)):
            if job.rank == 0 and timeout / 2 < job.progress.idle_seconds < timeout:
                job.poll(range(job.size), timeout=1)  # a rank notices that it is compiling only when it is asked
            if job.progress.idle_seconds < timeout or job.progress.step == reported:
                continue
            if before and (
                any(job.poll(before, timeout=2))
                or self.done.wait(2 + 2 * len(before))
                or any(job.poll(before, timeout=2))
            ):
                continue
            statuses = job.poll(range(job.size))
            if not all(statuses):  # one lost packet is not a stall
                statuses = [first or second for first, second in zip(statuses, job.poll(range(job.size), timeout=2))]
            # Any rank's progress is the job's: the rest may be waiting for it to compile or to write.
            if self.done.is_set() or any(status and status["idle"] < timeout for status in statuses):
                continue
            reported = job.progress.step
            found = blame(job.topology, statuses, reported, job.progress.idle_seconds)
            if self._fatal:
                self._end(found)
            log.error(f"the job may have stalled; --stall-timeout would end it\n{found}")

    def _sleep(self, seconds: float) -> bool:
        """Whether the watch is over. Time in which this process was itself suspended is no stall of the others."""
        began = time.monotonic()
        done = self.done.wait(seconds)
        if time.monotonic() - began > seconds + self._timeout / 2:
            self._job.progress.mark(self._job.progress.phase)
        return done

    def _end(self, found: Finding) -> None:
        record, job = self._record, self._job
        exits.print_failure(StallError(f"the job has stalled\n{found}"))
        record.record_findings([found], EXIT_STALL)
        if record.folder is None and record.path is not None and not (record.path / "result.json").exists():
            try:  # rank 0 cannot, and this node may share its folder
                write_atomically(record.path / "result.json", to_json(record.result.to_dict(), 2))
                exits.write_status(EXIT_STALL, record.path)
            except HpcddpError:
                pass
        record.finish(EXIT_STALL)
        job.abort(EXIT_STALL)


@contextmanager
def watching(record: Record, timeout: float, fatal: bool = True) -> Iterator[None]:
    """Report a stall inside the block, and end the job if that is `fatal`. A timeout of 0 is never."""
    watchdog = _Watchdog(record, timeout, fatal)
    record.job.progress.mark(record.job.progress.phase)
    if timeout and record.job.rank in watchdog.watchdog_ranks:
        threading.Thread(target=watchdog.run, name="hpcddp-watchdog", daemon=True).start()
    try:
        yield
    finally:
        watchdog.done.set()
