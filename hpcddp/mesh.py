"""Which ranks work together. Integers only, so that a layout can be judged without torch or a launch."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

AXES = ("replica", "shard", "stage", "tensor")
DATA = ("replica", "shard")  # ranks along these axes take different samples


@dataclass(frozen=True)
class Mesh:
    """The ranks as a grid of replica × shard × stage × tensor, numbered with the last axis fastest."""

    replica: int = 1
    shard: int = 1
    stage: int = 1
    tensor: int = 1
    rank: int = 0

    @property
    def size(self) -> int:
        return self.count(*AXES)

    @property
    def data_size(self) -> int:
        return self.count(*DATA)

    @property
    def data_rank(self) -> int:
        return self.index(*DATA)

    def count(self, *axes: str) -> int:
        """The size of a group that spans these axes."""
        return math.prod(getattr(self, axis) for axis in axes)

    def stride(self, axis: str) -> int:
        """How far apart neighbours along an axis are."""
        return self.count(*AXES[AXES.index(axis) + 1 :])

    def index(self, *axes: str) -> int:
        """This rank's position in `ranks(*axes)`."""
        position = 0
        for axis in sorted(axes, key=AXES.index):
            position = position * self.count(axis) + self.rank // self.stride(axis) % self.count(axis)
        return position

    def ranks(self, *axes: str) -> Sequence[int]:
        """The ranks that differ from this one only along these axes, itself included."""
        first = self.rank - sum(self.index(axis) * self.stride(axis) for axis in axes)
        steps = [range(0, self.count(axis) * self.stride(axis), self.stride(axis)) for axis in axes]
        return as_peers(first + sum(offsets) for offsets in itertools.product(*steps))

    def partition(self, *axes: str) -> list[Sequence[int]]:
        """Every rank's `ranks(*axes)`, each group once."""
        others = [axis for axis in AXES if axis not in axes]
        return [self.at(first).ranks(*axes) for first in self.at(0).ranks(*others)]

    def at(self, rank: int) -> "Mesh":
        """The same mesh, seen from another rank."""
        return replace(self, rank=rank)


def as_peers(ranks: Iterable[int]) -> Sequence[int]:
    """One spelling for each set of ranks, which is cheap to hash where it can be a range."""
    ordered = tuple(sorted(ranks))
    span = range(ordered[0], ordered[-1] + 1, ordered[1] - ordered[0] if len(ordered) > 1 else 1)
    return span if tuple(span) == ordered else ordered
