"""Tensors as host bytes."""

from functools import cache

import numpy as np
import torch
from torch import Tensor


def dtype_name(dtype: torch.dtype) -> str:
    """`float32`, as files record it."""
    return str(dtype).removeprefix("torch.")


def to_host(tensor: Tensor) -> Tensor:
    """The same values, dense and row-major in host memory. It is the same memory where that already holds."""
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return tensor.resolve_conj().resolve_neg().contiguous()


def write_into(tensor: Tensor, values: Tensor) -> None:
    """`copy_`, also into a tensor that `expand` has made, whose elements share their memory."""
    if tensor.layout == torch.strided and 0 in tensor.stride():
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor, values = tensor[once], values[once]
    tensor.copy_(values)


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
