"""Tensors inside nested batches, and tensors as host bytes."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcddp.errors import UsageError


def map_leaves(change: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """A copy of nested tuples, lists and mappings with `change` applied to each leaf of type `kind`."""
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
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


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
    bad = torch.zeros(rows, dtype=torch.bool)
    for tensor in tensors_in(value):
        if tensor.is_floating_point() and tensor.shape[:1] == (rows,) and tensor.numel():
            bad |= ~tensor.detach().cpu().isfinite().reshape(rows, -1).all(1)
    return bad.nonzero().flatten().tolist()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_host(tensor: Tensor) -> Tensor:
    """The same values, dense and row-major in host memory. It is the same memory where that already holds."""
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return tensor.resolve_conj().resolve_neg().contiguous()


@cache
def _numpy_type(dtype: torch.dtype) -> str:
    try:
        return str(torch.empty(0, dtype=dtype).numpy().dtype.str)
    except TypeError:
        return np.dtype(f"u{dtype.itemsize}").str


class _Memory:
    """Keeps a tensor alive for as long as an array looks at it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "typestr": _numpy_type(tensor.dtype),
            "version": 3,
        }


def is_plain_memory(tensor: Tensor) -> bool:
    """Whether its values lie in host memory as they are, in row-major order."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    return plain and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def as_array(tensor: Tensor) -> np.ndarray:
    """A contiguous host tensor's memory as an array. A type that NumPy lacks appears as unsigned integers.

    `Tensor.numpy` would forbid for good that the tensor is resized, as quantization observers resize theirs.
    """
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), _numpy_type(tensor.dtype))
    if not is_plain_memory(tensor):
        return tensor.detach().numpy()  # a subclass knows best where its values are
    return np.asarray(_Memory(tensor))


def from_array(array: np.ndarray, dtype: str) -> Tensor:
    """The inverse of `as_array`."""
    return torch.from_numpy(array).view(getattr(torch, dtype))
