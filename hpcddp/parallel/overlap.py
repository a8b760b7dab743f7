"""Summing gradients over MPI while backward still runs.

The blocks are those of a reduction after backward, so the bits are too. Every rank starts them in one order, from the
last parameter to the first, and a gradient that does not come only holds up those before it until backward ends.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from hpcddp.backends.mpi_background import BackgroundSums
from hpcddp.backends.mpi_collectives import Cuts, block_of
from hpcddp.launch.logs import log
from hpcddp.parallel.buckets import Bucket, Row
from hpcddp.parallel.model import ParallelModel

# In shared memory, the core that runs backward also copies the messages, and a thread only gets in its way. A node's
# ranks that reduce fewer bytes a second than this are joined by something else.
SLOW = 5e8
_TRIAL_STEPS = 2


class _Block(NamedTuple):
    first: int  # the place, among the parameters, of the first that it holds a part of
    row: Row
    cuts: Cuts


def overlap_for(model: ParallelModel, buckets: list[Bucket]) -> "Overlap | None":
    """None unless there are several blocks, which will stay as they are: unfreezing a weight would move them."""
    if model.mesh.stage > 1 or model.index.frozen or sum(len(row.blocks) for row in buckets[0].rows) < 2:
        return None
    return Overlap(model, buckets[0])


def _blocks_of(bucket: Bucket) -> Iterator[_Block]:
    place = {name: number for number, name in enumerate(bucket.parameters)}
    for row in bucket.rows:
        ends = [list(itertools.accumulate(bucket.parameters[name].numel() for name in s.names)) for s in row.segments]
        for cuts in row.blocks:
            number, span = cuts[0][0]
            yield _Block(place[row.segments[number].names[bisect.bisect_right(ends[number], span.start)]], row, cuts)


class Overlap:
    """The first steps reduce after backward, and show whether this would pay. Every rank must make each call."""

    def __init__(self, model: ParallelModel, bucket: Bucket) -> None:
        self.under_way = False
        self._model, self._bucket, self._names = model, bucket, list(bucket.parameters)
        self._blocks = sorted(_blocks_of(bucket), key=lambda block: block.first)
        self._sums: BackgroundSums | None = None
        self._seconds: list[float] = []
        self._repeats: list[bool] = []  # whether a gradient came twice in a pass, as under reentrant checkpointing
        self._unsent: list[_Block] = []
        self._taken: dict[str, Tensor] = {}
        self._missing = 0  # every parameter from this place on has been taken
        self._used: set[str] = set()

    def may_pay(self, seconds: float) -> bool:
        """Call with the time of each reduction after backward."""
        channel, group = self._model.channel, self._bucket.group
        if self._sums is not None or not self._repeats:
            return True
        self._seconds.append(seconds)
        if len(self._seconds) < _TRIAL_STEPS:
            return True
        size = sum(parameter.nbytes for parameter in self._bucket.parameters.values())
        one_node = any(set(group.ranks) <= set(ranks) for ranks in self._model.job.topology.nodes)
        slow = channel.any(size < SLOW * min(self._seconds))
        if not (slow or channel.any(not one_node)) or channel.any(any(self._repeats)):
            return False
        assert group.collectives is not None
        if channel.any(not group.collectives.allows_threads):
            log.info("MPI was started without MPI_THREAD_MULTIPLE, so gradients are sent only after backward")
            return False
        self._sums = BackgroundSums(group.collectives, slow)
        return True

    @contextmanager
    def backward(self) -> Iterator[None]:
        """The context of the step's last backward pass. From then until `finish`, parameters may have no `grad`."""
        arrivals: list[str] = []

        def note(name: str) -> None:
            arrivals.append(name)
            self._bucket.place(name)

        if self._sums is None:
            self._bucket.on_arrival = note
            yield
            self._bucket.on_arrival = None
            self._repeats.append(len(set(arrivals)) < len(arrivals))
            return
        self._unsent, self._missing = list(self._blocks), len(self._names)
        self._sums.begin(len(self._blocks))
        self.under_way, self._bucket.on_arrival = True, self._take
        try:
            yield
        finally:  # also after an error, or the thread would wait for ever
            for name in self._names:
                self._take(name)

    def _take(self, name: str) -> None:
        """The gradient leaves its parameter, so that autograd can never add to memory that is being sent."""
        if name in self._taken:
            return
        parameter = self._bucket.parameters[name]
        given, gradient = parameter.grad, self._bucket.gradient_or_zeros(name)
        if given is not None:
            self._used.add(name)
        if gradient is given and not self._bucket.is_buffered(name):
            gradient = gradient.clone()  # it may be a view of an activation's gradient, which backward has yet to read
        self._taken[name], parameter.grad = gradient, None
        while self._missing and self._names[self._missing - 1] in self._taken:
            self._missing -= 1
        while self._sums is not None and self._unsent and self._unsent[-1].first >= self._missing:
            _, row, cuts = self._unsent.pop()
            numbers = {number for part in cuts for number, _ in part}
            self._sums.add(block_of({n: row.segments[n].flat(self._taken.__getitem__) for n in numbers}, cuts))

    def finish(self, scale: float, used_anywhere: Callable[[Iterable[str]], set[str]]) -> None:
        """Give each parameter that any rank used its summed gradient, times `scale`."""
        assert self._sums is not None
        parameters, group = self._bucket.parameters, self._bucket.group
        for block in self._sums.finished():
            for piece in itertools.chain(*block) if scale != 1 else ():
                piece.mul_(scale)
        for row in self._bucket.rows:
            if not row.blocks:
                group.all_reduce_scaled(row.segments[0].flat(self._taken.__getitem__), scale)
        late = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
        used = self._used
        if self._model.channel.any(bool(late) or len(used) < len(parameters)):
            used, late_anywhere = used_anywhere(used), used_anywhere(late)
            for name in filter(late_anywhere.__contains__, self._names):
                more = self._taken[name].new_zeros(parameters[name].shape).add_(late.get(name, 0))
                group.all_reduce_scaled(more.view(-1), scale)
                self._taken[name].add_(more)
        for name in used:
            parameters[name].grad = self._taken[name]
        self._end()

    def discard(self) -> None:
        """Drop the sums of a step that was given up."""
        if self._sums is not None and self.under_way:
            list(self._sums.finished())
            self._end()

    def _end(self) -> None:
        self.under_way, self._bucket.on_arrival, self._taken, self._used = False, None, {}, set()
        self._bucket.forget_addresses()
