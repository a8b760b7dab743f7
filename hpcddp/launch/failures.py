"""Rank 0's register of failures, which lets the first rank to fail speak and keeps the others quiet."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

GRACE_SECONDS = 3.0  # how long the first failure waits to learn whether every rank is failing


@dataclass(frozen=True)
class Failure:
    rank: int
    host: str
    status: int
    message: str
    everywhere: bool = False
    stalled: bool = False


class FailureRegister:
    def __init__(self, size: int, record: Callable[[Failure], None]) -> None:
        self._size, self._record = size, record
        self._lock = threading.Lock()
        self._new_round()

    def _new_round(self) -> None:
        self._claims: list[Failure] = []
        self._all_in, self._decided = threading.Event(), threading.Event()
        self._verdict: dict[str, Any] = {}

    def claim(self, rank: int, host: str, status: int, message: str) -> dict[str, Any]:
        """Block until it is known whether all ranks failed, and say who speaks."""
        with self._lock:
            claims, all_in, decided, verdict = self._claims, self._all_in, self._decided, self._verdict
            claims.append(Failure(rank, host, status, message))
            first = len(claims) == 1
            if len(claims) == self._size:
                all_in.set()
                self._new_round()  # the job goes on if a library user catches the error
        if first:
            everyone = all_in.wait(GRACE_SECONDS)
            # A rank that leaves with status 0 is not the one to blame beside a rank that crashed.
            blamed = next((claim for claim in claims if claim.status), claims[0])
            alike = sum(claim.message == blamed.message for claim in claims)
            status = blamed.status if everyone else blamed.status or 1
            self._record(Failure(blamed.rank, blamed.host, status, blamed.message, alike == self._size))
            verdict.update(speaker=blamed.rank, everyone=everyone, alike=alike, status=status)
            decided.set()
        decided.wait()
        return verdict
