"""Between replays: noticing a NaN, or a gradient far larger than any before, while the weights are still unchanged."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hpcddp.checks.replay.packing import exact_copy
from hpcddp.checks.replay.repeats import Repeater
from hpcddp.checks.replay.state import Saved
from hpcddp.checks.replay.traces import Trace, norm_of
from hpcddp.engine.batch import Batch

SHARE = 0.004  # of the passes' time, that taking the norm of every gradient may cost, and keeping the state too
# What each may cost where outliers are wanted, however short a step is.
_NORM_SECONDS, _STATE_SECONDS = 1e-4, 5e-4
_WARM_UP, _MEASURED = 2, 3  # steps
_SMALL = 1 << 16
Trigger = Literal["nan", "outlier"]


class _Allowance:
    """Tells when something that is done at every step costs too much, by the least of its last few times."""

    def __init__(self, least_seconds: float) -> None:
        self._least, self._calls = least_seconds, 0
        self._excess: deque[float] = deque(maxlen=_MEASURED)
        self.spent = False

    def charge(self, seconds: float, passes: float) -> None:
        self._calls += 1
        if self._calls > _WARM_UP:
            self._excess.append(seconds - max(SHARE * passes, self._least))
            self.spent |= len(self._excess) == _MEASURED and min(self._excess) > 0


@dataclass
class Watched:
    """Passes that no replay was planned for."""

    norms: Trace
    microbatches: list[Batch] | None  # as they were at first, where forward() is known to write to them
    start: Saved | None  # the state that is known to change, as it was at first


class Triggers:
    """Watches the norms of this rank's own losses and gradients.

    Where all gradients would cost too much, it keeps to a small one near the input, which any fault in an
    activation's gradient reaches.
    """

    def __init__(self, repeater: Repeater, outliers: bool) -> None:
        self._repeater, self._model, self._recorder = repeater, repeater.model, repeater.recorder
        self._outliers = outliers
        self._only: set[str] | None = None
        self._for_norms, self._for_state = _Allowance(_NORM_SECONDS * outliers), _Allowance(_STATE_SECONDS)
        self._norms: deque[float] = deque(maxlen=100)
        self._factor = 5.0

    @contextmanager
    def watching(self, microbatches: list[Batch], numbers: range) -> Iterator[Watched]:
        """The context of those passes."""
        repeater, began = self._repeater, time.perf_counter()
        keeps = self._outliers and not self._for_state.spent
        start = repeater.state.save(only=repeater.changing) if keeps and repeater.changing else None
        copies = exact_copy(microbatches) if keeps and repeater.changes_batch else None
        kept = time.perf_counter()
        with self._recorder.watching(numbers, self._only) as trace:
            yield Watched(trace, copies, start)
        passes = time.perf_counter() - kept
        self._for_state.charge(kept - began, passes)
        self._for_norms.charge(self._recorder.seconds, passes)
        if self._only is None and self._for_norms.spent:
            self._narrow(trace)

    def _narrow(self, trace: Trace) -> None:
        names = [event.name for event in reversed(trace) if event.kind == "gradient"]
        if names:
            self._only = {min(names, key=lambda name: max(_SMALL, self._model.parameters[name].numel()))}
            self._norms.clear()
            self._norms.append(self._norm(trace))

    def _norm(self, trace: Trace) -> float:
        gradients = [event for event in trace if event.kind == "gradient"]
        return norm_of(trace, [event for event in gradients if self._only is None or event.name in self._only])

    def remember(self, trace: Trace) -> None:
        """A trace of passes that were right."""
        self._norms.append(self._norm(trace))

    def fired(self, trace: Trace) -> Trigger | None:
        """Every rank must call it, and gets the same."""
        norm = self._norm(trace)
        nan = not math.isfinite(norm_of(trace, trace))
        outlier = self._outliers and 0 < self._factor * max(self._norms, default=0.0) < norm
        nans, outliers = self._model.channel.sum(np.array([nan, outlier], np.int64)).tolist()
        if not (nans or outliers):
            self._norms.append(norm)
        return "nan" if nans else "outlier" if outliers else None

    def was_the_batch(self, trace: Trace) -> None:
        """Each outlier that was right doubles what the next must be, so that rough data cannot spend the budget."""
        self._factor *= 2
        self.remember(trace)
