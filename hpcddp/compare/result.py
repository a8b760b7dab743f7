"""What `hpcddp compare` found. docs/formats.md describes the fields, which are also its JSON keys."""

from dataclasses import dataclass, field

FAILING = ("non_finite", "missing", "different")
PASSING = ("equal", "close")


@dataclass
class Entry:
    """The verdict on one tensor. Besides the failing and passing statuses there are `local` and `skipped`."""

    name: str
    status: str
    detail: str = ""
    difference: float | None = None
    tolerance: float | None = None
    ranks: list[int] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)


@dataclass
class Comparison:
    files: list[str]
    steps: list[int]
    tensors: list[Entry] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # failures that belong to no one tensor
    notes: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(self.problems) or any(entry.status in FAILING for entry in self.tensors)

    @property
    def empty(self) -> bool:
        """Nothing was compared, which is never a pass."""
        return not self.failed and not any(entry.status in PASSING for entry in self.tensors)
