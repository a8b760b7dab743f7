"""What one run of some microbatches computed on one rank, in the order in which it did."""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from torch import Tensor

from hpcddp.checks.replay.exchanges import Exchanges
from hpcddp.checks.replay.summaries import LEAST, Summaries, Summary
from hpcddp.engine.batch import StepBatch
from hpcddp.parallel.model import ParallelModel

RESULTS = ("loss", "gradient")  # the other kinds, "sent" and "received", only tell where a difference began


class Event(NamedTuple):
    """It is the same in every run of the same work, however a pipeline orders its forward and backward passes."""

    kind: str
    name: str
    forward: bool
    occurrence: int


Trace = dict[Event, Summary]


def gap(one: Trace, other: Trace, kinds: Collection[str] = RESULTS) -> float:
    """How far apart two runs' losses or gradients are, as a share of their size. Only equal bits give 0."""
    gaps = [0.0]
    for kind in kinds:
        first, second = ({event for event in trace if event.kind == kind} for trace in (one, other))
        if first != second and _is_whole(one) and _is_whole(other):
            return math.inf
        both = sorted(first & second)
        if apart := math.hypot(*(one[event].distance(other[event]) for event in both)):
            size = min(norm_of(trace, both) for trace in (one, other))
            gaps.append(apart if apart == math.inf else min(max(apart / (size or apart), LEAST), 1 / LEAST))
    return max(gaps)


def norm_of(trace: Trace, events: Collection[Event]) -> float:
    """Of all those tensors together. It is infinite if any is not finite."""
    norm = math.hypot(*(trace[event].norm for event in events))
    return math.inf if math.isnan(norm) else norm


def _is_whole(trace: Trace) -> bool:
    return any(summary.digest is not None for summary in trace.values())


def first_difference(wrong: Trace, right: Trace, tolerance: float) -> Event | None:
    """Where the wrong run left the right one."""
    gradients = norm_of(right, [event for event in right if event.kind == "gradient"])
    for event, summary in wrong.items():
        if event in right:
            size = gradients if event.kind == "gradient" else right[event].norm
            if summary.distance(right[event]) > (tolerance * size if math.isfinite(size) else 0):
                return event
    return None


class Recorder:
    """Takes a trace of whatever passes run inside `recording`."""

    def __init__(self, model: ParallelModel) -> None:
        self._model, self._backend = model, model.backend
        self._summaries: Summaries | None = None
        self._events: list[Event] = []
        self._seen: Counter[tuple[str, str, bool]] = Counter()
        self._numbers: Collection[int] = ()
        self._only: Collection[str] | None = None
        self._open = self._forward = False
        self.exchanges = Exchanges(model, self._add, lambda: self._forward)
        self.seconds = 0.0  # that the last recording has cost
        self.bytes = 0  # of its losses and gradients
        # A hook's work would become part of XLA's graph, so there the gradients are taken once the graph has run.
        self._hooks = None if model.backend.lazy else model.hook_gradients(self._add_gradient)

    @property
    def sees_gradients(self) -> bool:
        """torch_xla's FSDP reduces them inside backward."""
        return not (self._backend.lazy and self._model.config.strategy == "fsdp")

    def follow_unfrozen(self) -> None:
        """Call before a step's passes and not between their repeats, which must all watch the same gradients."""
        if self._hooks is not None:
            self._hooks.follow_unfrozen()

    @contextmanager
    def recording(self, batch: StepBatch, numbers: Collection[int]) -> Iterator[Trace]:
        """A whole trace of these microbatches. It is filled in at the end."""
        with self._taking(numbers, None, whole=True) as trace, self.exchanges.watching():
            yield trace
            if self._backend.lazy:
                self._add_results(batch)

    def watching(self, numbers: Collection[int], only: Collection[str] | None) -> AbstractContextManager[Trace]:
        """A trace of norms alone: of the losses, and of all gradients or `only` some."""
        return self._taking(numbers, only, whole=False)

    @contextmanager
    def _taking(self, numbers: Collection[int], only: Collection[str] | None, whole: bool) -> Iterator[Trace]:
        summaries = self._summaries = Summaries(self._backend, whole)
        self._numbers, self._only, self._events, self._seen = numbers, only, [], Counter()
        self.seconds, self.bytes = 0.0, 0
        trace: Trace = {}
        try:
            yield trace
        finally:
            self._summaries, self._open = None, False
        trace.update(zip(self._events, summaries.read()))

    @contextmanager
    def forward(self, number: int) -> Iterator[None]:
        """The context of a forward pass. What follows, until the next one, is its backward pass."""
        self._open = self._summaries is not None and number in self._numbers and not self._backend.lazy
        self._forward = True
        try:
            yield
        finally:
            self._forward = False

    def add_loss(self, total: Tensor) -> None:
        self._add("loss", "", total)

    def _add_gradient(self, name: str, parameter: Tensor, gradient: Tensor) -> None:
        if self._open and (self._only is None or name in self._only):
            self._add("gradient", name, gradient)

    def _add_results(self, batch: StepBatch) -> None:
        self._backend.end_step()
        self._open = True
        self._add("loss", "", batch.local_totals[:1])
        for name, parameter in self._model.parameters.items() if self.sees_gradients else ():
            if parameter.grad is not None:
                self._add("gradient", name, parameter.grad)

    def _add(self, kind: str, name: str, tensor: Tensor) -> None:
        # A later stage receives before its first forward pass has begun.
        if self._summaries is None or not (self._open or (kind == "received" and self._model.mesh.stage > 1)):
            return
        began, place = time.perf_counter(), (kind, name, self._forward)
        self._events.append(Event(*place, self._seen[place]))
        self._seen[place] += 1
        self._summaries.add(tensor)
        self.bytes += tensor.numel() * tensor.element_size() * (kind in RESULTS)
        self.seconds += time.perf_counter() - began
