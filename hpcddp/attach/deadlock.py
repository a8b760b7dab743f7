"""Keeping the checks from hanging a script whose ranks do not all take the same optimizer steps."""

import threading
import time
from collections.abc import Callable
from typing import Any

from hpcddp.checks.stalls import is_waiting
from hpcddp.errors import EXIT_CRASH, EXIT_PARITY, Finding, HpcddpError, ParityError, name_ranks
from hpcddp.launch import exits
from hpcddp.launch.failures import Failure
from hpcddp.record import Record

MEETING_SECONDS = 30.0  # for all ranks to reach a new optimizer's first step
_DEADLOCK_SECONDS = 3.0


class DeadlockGuard:
    """Ranks meet through the store here, since a rank can give up on that and cannot on a collective."""

    def __init__(self, record: Record) -> None:
        self._record, self._job = record, record.job
        self._store = record.job.new_store()
        self._meetings = 0
        self._done = threading.Event()
        if self._job.rank == 0 and self._job.size > 1:
            threading.Thread(target=self._keep_watch, name="hpcddp-deadlock", daemon=True).start()

    def all_arrive(self, seconds: float, unless: Callable[[], bool] = lambda: False) -> bool:
        """Whether all ranks make this call within that time, and before `unless()` says that one never will."""
        key, size = str(self._meetings), self._job.size
        if self._store.add(key, 1) == size:
            self._store.set(f"{key}/complete", "")
        began = time.monotonic()
        while not self._store.check([f"{key}/complete"]):
            waited = time.monotonic() - began
            if waited > seconds or unless():
                if self._store.add(key, -1) != size - 1:
                    return False
                break  # the last one has just come
            time.sleep(min(0.001 + waited / 20, 0.2))
        self._meetings += 1
        return True

    def finish(self) -> None:
        """Wait for every rank's code to end, which may take one of them hours."""
        self._job.progress.mark("finished")
        self._store.add("finished", 1)
        began = time.monotonic()
        while self._store.add("finished", 0) < self._job.size:
            time.sleep(min(0.001 + (time.monotonic() - began) / 20, 1))
        self.close()

    def close(self) -> None:
        """Stop looking for a deadlock."""
        self._done.set()

    def _keep_watch(self) -> None:
        before: list[Any] = []
        while not self._done.wait(1 if not before else _DEADLOCK_SECONDS):
            if self._job.progress.idle_seconds < 1 or not (
                self._job.progress.phase == "finished" or is_waiting(self._job.progress.status())
            ):
                before = []
                continue
            now = self._job.poll(range(self._job.size))
            if before and all(now) and all(before) and all(map(_is_blocked, before, now)) and not self._done.is_set():
                self._judge(now)
            before = now

    def _judge(self, statuses: list[Any]) -> None:
        """Nobody can move. End the job if a rank that has left, or a check, is the reason."""
        job, record = self._job, self._record
        finished = [rank for rank, status in enumerate(statuses) if status["phase"] == "finished"]
        checking = [rank for rank, status in enumerate(statuses) if status["phase"] == "parity check"]
        if 0 < len(finished) < job.size:
            host = job.topology.hosts[finished[0]]
            message = (
                f"{name_ranks(finished)} on {host} ended while the others wait in a collective; give every rank the "
                "same number of steps, and do not exit early."
            )
            exits.print_failure(HpcddpError(message))
            job.record_failure(Failure(finished[0], host, EXIT_CRASH, message))
            job.abort(EXIT_CRASH)
        if 0 < len(checking) < job.size:
            ranks, step = sorted(set(range(job.size)) - set(checking)), statuses[checking[0]]["step"]
            found = Finding(
                "replicas",
                "skipped_step",
                step,
                ranks,
                job.topology.hosts_of(ranks),
                [],
                f"{name_ranks(checking).capitalize()} took optimizer step {step}; {name_ranks(ranks)} went on to "
                "another collective without it.",
                "Some ranks skipped a step that the others took, so their weights now differ.",
                "Decide to skip from a value that all ranks share, such as the reduced gradient, and give all the "
                "same number of batches.",
            )
            exits.print_failure(ParityError([found]))
            record.mark_failed("replicas")
            record.record_findings([found], EXIT_PARITY)
            record.finish(EXIT_PARITY)
            job.abort(EXIT_PARITY)


def _is_blocked(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Asleep in a collective all the while, as opposed to computing a long backward pass."""
    resting = now["idle"] >= _DEADLOCK_SECONDS and now["cpu"] - before["cpu"] < 0.1 * _DEADLOCK_SECONDS
    return bool(resting and (now["phase"] == "finished" or (is_waiting(before) and is_waiting(now))))
