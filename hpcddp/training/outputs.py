"""Held-out outputs, brought to one rank in the data set's order."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcddp.errors import UsageError
from hpcddp.parallel.model import ParallelModel
from hpcddp.tensors.host import to_host
from hpcddp.tensors.nested import map_leaves

Column = Tensor | np.ndarray | list[Any] | None  # an entry for each sample, or None for what has none


def _is_values(value: object) -> bool:
    """A list of names or numbers, as collating strings gives."""
    return isinstance(value, list | tuple) and all(isinstance(item, str | bytes | int | float) for item in value)


class _IsLeaf(type):
    def __instancecheck__(cls, value: object) -> bool:
        nested = isinstance(value, Mapping | tuple | list) or is_dataclass(value)
        return not nested or _is_values(value)


class _Leaf(metaclass=_IsLeaf):
    """Whatever `map_leaves` is not to look into."""


def columns_of(value: Any, rows: int) -> list[Column]:
    """Host copies of a batch's leaves. Half precision becomes float32, which NumPy and scikit-learn can take."""
    found: list[Column] = []

    def add(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,):
            narrow = leaf.is_floating_point() and leaf.dtype.itemsize < 4
            found.append(to_host(leaf).to(torch.float32 if narrow else leaf.dtype, copy=True))
        elif isinstance(leaf, np.ndarray) and leaf.shape[:1] == (rows,):
            found.append(leaf.copy())
        else:
            found.append(list(leaf) if _is_values(leaf) and len(leaf) == rows else None)
        return leaf

    map_leaves(add, value, _Leaf)
    return found


def with_columns(like: Any, columns: list[Any]) -> Any:
    """The nesting of `like`, around other leaves."""
    remaining = iter(columns)
    return map_leaves(lambda _: next(remaining), like, _Leaf)


def first_with_outputs(model: ParallelModel) -> int:
    """The rank that computes the output of the held-out set's first sample."""
    mesh = model.mesh
    return next(rank for rank in range(mesh.size) if mesh.at(rank).index("stage") == mesh.stage - 1)


def collect(model: ParallelModel, own: Any) -> list[Any]:
    """Each rank's value that is not None, on `first_with_outputs`. Every rank must call it."""
    channel, collector = model.channel, first_with_outputs(model)
    senders = [rank for rank, sends in enumerate(channel.allgather(own is not None)) if sends]
    if channel.rank == collector:
        return [own if rank == collector else channel.receive(rank) for rank in senders]
    if own is not None:
        channel.send(own, collector)
    return []


class WholeSet:
    """Keeps the batches of one evaluation, and joins them as one process that ran a single batch would have them."""

    def __init__(self, model: ParallelModel) -> None:
        self._model = model
        self._first: tuple[Any, Any] = (None, None)
        self._batches: list[tuple[list[Column], list[Column]]] = []

    def add(self, output: Any, target: Any, rows: int) -> None:
        """Take a batch."""
        if rows:
            self._first = self._first if self._batches else (output, target)
            self._batches.append((columns_of(output, rows), columns_of(target, rows)))

    def joined(self) -> tuple[Any, Any] | None:
        """The outputs and the targets on one rank, and None on the others. Every rank must call it."""
        shares = collect(self._model, (self._model.mesh.data_rank, self._batches) if self._batches else None)
        batches = [batch for _, share in sorted(shares, key=lambda each: each[0]) for batch in share]
        self._batches = []
        if not batches:
            return None
        outputs, targets = (_join([batch[side] for batch in batches], side) for side in (0, 1))
        if all(column is None for column in outputs):
            raise UsageError(
                "score() takes the outputs of all held-out samples, and the model's output has no tensor with a row "
                "for each sample; put the samples in the first dimension."
            )
        return with_columns(self._first[0], outputs), with_columns(self._first[1], targets)


def _join(batches: list[list[Column]], side: int) -> list[Column]:
    what = ("outputs", "targets")[side]
    if len(set(map(len, batches))) > 1:
        raise UsageError(f"the {what} of some batches have more parts than others', so score() cannot get them joined.")
    joined: list[Column] = []
    columns: list[Any] = list(zip(*batches))
    for parts in columns:
        if any(part is None for part in parts):
            joined.append(None)
        elif isinstance(parts[0], list):
            joined.append([item for part in parts for item in part])
        elif len(shapes := sorted({tuple(part.shape[1:]) for part in parts})) > 1:
            raise UsageError(
                f"the {what} of a sample have the shape {shapes[0]} in one batch and {shapes[-1]} in another, so "
                "score() cannot get them joined; pad every batch to one length, or use metrics() with (sum, count)."
            )
        else:
            joined.append(torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts))
    return joined
