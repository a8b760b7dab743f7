"""Collectives over some of the ranks. A backend makes each group from a partition of all of them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import all_reduce  # by name: a check on the user's loss replaces `dist.all_reduce`

from hpcddp.backends.mpi_collectives import Collectives
from hpcddp.compat import all_gather_single, reduce_scatter_single

# A graph names a group by its place in the order of their making, so that the compiler's cache serves the next run.
_GROUPS: WeakValueDictionary[str, "Group"] = WeakValueDictionary()
_NUMBERS = itertools.count()


class Group:
    """This rank's group, on a torch process group. Every member must make each call.

    A backend overrides the methods with an underscore, so that the `observer` sees the collectives of all backends.
    """

    collectives: Collectives | None = None  # where hpcddp's own ring over MPI carries the group
    observer: "Callable[[Group, str, str, Sequence[Tensor]], None] | None" = None  # called by `show`

    def __init__(self, ranks: Sequence[int], rank: int, process_group: Any) -> None:
        self.ranks, self.size, self.index = ranks, len(ranks), ranks.index(rank)
        self.process_group = process_group  # None for a rank that is alone
        self._key, self._muted = str(next(_NUMBERS)), False
        _GROUPS[self._key] = self

    def __deepcopy__(self, memo: object) -> "Group":
        return self  # a copy of a split model is split among the same ranks

    def own_chunk(self, tensor: Tensor, dim: int) -> Tensor:
        """A copy of this member's equal chunk. It needs no other member."""
        return tensor.chunk(self.size, dim)[self.index].clone(memory_format=torch.contiguous_format)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Inside, the collectives of a model's layers send nothing, and make up their results from this rank's part."""
        self._muted = True
        try:
            yield
        finally:
            self._muted = False

    def _traced(self, kind: str, tensor: Tensor) -> Tensor:
        result: Tensor = tensor if self.size == 1 else _collective(tensor, kind, self._key, self.size)
        return result

    def show(self, kind: str, name: str, tensors: Sequence[Tensor]) -> None:
        """Tell the observer, if there is one, of tensors that this rank has "sent" or "received" in the group."""
        if self.observer is not None:
            self.observer(self, kind, name, tensors)

    def all_reduce(self, tensors: Sequence[Tensor], op: str = "sum", observed: bool = True) -> None:
        """In place, with `op` "sum" or "max". What is no part of the model's computation is not `observed`."""
        if torch.compiler.is_compiling():
            for tensor in tensors if self.size > 1 else ():
                tensor.copy_(self._traced(op, tensor))
            return
        if self._muted:
            return
        if observed:
            self.show("sent", "all_reduce", tensors)
        self._all_reduce(tensors, op)
        if observed:
            self.show("received", "all_reduce", tensors)

    def _all_reduce(self, tensors: Sequence[Tensor], op: str) -> None:
        for tensor in tensors if self.process_group is not None else ():
            all_reduce(tensor, dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, self.process_group)

    def all_reduce_scaled(self, tensor: Tensor, scale: Tensor | float) -> None:
        """Sum a flat tensor in place, and multiply it by `scale`."""
        self.all_reduce([tensor], observed=False)
        tensor.mul_(scale)

    def start_sum(self, tensor: Tensor, owner: int | None) -> Any:
        """Start to sum in place, for all members or only for the one of that index. The result has a `wait()`."""
        if owner is None:
            return all_reduce(tensor, group=self.process_group, async_op=True)
        return dist.reduce(tensor, self.ranks[owner], group=self.process_group, async_op=True)

    def broadcast(self, tensors: Sequence[Tensor], sources: Sequence[int]) -> None:
        """Fill each tensor from its source, which is a rank of the job."""
        sending = [dist.broadcast(*pair, self.process_group, async_op=True) for pair in zip(tensors, sources)]
        for work in sending:
            work.wait()

    def all_gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For each tensor, all members' joined along the first dimension."""
        if torch.compiler.is_compiling():
            return [self._traced("all_gather", tensor) for tensor in tensors]
        if self._muted:
            return [torch.cat([tensor] * self.size) for tensor in tensors]
        self.show("sent", "all_gather", tensors)
        gathered = self._all_gather(tensors)
        self.show("received", "all_gather", gathered)
        return gathered

    def _all_gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.size == 1:
            return list(tensors)
        gathered = [tensor.new_empty(self.size * len(tensor), *tensor.shape[1:]) for tensor in tensors]
        for whole, tensor in zip(gathered, tensors):
            all_gather_single(whole, tensor.contiguous(), self.process_group)
        return gathered

    def reduce_scatter(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For each tensor, this member's equal chunk of the sum along the first dimension."""
        if torch.compiler.is_compiling():
            return [self._traced("reduce_scatter", tensor) for tensor in tensors]
        if self._muted:
            return [self.own_chunk(tensor, 0) for tensor in tensors]
        self.show("sent", "reduce_scatter", tensors)
        reduced = self._reduce_scatter(tensors)
        self.show("received", "reduce_scatter", reduced)
        return reduced

    def _reduce_scatter(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.size == 1:
            return list(tensors)
        reduced = [tensor.new_empty(len(tensor) // self.size, *tensor.shape[1:]) for tensor in tensors]
        for own, tensor in zip(reduced, tensors):
            reduce_scatter_single(own, tensor.contiguous(), self.process_group)
        return reduced


@torch.library.custom_op("hpcddp::collective", mutates_args=())
def _collective(tensor: Tensor, kind: str, key: str, size: int) -> Tensor:
    """A group's collective as one operator of a compiled graph. It runs the same code, with the same observer."""
    group = _GROUPS[key]
    if kind in ("all_gather", "reduce_scatter"):
        result: Tensor = getattr(group, kind)([tensor])[0]
        return result.contiguous()
    total = tensor.clone(memory_format=torch.contiguous_format)
    group.all_reduce([total], kind)
    return total


@_collective.register_fake
def _collectives_shape(tensor: Tensor, kind: str, key: str, size: int) -> Tensor:
    if kind not in ("all_gather", "reduce_scatter"):
        return tensor.new_empty(tensor.shape)
    return tensor.new_empty(
        tensor.shape[0] * size if kind == "all_gather" else tensor.shape[0] // size, *tensor.shape[1:]
    )
