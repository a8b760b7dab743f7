"""The number types of a training step, in one record.

A trained parameter is its own master: it keeps the type that it was built with, and so do its gradient and its place
in a checkpoint. Products work on rounded copies, which autocast makes, or which fsdp gathers in its stead.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

# Attributes of a parameter, by which a built-in workload says what it knows of it.
STORED = "hpcddp_stored"  # the 16-bit type of the file that it comes from
ROUNDED = "hpcddp_rounded"  # whether it is only ever used as autocast rounds it


@dataclass(frozen=True)
class Precision:
    """What `--precision` comes to. A workload that builds weights of another type keeps them in that type."""

    compute: torch.dtype = torch.float32
    """Of matrix products, through autocast."""
    stored: torch.dtype = torch.float32
    """Of the shards that `zero1` steps where it splits by rows."""
    reduce: torch.dtype = torch.float32
    """The narrowest in which the chunked loss and fsdp add gradients up."""
    fp8: bool = False
    """Whether the blocks' linear layers round their operands further, to 8 bits."""
    keeps_copies: bool = True
    """Whether a weight's rounded copy lasts for the whole forward pass, also where backward will recompute it."""

    @classmethod
    def named(cls, name: str) -> "Precision":
        """The record for a value of `--precision`."""
        compute = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}[name]
        return cls(compute, fp8=name == "fp8")

    @property
    def mixed(self) -> bool:
        """Whether products are computed under autocast, and not in the type of their weights."""
        return self.compute != torch.float32

    def autocast(self, device_type: str) -> AbstractContextManager[Any]:
        """The context of a forward pass on this kind of device."""
        if not self.mixed:
            return nullcontext()
        return torch.autocast(device_type, self.compute, cache_enabled=None if self.keeps_copies else False)
