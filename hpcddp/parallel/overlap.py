"""Summing gradients while backward still runs.

The blocks are those of a reduction after backward, so the bits are too. Every rank starts them in one order, from the
last parameter to the first, and a gradient that does not come only holds up those before it until backward ends.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from hpcddp.backends.mpi_background import BackgroundSums
from hpcddp.backends.mpi_collectives import Block, Cuts, block_of
from hpcddp.launch.logs import log
from hpcddp.parallel.buckets import Bucket, Row
from hpcddp.parallel.model import ParallelModel

# In shared memory, the core that runs backward also copies the messages, and a thread only gets in its way. A node's
# ranks that reduce fewer bytes a second than this are joined by something else.
SLOW = 5e8
_TRIAL_STEPS = 2


class _Block(NamedTuple):
    first: int  # the place, among the members, of the first that it holds a part of
    row: Row
    cuts: Cuts


def overlap_for(model: ParallelModel, buckets: list[Bucket]) -> "Overlap | None":
    """None unless there are several blocks."""
    bucket = buckets[0]
    if model.mesh.stage > 1 or sum(len(row.blocks) for row in bucket.rows) < 2:
        return None
    return (_OnProcessGroup if bucket.group.collectives is None else _OverMpi)(model, bucket)


def _blocks_of(bucket: Bucket) -> Iterator[_Block]:
    place = {name: number for number, name in enumerate(bucket.members)}
    for row in bucket.rows:
        ends = [list(itertools.accumulate(bucket.parameters[name].numel() for name in s.names)) for s in row.segments]
        for cuts in row.blocks:
            starts = [part[0] for part in cuts if part]
            names = [row.segments[n].names[bisect.bisect_right(ends[n], span.start)] for n, span in starts]
            yield _Block(min(map(place.__getitem__, names)), row, cuts)


class Overlap:
    """Hands each block to a subclass as soon as its gradients are there. Every rank must make each call."""

    def __init__(self, model: ParallelModel, bucket: Bucket) -> None:
        self.under_way = False
        self._model, self._bucket = model, bucket
        self._rows: list[Row] = []  # from which the blocks were taken
        self._blocks: list[_Block] = []
        self._unsent: list[_Block] = []
        self._taken: dict[str, Tensor] = {}
        self._missing = 0  # every member from this place on has been taken
        self._used: set[str] = set()

    def may_pay(self, seconds: float) -> bool:
        """Call with the time of each reduction after backward."""
        return True

    def _begin(self, count: int) -> None:
        """So many blocks will be sent."""

    def _send(self, block: Block, owner: int | None) -> None:
        """Start to sum a block. `owner` is that of its first piece."""
        raise NotImplementedError

    def _wait(self, scale: Tensor | float) -> None:
        """Wait for every sum, and multiply those that this rank is to have."""
        raise NotImplementedError

    def backward(self) -> AbstractContextManager[None]:
        """The context of the step's last backward pass. From then until `finish`, parameters may have no `grad`."""
        bucket = self._bucket
        if len(bucket.members) < len(bucket.parameters) and self._model.channel.any(bucket.has_unfrozen()):
            return nullcontext()  # the reduction after backward makes room for it, which moves the blocks
        if self._rows is not bucket.rows:
            self._rows, self._blocks = bucket.rows, sorted(_blocks_of(bucket), key=lambda block: block.first)
        return self._backward()

    @contextmanager
    def _backward(self) -> Iterator[None]:
        self._unsent, self._missing = list(self._blocks), len(self._bucket.members)
        self._begin(len(self._blocks))
        self.under_way, self._bucket.on_arrival = True, self._take
        try:
            yield
        finally:  # also after an error, or the other ranks would wait for ever
            for name in self._bucket.members:
                self._take(name)

    def _take(self, name: str) -> None:
        """The gradient leaves its parameter, so that autograd can never add to memory that is being sent."""
        if name in self._taken:
            return
        parameter = self._bucket.parameters[name]
        if parameter.grad is not None:
            parameter.grad = self._model.whole_gradient(name, parameter.grad)
        given, gradient = parameter.grad, self._bucket.gradient_or_zeros(name)
        if given is not None:
            self._used.add(name)
        if gradient is given and not self._bucket.is_buffered(name):
            gradient = gradient.clone()  # it may be a view of an activation's gradient, which backward has yet to read
        self._taken[name], parameter.grad = gradient, None
        while self._missing and self._bucket.members[self._missing - 1] in self._taken:
            self._missing -= 1
        while self._unsent and self._unsent[-1].first >= self._missing:
            _, row, cuts = self._unsent.pop()
            numbers = [number for part in cuts for number, _ in part]
            flats = {number: row.segments[number].flat(self._taken.__getitem__) for number in numbers}
            self._send(block_of(flats, cuts), row.segments[numbers[0]].owner)

    def finish(self, scale: Tensor | float, used_anywhere: Callable[[Iterable[str]], set[str]]) -> None:
        """Give each parameter that any rank used its summed gradient, times `scale`."""
        parameters, group = self._bucket.parameters, self._bucket.group
        self._wait(scale)
        for row in self._bucket.rows:
            if not row.blocks:
                group.all_reduce_scaled(row.segments[0].flat(self._taken.__getitem__), scale)
        late = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
        used = self._used
        if self._model.channel.any(bool(late) or len(used) < len(self._taken)):
            used, late_anywhere = used_anywhere(used), used_anywhere(late)
            for name in filter(late_anywhere.__contains__, self._bucket.members):
                more = self._taken[name].new_zeros(parameters[name].shape).add_(late.get(name, 0))
                group.all_reduce_scaled(more.view(-1), scale)
                self._taken[name].add_(more)
        for name in used:
            parameters[name].grad = self._taken[name]
        self._end()

    def discard(self) -> None:
        """Drop the sums of a step that was given up."""
        if self.under_way:
            self._wait(1.0)
            self._end()

    def _end(self) -> None:
        self.under_way, self._bucket.on_arrival, self._taken, self._used = False, None, {}, set()
        self._bucket.forget_addresses()


