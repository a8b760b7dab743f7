"""A workload's stream as a source of batches. The ranks agree at each step on whether all of them can fill it."""

import itertools
import pickle
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import IterableDataset

from hpcddp.data.batches import Batch
from hpcddp.data.stream_reader import PassReader, Position, Read, Stream
from hpcddp.data.workers import load_in_workers
from hpcddp.errors import HpcddpError, UsageError, counted, name_ranks
from hpcddp.launch.job import Job
from hpcddp.launch.logs import log
from hpcddp.mesh import Mesh
from hpcddp.tensors.nested import share
from hpcddp.tensors.objects import to_bytes

FORMAT = 1  # of a saved position
COMPARED_SAMPLES = 8  # at the beginning of each data rank's stream
COUNTING_SECONDS = 5  # for what is left of a stream, which may be endless

_TROUBLES = {
    "state": (
        "the stream's load_state_dict() did not lead back to the saved position on {ranks}, as happens with a shuffle "
        "buffer. The position was found by reading the pass again, so the run is exact, but its resumes take longer."
    ),
    "grown": "the stream has grown at its end on {ranks}. This pass goes on into the new samples, and repeats none.",
    "changed": (
        "at the saved position, the stream gives other samples than before on {ranks}: its data has grown or changed, "
        "or it draws from a generator without a seed. The run goes on from there, so the rest of this pass may repeat "
        "some samples and leave out others; if that is not meant, restore the data, or start a new run."
    ),
}


