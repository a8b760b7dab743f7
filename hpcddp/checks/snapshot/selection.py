"""Which tensors a snapshot stores, and from which ranks, within its size limit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hpcddp.checks.replicas.tables import DigestTables
from hpcddp.checks.replicas.vote import Disagreement, group_labels
from hpcddp.errors import counted, format_bytes, name_ranks
from hpcddp.storage.base_model import BaseModel
from hpcddp.storage.hdf5 import Table

LOGICAL_KINDS = ("weights", "grads", "buffers")
_MOST_CULPRITS = 16  # whose tensors an oversized snapshot keeps
_DATASET_BYTES = 512  # HDF5's own cost
_LINK_BYTES = 128


@dataclass(frozen=True)
class Copy:
    """One stored version of one tensor."""

    table: int
    column: int
    variant: int  # a row of the table that has this version
    rank: int  # who sends it
    logical: bool  # it is the model's version: the majority's, or the first rank's of a tensor that is rightly local


@dataclass
class Selection:
    copies: list[Copy]
    ranks: list[int]  # those that get a group under /ranks
    left_out: str
    base: BaseModel | None = None  # has the weights that it refers to, of which there are no copies


def select(
    digest_tables: DigestTables,
    disagreements: list[Disagreement],
    suspects: set[str],
    culprits: list[int],
    limit: int,
    base: BaseModel | None = None,
) -> Selection:
    """`suspects` are keys beyond those that disagree, such as the tensors that are not finite."""
    suspects = suspects | {key for found in disagreements for key in found.tensors}
    if base is not None:
        innocent = {name: found for name, found in base.weights.items() if f"weights/{name}" not in suspects}
        base = replace(base, weights=innocent)
    elsewhere = {f"weights/{name}" for name in base.weights} if base else set()
    everyone = sorted({rank for table in digest_tables.tables for rank in table.ranks.tolist()})
    copies: list[Copy] = []
    size = 0
    for number, table in enumerate(digest_tables.tables):
        columns = [column for column in _columns(table, suspects) if table.tensors[column] not in elsewhere]
        for copy in _versions(number, table, columns, everyone):
            copies.append(copy)
            size += int(digest_tables.sizes[number][copy.column]) + _DATASET_BYTES
            if size > limit:
                break
        size += len(table.values) * len(table.tensors) * _LINK_BYTES
        if size > limit:
            return replace(_suspects_only(digest_tables, disagreements, suspects, culprits, limit), base=base)
    return Selection(copies, everyone, "", base)


def _columns(table: Table, suspects: set[str]) -> list[int]:
    always = tuple(f"{kind}/" for kind in (*LOGICAL_KINDS, "local_grads"))
    return [column for column, key in enumerate(table.tensors) if key.startswith(always) or key in suspects]


def _versions(number: int, table: Table, columns: list[int], ranks: list[int]) -> Iterator[Copy]:
    """The distinct versions of each column that the given ranks hold."""
    members = np.bincount(table.variant, minlength=len(table.values))
    chosen = np.isin(table.ranks, ranks) if len(table.ranks) > 1 else np.array([True])
    holders, variants = table.ranks[chosen], table.variant[chosen]
    for column in columns:
        digests = table.values[:, column]
        if (digests == digests[0]).all():
            labels, firsts = np.zeros(len(digests), int), [0]
        else:
            labels = group_labels(digests, members)
            firsts = np.unique(labels[variants], return_index=True)[1].tolist()
        model = 0 if table.compared[column] else labels[table.variant[0]]
        logical_kind = table.tensors[column].partition("/")[0] in LOGICAL_KINDS
        for first in firsts:
            if digests[variants[first]].any():
                logical = logical_kind and labels[variants[first]] == model
                yield Copy(number, column, int(variants[first]), int(holders[first]), bool(logical))


def _suspects_only(
    digest_tables: DigestTables, disagreements: list[Disagreement], suspects: set[str], culprits: list[int], limit: int
) -> Selection:
    healthy = {int(found.group(0)[0]) for found in disagreements[:_MOST_CULPRITS]}
    ranks = sorted({*culprits[:_MOST_CULPRITS], *healthy})
    copies: list[Copy] = []
    size = dropped = 0
    for number, table in enumerate(digest_tables.tables):
        if not ranks or not np.isin(ranks, table.ranks).any():
            continue
        for column in [column for column, key in enumerate(table.tensors) if key in suspects]:
            versions = list(_versions(number, table, [column], ranks))
            cost = len(versions) * (int(digest_tables.sizes[number][column]) + _DATASET_BYTES)
            # The first suspect is kept whatever it costs: a failure with no tensor to look at helps nobody.
            if size + cost <= limit or not copies:
                copies += versions
                size += cost
            else:
                dropped += 1
    kept = len({(copy.table, copy.column) for copy in copies})
    text = f"over --snapshot-limit {format_bytes(limit)}, so it holds every digest but "
    text += f"only {counted(kept, 'suspect tensor')}, from {name_ranks(ranks)}" if kept else "no tensor"
    return Selection(
        copies, ranks if kept else [], text + (f"; {dropped} more suspects did not fit" if dropped else "")
    )