class _OnProcessGroup(Overlap):
    """The library sums on a stream or a thread of its own. On a GPU it is the device that waits, and not the host."""

    def _begin(self, count: int) -> None:
        self._started: list[Any] = []

    def _send(self, block: Block, owner: int | None) -> None:
        self._started.append(self._bucket.group.start_sum(block[0][0], owner))

    def _wait(self, scale: Tensor | float) -> None:
        started, self._started = self._started, []
        self._bucket.finish_sums(started, scale)


class _OverMpi(Overlap):
    """A thread sums round the ring. The first steps reduce after backward, and show whether that would pay."""

    def __init__(self, model: ParallelModel, bucket: Bucket) -> None:
        super().__init__(model, bucket)
        self._sums: BackgroundSums | None = None
        self._seconds: list[float] = []
        self._repeats: list[bool] = []  # whether a gradient came twice in a pass, as under reentrant checkpointing

    def may_pay(self, seconds: float) -> bool:
        channel, bucket, group = self._model.channel, self._bucket, self._bucket.group
        if self._sums is not None or not self._repeats:
            return True
        self._seconds.append(seconds)
        if len(self._seconds) < _TRIAL_STEPS:
            return True
        size = sum(bucket.parameters[name].nbytes for name in bucket.members) / (2 if bucket.owners else 1)
        one_node = any(set(group.ranks) <= set(ranks) for ranks in self._model.job.topology.nodes)
        slow = channel.any(size < SLOW * min(self._seconds))
        if not (slow or channel.any(not one_node)) or channel.any(any(self._repeats)):
            return False
        assert group.collectives is not None
        if channel.any(not group.collectives.allows_threads):
            log.info("MPI was started without MPI_THREAD_MULTIPLE, so gradients are sent only after backward")
            return False
        self._sums = BackgroundSums(group.collectives, slow, to_all=not bucket.owners)
        return True

    def backward(self) -> AbstractContextManager[None]:
        return self._trial() if self._sums is None else super().backward()

    @contextmanager
    def _trial(self) -> Iterator[None]:
        arrivals: list[str] = []

        def note(name: str) -> None:
            arrivals.append(name)
            self._bucket.place(name)

        self._bucket.on_arrival = note
        yield
        self._bucket.on_arrival = None
        self._repeats.append(len(set(arrivals)) < len(arrivals))

    def _begin(self, count: int) -> None:
        assert self._sums is not None
        self._sums.begin(count)

    def _send(self, block: Block, owner: int | None) -> None:
        assert self._sums is not None
        self._sums.add(block)

    def _wait(self, scale: Tensor | float) -> None:
        assert self._sums is not None
        factor, own = float(scale), self._bucket.group.index
        for block in self._sums.finished():
            summed = block[own] if self._bucket.owners else itertools.chain(*block)
            for piece in summed if factor != 1 else ():
                piece.mul_(factor)
