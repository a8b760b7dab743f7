"""Joining the data ranks' samples inside a model or a loss, so that it sees the global batch as one process would."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from hpcddp.backends.group import Group
from hpcddp.errors import UsageError


@dataclass
class DataRanks:
    """The ranks whose samples make up a batch, and what the user's code has asked of them."""

    group: Group | None = None  # None where a rank stands for one whole process
    device: torch.device | None = None
    fixed_shapes: bool = False  # all ranks' tensors are alike, and reading a length would cut XLA's graph
    microbatches: int = 1  # that the batch is being run in
    gathered: bool = False  # `all_gather` has been called
    normalised: bool = False  # a SyncBatchNorm has taken a batch's statistics

    current: ClassVar["DataRanks | None"] = None  # of the process and no thread, as backward may have its own
    _latest: ClassVar["tuple[object, DataRanks] | None"] = None

    @property
    def used(self) -> bool:
        return self.gathered or self.normalised

    @contextmanager
    def serving(self, microbatches: int = 1) -> Iterator["DataRanks"]:
        """The user's code in this block means these ranks."""
        before = DataRanks.current, self.microbatches
        DataRanks.current, self.microbatches = self, microbatches
        try:
            yield self
        finally:
            DataRanks.current, self.microbatches = before

    def make_default(self) -> None:
        """They are also meant between steps, for as long as this job's process group lasts."""
        DataRanks._latest = dist.group.WORLD, self

    @classmethod
    def meant(cls) -> "DataRanks":
        """Without an engine, as in a script with its own DistributedDataParallel, every rank is a data rank."""
        if cls.current is not None:
            return cls.current
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return cls()
        if cls._latest is not None and cls._latest[0] is dist.group.WORLD:
            return cls._latest[1]
        return cls(Group(range(dist.get_world_size()), dist.get_rank(), dist.group.WORLD))

    def require_whole_batch(self, who: str) -> None:
        """Refuse what would silently see only a part of the global batch."""
        if self.microbatches > 1:
            raise UsageError(
                f"{who} needs the whole batch at once, and here that runs as {self.microbatches} microbatches, one "
                "after the other. Give --microbatches 1, and save memory with --activation-checkpointing."
            )

    def gather(self, tensor: Tensor, alike: bool = False) -> Tensor:
        """All ranks' rows, in their order. `alike` says that all have as many."""
        if self.group is None or self.group.size == 1:
            return tensor.clone()
        own = tensor.to(self.device or tensor.device)
        lengths = [len(own)] * self.group.size if alike or self.fixed_shapes else _lengths(self.group, own)
        if len(set(lengths)) == 1:
            return _Gather.apply(own, self.group).to(tensor.device)
        padded = torch.cat([own, own.new_zeros(max(lengths) - len(own), *own.shape[1:])])
        blocks = _Gather.apply(padded, self.group).chunk(self.group.size)
        return torch.cat([block[:length] for block, length in zip(blocks, lengths)]).to(tensor.device)


def alone() -> Any:
    """A context in which this rank's batch is the whole batch. It gives a `DataRanks` that notes what was asked."""
    return DataRanks().serving()


@torch.compiler.disable
def all_gather(tensor: Tensor) -> Tensor:
    """All data ranks' tensors, joined along the first dimension in the order of the global batch, with gradients.

    Their lengths may differ. Every data rank must call it. In evaluation each batch is scored by itself, and there, as
    in a single process, it gives the tensor's own rows.
    """
    if not isinstance(tensor, Tensor) or not tensor.dim() or tensor.layout != torch.strided:
        found = f"a {tensor.layout} tensor of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else None
        raise UsageError(
            f"hpcddp.all_gather was given {found or f'a {type(tensor).__name__}'}; give it one dense tensor whose "
            "first dimension is this rank's samples."
        )
    ranks = DataRanks.meant()
    ranks.gathered = True
    ranks.require_whole_batch("hpcddp.all_gather")
    return ranks.gather(tensor)


def _lengths(group: Group, own: Tensor) -> list[int]:
    """As floats of under 24 bits, which every backend carries exactly."""
    form = zlib.crc32(repr((own.shape[1:], own.dtype, own.requires_grad)).encode()) >> 8
    row = torch.tensor([[*divmod(len(own), 1 << 16), form]], dtype=torch.float32, device=own.device)
    everyone = group.all_gather([row])[0].tolist()
    if any(theirs != form for _, _, theirs in everyone):
        raise UsageError(
            f"hpcddp.all_gather was given {own.dtype} of shape {tuple(own.shape)} on data rank {group.index}, and on "
            "another a tensor that differs in its type, in needing a gradient or past its first dimension. Pad all "
            "to one shape."
        )
    return [(int(high) << 16) + int(low) for high, low, _ in everyone]


class _Gather(torch.autograd.Function):
    """Each rank's loss may use every row, so a row's gradient is the sum of all ranks'."""

    @staticmethod
    def forward(context: Any, own: Tensor, group: Group) -> Tensor:
        context.group = group
        return group.all_gather([own])[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOfOwnRows.apply(gradient, context.group), None


class _SumOfOwnRows(torch.autograd.Function):
    """A function of its own, so that a gradient penalty can differentiate through it."""

    @staticmethod
    def forward(context: Any, whole: Tensor, group: Group) -> Tensor:
        context.group = group
        return group.reduce_scatter([whole])[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Gather.apply(gradient, context.group), None
