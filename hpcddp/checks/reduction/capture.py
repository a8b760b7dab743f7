"""Copies of a rank's gradients from before their reduction."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class GradientSum:
    """One parameter's gradients, added up over backward passes."""

    total: Tensor | None = None  # its memory is used again after `clear`
    passes: int = 0
    seconds: float = 0.0
    arrived: float = 0.0  # when the first came, which orders parameters from the loss backward

    def add(self, gradient: Tensor) -> None:
        """Add a copy of what backward has just computed."""
        began = time.perf_counter()
        if gradient.requires_grad or gradient.layout is not torch.strided:
            gradient = gradient.detach().to_dense()
        if self.total is None:
            self.total = gradient.clone(memory_format=torch.contiguous_format)
        elif self.passes:
            self.total.add_(gradient)
        else:
            self.total.copy_(gradient)
        if not self.passes:
            self.arrived = began
        self.passes += 1
        self.seconds += time.perf_counter() - began

    def clear(self) -> None:
        """Begin a new sum."""
        self.passes, self.seconds = 0, 0.0


def totals_of(sums: dict[str, GradientSum]) -> dict[str, Tensor]:
    """The sums that hold anything, in the order in which backward produced them."""
    ordered = sorted(sums.items(), key=lambda item: item[1].arrived)
    return {name: found.total for name, found in ordered if found.passes and found.total is not None}
