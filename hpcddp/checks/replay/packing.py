"""Handing a batch to a peer, down to how it lies in memory, on which a CPU kernel's rounding may depend."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcddp.tensors.host import as_array
from hpcddp.tensors.nested import map_leaves

_ALIGNMENT = 64


def exact_copy(value: Any) -> Any:
    """A nested value with tensors of its own, which a forward pass may write to."""
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = _rebuild(*_parts(tensor)) if _is_dense(tensor) else tensor.clone()
        return copies[id(tensor)]

    return map_leaves(copy, value)


def _is_dense(value: object) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not (value.is_nested or value.is_quantized)


def _parts(tensor: Tensor) -> tuple[Any, ...]:
    """Only the stretch of memory that it covers, since it may be a view of a whole data set."""
    host = tensor.detach().cpu().resolve_conj().resolve_neg()
    span = 1 + sum((size - 1) * stride for size, stride in zip(host.shape, host.stride())) if host.numel() else 0
    values = as_array(host.as_strided((span,), (1,))).tobytes()
    lead = host.data_ptr() % _ALIGNMENT // host.element_size()
    return values, lead, host.dtype, tuple(host.shape), host.stride(), tensor.device.type, tensor.requires_grad


def _rebuild(
    values: bytes, lead: int, dtype: torch.dtype, shape: Any, stride: Any, device: str, requires_grad: bool
) -> Tensor:
    memory = torch.empty(lead + len(values) // dtype.itemsize, dtype=dtype)
    if values:
        as_array(memory[lead:]).view(np.uint8)[:] = np.frombuffer(values, np.uint8)
    return memory.as_strided(shape, stride, lead).to(device).requires_grad_(requires_grad)


def _generator(device: str, state: Tensor) -> torch.Generator:
    return torch.Generator(torch.empty(0, device=device).device).set_state(state)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return _generator, (value.device.type, value.get_state())
        return (_rebuild, _parts(value)) if _is_dense(value) else NotImplemented


def pack(value: Any) -> bytes:
    """For `pickle.loads`, which puts each tensor on the reader's own device of its kind."""
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()
