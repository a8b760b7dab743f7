"""How to get a tensor's values again, without keeping them."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hpcddp.storage.safetensors import StoredWeight


class View(NamedTuple):
    """How a tensor lies in its memory."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(tuple(tensor.shape), tuple(tensor.stride()), int(tensor.storage_offset()), tensor.dtype)

    @property
    def extent(self) -> tuple[int, int]:
        """The bytes from its first element to the end of its last."""
        length = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride)) if all(self.shape) else 0
        return self.offset * self.dtype.itemsize, (self.offset + length) * self.dtype.itemsize

    def on(self, values: Tensor) -> Tensor:
        """The tensor that lies so in the memory of `values`."""
        tensor = torch.empty(0, dtype=self.dtype, device=values.device)
        return tensor.set_(values.untyped_storage(), self.offset, self.shape, self.stride)

    def empty(self) -> Tensor:
        """A new tensor that lies so. malloc would keep such blocks, and they would add up to the whole model."""
        memory = mmap.mmap(-1, max(1, self.extent[1]), flags=mmap.MAP_PRIVATE)
        return self.on(torch.frombuffer(memory, dtype=torch.uint8))


class Edit(NamedTuple):
    """A write in place, with the generator's state if it draws random numbers."""

    view: View
    write: Callable[[Tensor], object]
    generator: Tensor | None


@dataclass(frozen=True)
class Recipe:
    """`make` gives a new tensor that lies as `view` says, and the edits follow."""

    view: View
    make: Callable[[], Tensor]
    edits: tuple[Edit, ...] = ()
    stored: StoredWeight | None = None  # where the values are exactly a stored tensor's, cast once

    def values(self, view: View | None = None) -> Tensor:
        """All the values, or one view of them."""
        values = self.make()
        if View.of(values) != self.view:
            values = self.view.empty().copy_(values)
        for edit in self.edits:
            with torch.random.fork_rng(devices=[]):
                if edit.generator is not None:
                    torch.set_rng_state(edit.generator)
                edit.write(edit.view.on(values))
        return values if view is None else view.on(values)

    def stored_as(self, view: View) -> StoredWeight | None:
        """The stored tensor that this view is, if it is all of one."""
        return self.stored if view == self.view else None
