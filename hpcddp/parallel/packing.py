"""What passes between two pipeline stages, as one flat tensor.

torch's pipeline schedules need tensors of one fixed shape that all take gradients. Packing gives them that for
uneven microbatches, for masks and indices, and for any nesting.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hpcddp.errors import UsageError
from hpcddp.tensors.nested import map_leaves, tensors_in


@dataclass(frozen=True)
class Slot:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def length(self) -> int:
        """Other types travel as their bytes, each of which any floating type holds exactly."""
        return math.prod(self.shape) * (1 if self.dtype.is_floating_point else self.dtype.itemsize)


def slot_of(tensor: Tensor) -> Slot:
    return Slot(tuple(tensor.shape), tensor.dtype)


@dataclass
class Parcel:
    outline: Any  # the value, with a Slot in place of each tensor
    slots: list[Slot]

    @classmethod
    def of(cls, value: Any) -> "Parcel":
        return cls(map_leaves(slot_of, value), [slot_of(tensor) for tensor in tensors_in(value)])

    @property
    def length(self) -> int:
        return sum(slot.length for slot in self.slots)

    @property
    def dtype(self) -> torch.dtype:
        floating = [slot.dtype for slot in self.slots if slot.dtype.is_floating_point]
        return reduce(torch.promote_types, floating) if floating else torch.float32

    def pack(self, value: Any, length: int) -> Tensor:
        tensors = list(tensors_in(value))
        if [slot_of(tensor) for tensor in tensors] != self.slots or not tensors:
            raise UsageError(
                f"a stage gave {[slot_of(tensor) for tensor in tensors]} where inputs of the same shape gave "
                f"{self.slots}. What passes between stages must be tensors whose shapes follow from the input's; "
                "move the cut with --balance, or use --strategy fsdp."
            )
        flats = [tensor.contiguous().view(-1) for tensor in tensors]
        flats = [(flat if flat.is_floating_point() else flat.view(torch.uint8)).to(self.dtype) for flat in flats]
        if length > self.length:
            flats.append(flats[0].new_zeros(length - self.length))
        return flats[0] if len(flats) == 1 else torch.cat(flats)

    def unpack(self, flat: Tensor) -> Any:
        parts = iter(flat[: self.length].split([slot.length for slot in self.slots]))

        def restore(slot: Slot) -> Tensor:
            if slot.dtype.is_floating_point:
                return next(parts).to(slot.dtype, copy=True).view(slot.shape)  # the next layer may work in place
            return next(parts).detach().to(torch.uint8).view(slot.dtype).view(slot.shape)

        return map_leaves(restore, self.outline, Slot)
