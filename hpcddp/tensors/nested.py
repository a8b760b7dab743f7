"""Tensors inside nested batches."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from hpcddp.errors import UsageError


def map_leaves(change: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """A copy of nested tuples, lists, mappings and dataclasses with `change` applied to each leaf of type `kind`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            changed[key] = map_leaves(change, item, kind)
        return changed
    if isinstance(value, tuple | list):
        items = [map_leaves(change, item, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if _is_record(value):
        changed = copy.copy(value)
        for spec in dataclasses.fields(value):
            object.__setattr__(changed, spec.name, map_leaves(change, getattr(value, spec.name), kind))
        return changed
    return value


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def to_device(value: Any, device: torch.device) -> Any:
    """Move a batch's tensors, and the objects in it that move themselves, as graph batches do."""

    def move(leaf: Any) -> Any:
        return leaf.to(device, non_blocking=True) if isinstance(leaf, Tensor) else leaf.to(device)

    return map_leaves(move, value, _Movable)


class _HasTo(type):
    def __instancecheck__(cls, value: object) -> bool:
        return callable(getattr(type(value), "to", None)) and not isinstance(value, Mapping | tuple)


class _Movable(metaclass=_HasTo):
    """Anything with a `to` method."""


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors that `map_leaves` would change, in its order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif _is_record(value):
        for spec in dataclasses.fields(value):
            yield from tensors_in(getattr(value, spec.name))


def call(model: Callable[..., Any], inputs: Any) -> Any:
    """A tuple input is passed as positional arguments, a dict as keywords."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def batch_rows(inputs: Any, target: Any) -> int:
    """The weight of a batch's mean loss: the length of its target, or else of its input."""
    for tensor in tensors_in((target, inputs)):
        if tensor.dim():
            return tensor.shape[0]
    raise UsageError(
        "this batch holds no tensor with a batch dimension; give batches whose first dimension is samples."
    )


def take_rows(value: Any, rows: int, index: Any) -> Any:
    """Index every tensor that has one row for each sample."""
    return map_leaves(lambda tensor: tensor[index] if tensor.shape[:1] == (rows,) else tensor, value)


def share(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive ranges whose lengths differ by at most one, the longer first."""
    size, longer = divmod(total, parts)
    start = index * size + min(index, longer)
    return range(start, start + size + (index < longer))


def non_finite_rows(value: Any, rows: int) -> list[int]:
    """The samples of a batch that hold a NaN or an infinity."""
    bad = torch.zeros(rows, dtype=torch.bool)
    for tensor in tensors_in(value):
        if tensor.is_floating_point() and tensor.shape[:1] == (rows,) and tensor.numel():
            bad |= ~tensor.detach().cpu().isfinite().reshape(rows, -1).all(1)
    return bad.nonzero().flatten().tolist()
