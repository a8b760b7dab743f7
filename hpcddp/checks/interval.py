"""When to check."""

import math
import statistics
import time
from collections import deque
from dataclasses import dataclass

BUDGET = 0.02
# A check also evicts the step's data from the caches, which its own clock does not see.
_AIM = 0.75 * BUDGET
_EVICTION_SECONDS = 4e-4  # the part of that which does not shrink with the model


@dataclass(frozen=True)
class Moment:
    """Where in a run a check takes place."""

    step: int
    since: int | None  # the last step at which all ranks agreed
    start: int = 0  # the step that this attempt began at, which is not 0 after a resume

    @property
    def before_updates(self) -> bool:
        """Whether the weights are still those that were built or loaded."""
        return self.step == self.start


class Interval:
    """A fixed interval, or the shortest whose checks cost under 2% of training time.

    Ranks add their timings to the check's own message, so all of them choose the same from the same sums.
    """

    def __init__(self, fixed: int | None, reserved: float = 0.0) -> None:
        """`reserved` is the share of the time that checks with a schedule of their own take."""
        self._aim = _AIM - reserved
        self.automatic, self.steps = fixed is None, fixed or 1
        self.measured = False  # a very short run ends before it has chosen
        self._last: int | None = None
        self._resumed = time.perf_counter()
        self._costs: deque[float] = deque(maxlen=5)
        self._waits: deque[float] = deque(maxlen=5)
        self._paces: deque[float] = deque(maxlen=3)

    def due(self, step: int) -> bool:
        """Whether to check this step. The first always is."""
        if self._last is None:
            return True
        return step - self._last >= self.steps if self.automatic else step % self.steps == 0

    def timings(self, step: int) -> list[int]:
        """Nanoseconds for a check and for a step, as this rank has seen them."""
        if self._last is not None and step > self._last:
            self._paces.append((time.perf_counter() - self._resumed) / (step - self._last))
        if len(self._costs) < 2 or not self._paces:  # the first check and the first step warm things up
            return [0, 0]
        # Most of a wait is for a slower rank, which the next step would have waited for anyway.
        cost = statistics.median_low(self._costs) + min(self._waits) + _EVICTION_SECONDS
        return [int(1e9 * cost), int(1e9 * min(self._paces))]

    def checked(self, step: int, seconds: float, waited: float, summed_timings: list[int]) -> None:
        """Note what a check cost this rank, and choose the next interval from the sum of all ranks' `timings`."""
        cost, pace = summed_timings
        if self.automatic and pace:
            self.steps, self.measured = max(1, math.ceil(cost / (self._aim * pace))), True
        self._costs.append(seconds)
        self._waits.append(waited)
        self._last, self._resumed = step, time.perf_counter()
