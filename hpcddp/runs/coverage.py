"""How much of a run a check has compared."""

import math
from dataclasses import dataclass

_MOST_REASONS = 16


@dataclass(frozen=True)
class Coverage:
    """Each share is between 0 and 1, or None where the check does not tell."""

    parameters: float | None = None  # of the model's elements
    ranks: float | None = None
    steps: float | None = None  # of those that this attempt took; the record fills it in
    not_compared: tuple[str, ...] = ()  # each as "what: why"

    def joined(self, other: "Coverage") -> "Coverage":
        """What holds of both: the lower shares, and all that either left out."""
        reasons = tuple(dict.fromkeys(self.not_compared + other.not_compared))[:_MOST_REASONS]
        return Coverage(_lower(self.parameters, other.parameters), _lower(self.ranks, other.ranks), self.steps, reasons)

    def __str__(self) -> str:
        shares = {"parameters": self.parameters, "ranks": self.ranks, "steps": self.steps}
        return ", ".join(f"{percent(share)} of {noun}" for noun, share in shares.items() if share is not None)


def percent(share: float) -> str:
    """Rounded down, so that only the whole is 100%, and only nothing is 0%."""
    return f"{100 * share:.1g}%" if 0 < share < 0.01 else f"{math.floor(100 * share + 1e-9)}%"


def _lower(one: float | None, other: float | None) -> float | None:
    return min((share for share in (one, other) if share is not None), default=None)
