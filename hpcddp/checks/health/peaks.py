"""The rank whose own gradient left the usual range first, before the reduction gave it to all."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpcddp.errors import name_ranks

_OUT_OF_LINE = 1000  # times the largest value that a typical rank has ever had
_CALM = 30  # the most that the other ranks' values may have grown by in that step
_MOST_UNREAD = 64  # steps

# Values of a gradient. A call into torch costs more than a copy of a few, so those are bytes until they are read.
Values = Tensor | tuple[bytes, torch.dtype]


class Peak(NamedTuple):
    """The largest value in a step's own gradients. A NaN counts as infinite."""

    step: int
    value: float
    tensor: str


def _largest(pieces: list[Values]) -> list[float]:
    """The largest magnitude in each."""
    groups: dict[object, list[int]] = {}
    for index, piece in enumerate(pieces):
        kind = (piece.device, piece.dtype) if isinstance(piece, Tensor) else (len(piece[0]), piece[1])
        groups.setdefault(kind, []).append(index)
    numbers = [0.0] * len(pieces)
    for indices in groups.values():
        group: list[Any] = [pieces[index] for index in indices]
        if isinstance(group[0], Tensor):
            joined = torch.stack(group)
        else:
            joined = torch.frombuffer(bytearray().join(raw for raw, _ in group), dtype=group[0][1])
        for index, number in zip(indices, joined.view(len(group), -1).abs().amax(1).tolist()):
            numbers[index] = math.inf if math.isnan(number) else number
    return numbers


@dataclass
class Peaks:
    """One rank's history. It keeps only the steps that set a record, so it stays short."""

    records: list[Peak] = field(default_factory=list)
    not_finite: Peak | None = None  # the first of an unbroken run up to now
    _unread: list[tuple[int, Mapping[str, list[Values]]]] = field(default_factory=list)

    def add(self, step: int, values: Mapping[str, list[Values]]) -> None:
        """They are read later, and together, so that no step waits for its device."""
        self._unread.append((step, values))
        if len(self._unread) >= _MOST_UNREAD:
            self.read()

    def read(self) -> "Peaks":
        """Bring the history up to date."""
        pieces = [piece for _, values in self._unread for own in values.values() for piece in own]
        numbers = iter(_largest(pieces))
        for step, values in self._unread:
            named = [(next(numbers), name) for name, own in values.items() for _ in own]
            largest, tensor = max(named, key=lambda pair: pair[0], default=(0.0, ""))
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
