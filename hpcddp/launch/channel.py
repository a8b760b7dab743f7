"""The host channel: control data, digests and snapshots between ranks, never through an accelerator.

Every rank must make each collective call, in the same order.
"""

import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from hpcddp.errors import HpcddpError, name_ranks

T = TypeVar("T")

# MPI counts are 32-bit, and a tensor may be larger.
_PART_BYTES = 1 << 28


def _parts(array: np.ndarray) -> Iterator[np.ndarray]:
    if not array.flags.c_contiguous:
        raise ValueError("the host channel carries only contiguous arrays")
    raw = array.reshape(-1).view(np.uint8)
    return (raw[start : start + _PART_BYTES] for start in range(0, raw.size, _PART_BYTES))


def _pack(value: object) -> np.ndarray:
    return np.frombuffer(bytearray(pickle.dumps(value, pickle.HIGHEST_PROTOCOL)), np.uint8)


class Channel:
    """The channel of a job with one rank. Subclasses replace the primitives, which move bytes."""

    name = "none"
    rank = 0
    size = 1
    crowded = False  # there are more ranks than CPUs, so a waiting rank must give its CPU away

    def sum(self, array: np.ndarray) -> np.ndarray:
        """The sum over ranks of an int64 or float64 array."""
        return array

    def barrier(self) -> None:
        pass

    def close(self) -> None:
        pass

    def abort(self, status: int) -> NoReturn:
        os._exit(status)

    def _gather(self, raw: np.ndarray, everywhere: bool) -> np.ndarray:
        """Rows of equal length, one for each rank; on rank 0 only, unless `everywhere`."""
        return raw[None]

    def _broadcast(self, raw: np.ndarray, root: int) -> None:
        pass

    def _send(self, raw: np.ndarray, to: int) -> None:
        raise ValueError("a job with one rank has no peer")

    def _receive(self, raw: np.ndarray, source: int) -> None:
        raise ValueError("a job with one rank has no peer")

    def _collect(self, value: object, everywhere: bool) -> list[Any]:
        packed = _pack(value)
        lengths = self._gather(np.array([packed.size]).view(np.uint8), True).view(np.int64)
        padded = np.zeros(lengths.max(), np.uint8)
        padded[: packed.size] = packed
        rows = self._gather(padded, everywhere)
        return [pickle.loads(row.data) for row in rows] if everywhere or self.rank == 0 else []

    def allgather(self, value: T) -> list[T]:
        return self._collect(value, True)

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        return self._collect(value, False)

    def broadcast(self, value: Any, root: int = 0) -> Any:
        packed = _pack(value if self.rank == root else None)
        length = np.array([packed.size])
        self.broadcast_array(length, root)
        if self.rank != root:
            packed = np.empty(length[0], np.uint8)
        self.broadcast_array(packed, root)
        return value if self.rank == root else pickle.loads(packed.data)

    def broadcast_array(self, array: np.ndarray, root: int = 0) -> None:
        for part in _parts(array):
            self._broadcast(part, root)

    def send(self, value: object, to: int) -> None:
        packed = _pack(value)
        self.send_array(np.array([packed.size]), to)
        self.send_array(packed, to)

    def receive(self, source: int) -> Any:
        length = self.receive_array(np.zeros(1, np.int64), source)
        return pickle.loads(self.receive_array(np.empty(length[0], np.uint8), source).data)

    def send_array(self, array: np.ndarray, to: int) -> None:
        for part in _parts(array):
            self._send(part, to)

    def receive_array(self, array: np.ndarray, source: int) -> np.ndarray:
        for part in _parts(array):
            self._receive(part, source)
        return array

    def any(self, condition: bool) -> bool:
        return bool(self.sum(np.array([condition], np.int64))[0])

    def together(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it raises an `HpcddpError` on any, the first such is raised on all."""
        error: HpcddpError | None = None
        try:
            result = action()
        except HpcddpError as caught:
            error = caught
        if not self.any(error is not None):
            return result
        hosted = self.allgather((error, os.uname().nodename))
        failed = [rank for rank, (found, _) in enumerate(hosted) if found is not None]
        first, host = hosted[failed[0]]
        assert first is not None
        if len(failed) < self.size:
            first = type(first)(f"{first} [{name_ranks(failed)}; the first is on {host}]")
        raise first.on_every_rank()

    def on_root(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give every rank its result or its `HpcddpError`."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = action()
            except HpcddpError as error:
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, HpcddpError):
            raise outcome.on_every_rank()
        return outcome
