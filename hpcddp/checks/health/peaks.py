"""The rank whose own gradient left the usual range first, before the reduction gave it to all."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hpcddp.errors import name_ranks

_OUT_OF_LINE = 1000  # times the largest value that a typical rank has ever had
_CALM = 30  # the most that the other ranks' values may have grown by in that step
_MOST_UNREAD = 256


class Peak(NamedTuple):
    """The largest value in a step's own gradients. A NaN counts as infinite."""

    step: int
    value: float
    tensor: str


@dataclass
class Peaks:
    """One rank's history. It keeps only the steps that set a record, so it stays short."""

    records: list[Peak] = field(default_factory=list)
    not_finite: Peak | None = None  # the first of an unbroken run up to now
    _unread: list[tuple[int, Mapping[str, float | Tensor]]] = field(default_factory=list)

    def add(self, step: int, values: Mapping[str, float | Tensor]) -> None:
        """Values that are still on a device are read later, and together."""
        self._unread.append((step, values))
        if len(self._unread) >= _MOST_UNREAD:
            self.read()

    def read(self) -> "Peaks":
        """Bring the history up to date."""
        waiting = [value for _, values in self._unread for value in values.values() if isinstance(value, Tensor)]
        numbers = iter(torch.stack([each.to(waiting[0].device) for each in waiting]).tolist() if waiting else ())
        for step, values in self._unread:
            largest, tensor = 0.0, ""
            for name, value in values.items():
                number = next(numbers) if isinstance(value, Tensor) else value
                if not number <= largest and largest < math.inf:
                    largest, tensor = math.inf if math.isnan(number) else number, name
            if largest == math.inf:
                self.not_finite = self.not_finite or Peak(step, largest, tensor)
            elif largest:
                self.not_finite = None
                if not self.records or largest > 1.5 * self.records[-1].value:
                    self.records.append(Peak(step, largest, tensor))
        self._unread.clear()
        return self

    def jumped_since(self, step: int) -> bool:
        """Whether this rank may be an outlier, which only the other ranks can tell."""
        return self.read().until(step) * _CALM < self.until(math.inf)

    def until(self, step: float) -> float:
        """The largest finite value up to that step."""
        return max((peak.value for peak in self.records if peak.step <= step), default=0.0)


@dataclass(frozen=True)
class Culprit:
    """Ranks whose own gradient stood out at one step."""

    peak: Peak
    ranks: list[int]
    typical: float

    def __str__(self) -> str:
        held = "NaN or infinity" if self.peak.value == math.inf else f"a value of {self.peak.value:.3g}"
        others = f"had never been far above {self.typical:.3g}" if self.typical else "was finite"
        return (
            f"At step {self.peak.step} the own gradient of {self.peak.tensor} on {name_ranks(self.ranks)} held {held}, "
            f"before the reduction; a typical rank's {others}."
        )


def culprits(by_rank: Sequence[Peaks | None], data_ranks: Sequence[int], cohorts: Sequence[int]) -> list[Culprit]:
    """The earliest first. Ranks that share a batch compute together, and are named together."""
    found = []
    for cohort in set(cohorts):
        known = {rank: own for rank, own in enumerate(by_rank) if own is not None and cohorts[rank] == cohort}
        events: dict[int, dict[int, Peak]] = {}
        for rank, own in known.items():
            for peak in filter(None, [*own.records, own.not_finite]):
                events.setdefault(peak.step, {})[rank] = peak
        for step, peaks in events.items():
            sizes = [own.until(step) for own in known.values() if own.until(step)]
            typical = statistics.median_low(sizes) if sizes else 0.0
            high = [
                rank
                for rank, peak in peaks.items()
                if peak.value == math.inf or peak.value > _OUT_OF_LINE * typical > 0
            ]
            guilty = {data_ranks[rank] for rank in high}
            others = [own for rank, own in known.items() if data_ranks[rank] not in guilty]
            if high and others and all(_is_calm(own, step) for own in others):
                ranks = [rank for rank in known if data_ranks[rank] in guilty]
                found.append(Culprit(peaks[high[0]], ranks, typical))
    return sorted(found, key=lambda culprit: culprit.peak.step)


def _is_calm(own: Peaks, step: int) -> bool:
    """When training diverges, every rank's gradient grows, and the first to overflow is not to blame."""
    if own.not_finite is not None and own.not_finite.step <= step:
        return False
    before = own.until(step - 3) or (own.records[0].value if own.records else 0.0)
    return own.until(step) <= _CALM * before
