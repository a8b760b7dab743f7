"""A linear checksum of a tensor, to which the checksums of its parts add up however it is cut."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from hpcddp.tensors.host import is_plain_memory, to_host

_IMAGINARY_WEIGHT = 0.7


def real_values(tensor: Tensor) -> Tensor:
    """The tensor in plain host memory, as float32 or float64. It is a linear function of a complex one."""
    if tensor.requires_grad or not is_plain_memory(tensor):
        tensor = to_host(tensor)
    if tensor.is_complex():
        tensor = tensor.real + _IMAGINARY_WEIGHT * tensor.imag
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


@lru_cache(1024)
def _weights(
    dtype: torch.dtype, seed: int, shape: tuple[int, ...], offset: tuple[int, ...], sizes: tuple[int, ...]
) -> Tensor:
    """A box, flattened, of a random tensor whose values are between 0.5 and 1.5 in size."""
    uniform = torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu") - 0.5
    box = uniform[tuple(slice(start, start + size) for start, size in zip(offset, sizes))]
    return (2 * box + torch.where(box < 0, -0.5, 0.5)).reshape(-1).to(dtype)


def checksum(values: Tensor, shape: Sequence[int], offset: Sequence[int] = ()) -> float:
    """The checksum of `real_values` that lie at `offset` in a tensor of `shape`.

    An element's weight is that of its row in the whole tensor times that of its place in the row.
    """
    if not values.numel():
        return 0.0
    shape, sizes = tuple(shape), tuple(values.shape)
    offset = tuple(offset) or (0,) * len(shape)
    rows = _weights(values.dtype, 0, shape[:1], offset[:1], sizes[:1])
    if len(shape) < 2:
        return values.view(-1).dot(rows).item()
    columns = _weights(values.dtype, 1, shape[1:], offset[1:], sizes[1:])
    matrix = values if len(shape) == 2 else values.view(sizes[0], -1)
    return matrix.mv(columns).dot(rows).item()


def squared_norm(values: Tensor) -> float:
    """The sum of the squares of `real_values`."""
    flat = values.view(math.prod(values.shape))
    return flat.dot(flat).item()
