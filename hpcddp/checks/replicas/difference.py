"""How two versions of a tensor differ."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hpcddp.errors import counted
from hpcddp.tensors.host import as_array

_SLAB = 1 << 22


@dataclass
class Difference:
    elements: int
    changed: int = 0
    first: int = 0  # the flat index of the first changed element
    bits: int = 0  # in that element
    values: tuple[str, str] = ("", "")
    largest: float = 0.0
    relative: float = 0.0  # the difference's norm over the reference's
    factor: float | None = None  # where one version is a multiple of the other
    unlike: str = ""  # where they cannot be compared element by element

    @property
    def isolated(self) -> bool:
        """Whether so few elements differ that no calculation over the tensor can be the cause."""
        if self.unlike or not self.changed:
            return False
        return self.changed <= min(4, self.elements // 4) or (self.changed == self.bits == 1 < self.elements)

    def __str__(self) -> str:
        if self.unlike:
            return self.unlike
        if self.changed == 1:
            return (
                f"element {self.first:,} of {self.elements:,} is {self.values[0]} against {self.values[1]} "
                f"({counted(self.bits, 'bit')} apart)"
            )
        if self.factor is not None:
            return f"it is {self.factor:.6g} times the other"
        return (
            f"{self.changed:,} of {self.elements:,} elements differ, by up to {self.largest:.3g} "
            f"({self.relative:.3g} of its norm)"
        )


def _wide(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).double().reshape(-1) if flat.is_complex() else flat.double()


def _in_full(element: Tensor) -> str:
    """With enough digits to show a change in its last bit."""
    return f"{element.item():.9g}" if element.is_floating_point() and element.itemsize <= 4 else str(element.item())


def measure(found: Tensor | None, reference: Tensor | None) -> Difference:
    """Both are contiguous host tensors, or None where a rank has no such tensor."""
    if found is None or reference is None:
        return Difference(0, unlike="one rank has it and the other does not")
    if (found.shape, found.dtype) != (reference.shape, reference.dtype):
        return Difference(
            0, unlike=f"it is {found.dtype} {tuple(found.shape)} against {reference.dtype} {tuple(reference.shape)}"
        )
    result = Difference(found.numel())
    products = np.zeros(4)
    for at in range(0, found.numel(), _SLAB):
        one, other = found.view(-1)[at : at + _SLAB], reference.view(-1)[at : at + _SLAB]
        flipped = (as_array(one).view(np.uint8) ^ as_array(other).view(np.uint8)).reshape(len(one), -1)
        changed = np.flatnonzero(flipped.any(1))
        if len(changed) and not result.changed:
            index = int(changed[0])
            result.first, result.bits = at + index, int(np.unpackbits(flipped[index]).sum())
            result.values = (_in_full(one[index]), _in_full(other[index]))
        result.changed += len(changed)
        one, other = _wide(one), _wide(other)
        gap = one - other
        result.largest = max(gap.abs().max().item(), result.largest)
        products += [(left @ right).item() for left, right in ((gap, gap), (other, other), (one, other), (one, one))]
    gaps, others, both, ones = products.tolist()
    result.relative = math.sqrt(gaps / others) if others else math.inf
    tolerance = (8 * torch.finfo(found.dtype).eps) ** 2 + 1e-13 if found.is_floating_point() else 0
    if (
        result.changed > 2
        and both > 0
        and 1 - both * both / (ones * others) <= tolerance
        and abs(both / others - 1) > 1e-5
    ):
        result.factor = both / others
    return result