class StreamLoader:
    """A `BatchSource`. A pass ends at the first step that some data rank cannot fill, and then the next begins.

    It reads one step ahead, so that a saved position holds digests of the samples that must follow it.
    """

    def __init__(
        self, job: Job, mesh: Mesh, stream: Stream, batch: int, microbatches: int, passes: int | None, saves: bool
    ) -> None:
        """`passes` is None for as many as the steps need. `saves` says whether `state_dict` may be called."""
        self._job, self._mesh, self._batch, self._passes = job, mesh, batch, passes
        self._rows = len(share(batch, mesh.data_size, mesh.data_rank))
        self._position = Position()
        self._reader = PassReader(stream, mesh.data_rank, mesh.data_size, self._rows, microbatches, Position(), saves)
        self._first_samples: list[str] = []
        self._unchecked_state = saves
        self.exhausted = False

    def stream(self, steps: Iterable[int], workers: int, pin: bool) -> Generator[list[Batch], None, None]:
        self.exhausted = False
        with closing(self._all_steps(workers, pin)) as every:
            wanted = (next((pair for pair in every if pair[1].step == step), None) for step in steps)
            current = next(wanted, None)
            while current is not None:
                microbatches, self._position = current
                if isinstance(microbatches, HpcddpError):
                    raise microbatches
                if self._passes is None:
                    yield microbatches
                    current = next(wanted, None)
                else:  # the last step is checked and evaluated, so it must be known beforehand
                    current = next(wanted, None)
                    self.exhausted = current is None
                    yield microbatches

    def indices(self, step: int) -> np.ndarray:
        """Counted from the beginning of this rank's stream."""
        return np.arange((self._position.taken - 1) * self._rows, self._position.taken * self._rows)

    def state_dict(self) -> dict[str, Any]:
        """The position after the step that `stream` gave last."""
        state = self._position.state
        return {"format": FORMAT, **vars(self._position), "state": None if state is None else [pickle.loads(state)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a position that this data rank saved. The next call of `stream` begins there."""
        if state["format"] > FORMAT:
            raise UsageError(f"the stream's position has format {state['format']}, which is newer; upgrade hpcddp.")
        position = Position(**{name: value for name, value in state.items() if name not in ("format", "state")})
        if not position.step:  # a rollback to the start, which was saved before anything was read
            position.following = self._first_samples[: self._rows]
        self._position = replace(position, state=state["state"] and pickle.dumps(state["state"][0]))

    def _all_steps(self, workers: int, pin: bool) -> Generator[tuple[list[Batch] | HpcddpError, Position], None, None]:
        """Each step's microbatches, and the position after it."""
        start = self._position
        while self._passes is None or start.epoch < self._passes:
            with closing(self._read_pass(start, workers, pin)) as reads:
                read = self._first_read(reads, start)
                while self._all_can_fill(read):
                    assert read.microbatches is not None
                    following = next(reads)
                    self._check_first_steps(read.position, following.position)
                    yield read.microbatches, following.position
                    read = following
                self._end_pass(read, reads)
            start = Position(read.position.step, start.epoch + 1)

    def _read_pass(self, start: Position, workers: int, pin: bool) -> Generator[Read, None, None]:
        """A stream has one order, so one worker reads it, and the samples do not depend on --workers."""
        reader = replace(self._reader, start=start)
        if not workers:
            yield from reader
            return
        for read in load_in_workers(_ErrorsAsItems(reader), None, 1, pin):
            if isinstance(read, HpcddpError):
                raise read
            yield read

    def _first_read(self, reads: Iterator[Read], start: Position) -> Read:
        def find() -> Read:
            with self._job.progress.long("finding the stream's position"):
                return next(reads)

        # Only skipping may take any time. A stream that does not open is a stall like any other.
        read = self._job.channel.together(find if start.taken else lambda: next(reads))
        troubles = self._job.channel.allgather(read.trouble)
        for trouble, text in _TROUBLES.items():
            if ranks := [rank for rank, found in enumerate(troubles) if found == trouble]:
                log.warning(text.format(ranks=name_ranks(ranks)))
        return read

    def _all_can_fill(self, read: Read) -> bool:
        """Also refuses different samples on the ranks that share a model's stages or layers."""
        mesh, channel = self._mesh, self._job.channel
        digest = xxhash.xxh32_intdigest("".join(read.position.following).encode())
        # These weights add up to zero over the ranks of one data rank.
        weight = -1 if mesh.index("stage", "tensor") else mesh.count("stage", "tensor") - 1
        short, imbalance = channel.sum(np.array([read.microbatches is None, weight * digest], np.int64)).tolist()
        if imbalance:
            digests = channel.allgather(digest)
            peers = next(ranks for ranks in mesh.partition("stage", "tensor") if len({digests[r] for r in ranks}) > 1)
            raise UsageError(
                f"{name_ranks(peers)} work on the same batch, and stream({mesh.at(peers[0]).data_rank}, "
                f"{mesh.data_size}) gave them different samples for step {read.position.step + 1}. Choose the samples "
                "by `index` and `count` alone, sort lists of files, and seed any generator of the stream's own."
            ).on_every_rank()
        return not short

    def _check_first_steps(self, before: Position, after: Position) -> None:
        """Refuse early a state that no checkpoint could hold, and a stream that ignores `index`."""
        mesh, channel = self._mesh, self._job.channel
        if self._unchecked_state:
            self._unchecked_state = False
            channel.together(lambda: after.state and to_bytes(pickle.loads(after.state), "the stream's state_dict()"))
        steps = -(-COMPARED_SAMPLES // (self._batch // mesh.data_size))
        if before.step < steps:
            self._first_samples[before.step * self._rows :] = before.following
        if after.step != steps:
            return
        owners: dict[tuple[str, ...], int] = {}
        for index, digests in channel.allgather((mesh.data_rank, tuple(self._first_samples[:COMPARED_SAMPLES]))):
            varied = len(set(digests)) > COMPARED_SAMPLES // 2  # constant samples are alike by right
            if varied and owners.setdefault(digests, index) != index:
                raise UsageError(
                    f"stream({owners[digests]}, {mesh.data_size}) and stream({index}, {mesh.data_size}) begin with the "
                    f"same {len(digests)} samples, and each data rank needs its own; take a part by `index`, as with "
                    "files[index::count], itertools.islice(samples, index, None, count) or split_dataset_by_node."
                ).on_every_rank()

    def _end_pass(self, read: Read, reads: Iterator[Read]) -> None:
        """Say what the pass leaves over."""
        mesh, position = self._mesh, read.position
        left, whole, until = 0, False, time.monotonic() + COUNTING_SECONDS
        for each in itertools.chain([read], reads):
            left += len(each.position.following)
            whole = each.microbatches is None
            if time.monotonic() > until or not position.taken:
                break
        everyone = dict(self._job.channel.allgather((mesh.data_rank, (left, whole, self._rows))))
        index, (given, _, rows) = next(item for item in everyone.items() if item[1][0] < item[1][2])
        shortest = f"stream({index}, {mesh.data_size})"
        if not position.taken:
            fix = (
                "stream() must begin again each time that it is called"
                if position.epoch
                else "give every data rank a part of the data, or use fewer ranks or a smaller batch"
            )
            raise UsageError(
                f"{shortest} gave {counted(given, 'sample')} in pass {position.epoch + 1}, and one step takes {rows:,} "
                f"from it; {fix}."
            ).on_every_rank()
        total = sum(left for left, _, _ in everyone.values())
        bound = "" if all(whole for _, whole, _ in everyone.values()) else "at least "
        text = (
            f"pass {position.epoch + 1} over the stream ends with step {position.step}, since {shortest} cannot fill "
            f"another: {counted(position.taken * self._batch, 'sample')} taken, {bound}{total:,} left over"
        )
        if total < self._batch * max(1, position.taken / 100):
            log.info(text)
        else:
            longest = max(everyone, key=lambda index: everyone[index][0])
            log.warning(
                f"{text}, the most in stream({longest}, {mesh.data_size}). Those are not trained on in this pass; "
                "share the data more evenly among the streams."
            )


class _ErrorsAsItems(IterableDataset[Read | HpcddpError]):
    """Raised in a worker, an error would arrive wrapped in a traceback."""

    def __init__(self, reader: PassReader) -> None:
        self._reader = reader

    def __iter__(self) -> Iterator[Read | HpcddpError]:
        try:
            yield from self._reader
        except HpcddpError as error:
            yield error
