"""The majority vote over digests."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hpcddp.storage.hdf5 import Table


@dataclass
class Disagreement:
    """Tensors that split a set of peers in the same way."""

    tensors: list[str]
    labels: np.ndarray  # the group of each variant; group 0 is the largest
    table: Table

    @property
    def sizes(self) -> np.ndarray:
        """Of each of `groups`."""
        return np.bincount(self.labels[self.table.variant])

    @property
    def groups(self) -> list[np.ndarray]:
        """The ranks that agree with each other, largest group first."""
        order = np.argsort(self.labels[self.table.variant], kind="stable")
        return np.split(self.table.ranks[order], np.cumsum(self.sizes)[:-1])

    def group(self, number: int) -> np.ndarray:
        """The ranks of one of `groups`."""
        return self.table.ranks[self.labels[self.table.variant] == number]

    @property
    def tie(self) -> bool:
        """Whether no group has a strict majority."""
        return bool(2 * self.sizes[0] <= len(self.table.ranks))

    @property
    def culprits(self) -> np.ndarray:
        """Everyone outside a strict majority, or everyone where there is none."""
        return self.table.ranks if self.tie else self.table.ranks[self.labels[self.table.variant] != 0]


def vote(tables: Iterable[Table]) -> list[Disagreement]:
    """The tensors on which peers differ, gathered by how they split the ranks."""
    found: list[Disagreement] = []
    for table in tables:
        splits: dict[bytes, Disagreement] = {}
        members = np.bincount(table.variant, minlength=len(table.values))
        for column in np.flatnonzero(table.compared):
            digests = table.values[:, column]
            if (digests == digests[0]).all():
                continue
            labels = group_labels(digests, members)
            key = labels.tobytes()
            if key not in splits:
                splits[key] = Disagreement([], np.frombuffer(key, labels.dtype), table)
            splits[key].tensors.append(table.tensors[column])
        found += splits.values()
    return found


def group_labels(digests: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Number the distinct digests by how many ranks hold them, and then by who comes first."""
    # Sorting one word is several times faster than sorting both, and is enough unless two digests share it.
    _, first, inverse = np.unique(digests[:, 0], return_index=True, return_inverse=True)
    if (digests[first, 1][inverse] != digests[:, 1]).any():
        _, first, inverse = np.unique(digests, axis=0, return_index=True, return_inverse=True)
        inverse = inverse.reshape(-1)
    order = np.lexsort((first, -np.bincount(inverse, members)))
    place = np.empty(len(order), np.int32)
    place[order] = np.arange(len(order))
    return place[inverse]
