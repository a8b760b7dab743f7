"""One data rank's pass over a workload's stream, a step at a time. It needs no other rank, so a worker can run it."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from hpcddp.data.batches import Batch, make_batch, seed_generators
from hpcddp.data.sample_digests import sample_digest
from hpcddp.errors import HpcddpError, UsageError
from hpcddp.tensors.nested import share

# A state of this size is copied at every step, and one of n times the size, such as a shuffle buffer, at every nth.
STATE_BYTES_PER_STEP = 2**16


@dataclass
class Position:
    """A place between two steps, with digests of samples by which to tell that it has been found again."""

    step: int = 0
    """Steps of the run that lie before it."""
    epoch: int = 0
    taken: int = 0
    """Steps of this pass that lie before it."""
    state: bytes | None = None
    """The stream's pickled `state_dict()`, as it was after `state_taken` steps of this pass."""
    state_taken: int = 0
    first: list[str] = field(default_factory=list)
    """Of the first step of this pass."""
    following: list[str] = field(default_factory=list)
    """Of the step that begins here."""


class Read(NamedTuple):
    """What the stream gave for the step that begins at `position`."""

    position: Position
    microbatches: list[Batch] | HpcddpError | None
    """None where the stream ended too soon. An error waits here until its step is due, since that may be skipped."""
    trouble: str | None
    """Why a saved position was not simply found again: `state`, `grown` or `changed`."""


@dataclass
class Stream:
    """A workload's `stream` and `collate` methods."""

    method: Callable[[int, int], Iterable[Any]]
    collate: Callable[[list[Any]], Any] | None
    seed: int
    size = None  # not known

    def open(self, index: int, count: int, epoch: int) -> Iterable[Any]:
        """The generators are seeded alike on all ranks, so that all can shuffle one list and take their parts."""
        seed_generators(self.seed, "stream", epoch)
        samples = self.method(index, count)
        if not isinstance(samples, Iterable):
            raise UsageError(
                f"stream() gave {type(samples).__name__}; yield the samples, or return an iterable of them."
            )
        if isinstance(samples, DataLoader) and samples.batch_sampler is not None:
            raise UsageError(
                "stream() gave a loader of batches, and hpcddp makes the batches itself; give it batch_size=None."
            )
        if isinstance(samples, DataLoader) and samples.num_workers and get_worker_info() is not None:
            raise UsageError(
                "stream() gave a loader with workers of its own, which no worker can start; drop --workers."
            )
        if callable(set_epoch := getattr(samples, "set_epoch", None)):
            set_epoch(epoch)
        return samples

    def first_samples(self, count: int) -> Batch:
        """A batch to trace the model with."""
        items = list(itertools.islice(self.open(0, 1, 0), count))
        if not items:
            raise UsageError("stream(0, 1) is empty; it needs at least one sample.")
        items = list(itertools.islice(itertools.cycle(items), count))
        return make_batch(items, self.collate, lambda: "the stream's first samples", "the stream")


@dataclass
class PassReader(IterableDataset[Read]):
    """The steps from `start` to the end of its pass. The last `Read` is the one that the stream could not fill."""

    stream: Stream
    index: int
    count: int
    rows: int  # in a step
    microbatches: int
    start: Position
    keeps_state: bool

    def __iter__(self) -> Iterator[Read]:
        position = self.start
        cursor, items, trouble = self._find(position)
        while True:
            digests = _digests(items)
            position = replace(position, following=digests, first=position.first if position.taken else digests)
            if len(items) < self.rows:
                yield Read(position, None, trouble)
                return
            yield Read(position, self._collate(items, position), trouble)
            position, trouble = replace(position, step=position.step + 1, taken=position.taken + 1), None
            due = position.taken - position.state_taken > len(position.state or b"") // STATE_BYTES_PER_STEP
            if self.keeps_state and cursor.has_state and due:
                position = replace(position, state=cursor.state(), state_taken=position.taken)
            items = cursor.read()

    def _find(self, saved: Position) -> tuple["_Cursor", list[Any], str | None]:
        """A cursor that has just read the step at `saved`, that step's samples, and any trouble.

        Many a `state_dict()` leaves something out, as Hugging Face's does its shuffle buffer, so none is trusted.
        """
        cursor = _Cursor(self, saved.epoch)
        if not saved.taken:
            items = cursor.read()
            return cursor, items, "changed" if saved.following and _digests(items) != saved.following else None
        restores = saved.state is not None and cursor.has_state
        if restores:
            items = cursor.restore(saved)
            if _digests(items) == saved.following:
                return cursor, items, None
            cursor = _Cursor(self, saved.epoch)
        # Where even the beginning differs, skipping cannot lead to the position, and a state knows better.
        if _digests(cursor.read()) == saved.first or not restores:
            items = cursor.skip_to(saved.taken)
            digests = _digests(items)
            if digests == saved.following:
                return cursor, items, "state" if restores else None
            if digests[: len(saved.following)] == saved.following:
                return cursor, items, "grown"
        if restores:
            cursor = _Cursor(self, saved.epoch)
            items = cursor.restore(saved)
        return cursor, items, "changed"

    def _collate(self, items: list[Any], position: Position) -> list[Batch] | HpcddpError:
        if self.stream.collate is not None:
            seed_generators(self.stream.seed, "collate", position.step, self.index)
        first = position.taken * self.rows

        def which() -> str:
            return f"samples {first} to {first + self.rows - 1} of stream({self.index}, {self.count})"

        cuts = [share(self.rows, self.microbatches, number) for number in range(self.microbatches)]
        try:
            return [make_batch(items[cut.start : cut.stop], self.stream.collate, which, "the stream") for cut in cuts]
        except HpcddpError as error:
            return error


class _Cursor:
    """A stream that has been opened at the beginning of a pass."""

    def __init__(self, reader: PassReader, epoch: int) -> None:
        self._samples: Any = reader.stream.open(reader.index, reader.count, epoch)
        self._rows, self._seeds = reader.rows, (reader.stream.seed, "stream", epoch, reader.index)
        self._iterator: Iterator[Any] | None = None
        self._taken = 0
        self.has_state = all(callable(getattr(self._samples, name, None)) for name in ("state_dict", "load_state_dict"))

    def read(self) -> list[Any]:
        """The next step's samples. Each step seeds the generators, so that training's draws do not reach the data."""
        if self._iterator is None:
            self._iterator = iter(self._samples)
        # A generator function opens its data when its first sample is asked for, so that is still seeded by `open`.
        items = [] if self._taken else list(itertools.islice(self._iterator, 1))
        seed_generators(*self._seeds, self._taken)
        if self._taken or items:
            items += itertools.islice(self._iterator, self._rows - len(items))
        self._taken += 1
        return items

    def skip_to(self, taken: int) -> list[Any]:
        """The samples of the step that follows `taken` steps, or none if the stream ends before it."""
        while self._taken < taken:
            if len(self.read()) < self._rows:
                return []
        return self.read()

    def state(self) -> bytes:
        """A copy, since the stream may go on changing what it returned."""
        state = self._samples.state_dict()
        try:
            return pickle.dumps(state, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(
                f"the stream's state_dict() cannot be saved ({error}); make it of tensors, numbers, lists and dicts."
            ) from None

    def restore(self, saved: Position) -> list[Any]:
        """As `skip_to`, but from the saved state."""
        assert saved.state is not None
        self._samples.load_state_dict(pickle.loads(saved.state))
        self._taken = saved.state_taken
        return self.skip_to(saved.taken)


def _digests(items: list[Any]) -> list[str]:
    return [sample_digest(item) for item in items]
