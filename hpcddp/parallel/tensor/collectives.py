"""Collectives with gradients. What a tensor is on each rank decides what its backward pass must do.

A tensor is either the same on every rank, a slice of the whole, or a partial sum.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpcddp.backends.group import Group

_Move = Callable[[Tensor, Group, int], Tensor]


def _keep(tensor: Tensor, group: Group, dim: int) -> Tensor:
    return tensor.view_as(tensor)


def _sum(tensor: Tensor, group: Group, dim: int) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    group.all_reduce([total])
    return total


def _join(tensor: Tensor, group: Group, dim: int) -> Tensor:
    whole = group.all_gather([tensor.movedim(dim, 0)])[0]
    return whole.movedim(0, dim).clone(memory_format=torch.contiguous_format)


def _sum_and_cut(tensor: Tensor, group: Group, dim: int) -> Tensor:
    own = group.reduce_scatter([tensor.movedim(dim, 0)])[0]
    return own.movedim(0, dim).clone(memory_format=torch.contiguous_format)


def _cut(tensor: Tensor, group: Group, dim: int) -> Tensor:
    return group.own_chunk(tensor, dim)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, dim: int, forward: _Move, backward: _Move) -> Tensor:
        ctx.group, ctx.dim, ctx.moves = group, dim, (backward, forward)
        if not torch.compiler.is_compiling():  # a compiled graph has no missing gradient, and no second derivative
            ctx.set_materialize_grads(False)
        return forward(tensor, group, dim)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if torch.compiler.is_compiling():
            return ctx.moves[0](gradients[0], ctx.group, ctx.dim), None, None, None, None
        gradient = None if gradients[0] is None else _Collective.apply(gradients[0], ctx.group, ctx.dim, *ctx.moves)
        return gradient, None, None, None, None


def copy_to_slices(tensor: Tensor, group: Group) -> Tensor:
    """For a tensor that each rank uses for its slice of the work, and so gets a partial gradient of."""
    return _Collective.apply(tensor, group, 0, _keep, _sum) if tensor.requires_grad else tensor


def all_reduce(partial: Tensor, group: Group) -> Tensor:
    """From partial sums to the same tensor on every rank."""
    return _Collective.apply(partial, group, 0, _sum, _keep)


def all_gather(part: Tensor, group: Group, dim: int) -> Tensor:
    """From slices to the same tensor on every rank, which all then use alike."""
    return _Collective.apply(part, group, dim, _join, _cut)


def scatter(whole: Tensor, group: Group, dim: int) -> Tensor:
    """From the same tensor on every rank to slices."""
    return _Collective.apply(whole, group, dim, _cut, _join)


def gather_to_slices(part: Tensor, group: Group, dim: int) -> Tensor:
    """`all_gather` and `copy_to_slices` in one."""
    return _Collective.apply(part, group, dim, _join, _sum_and_cut)


def reduce_scatter(partial: Tensor, group: Group, dim: int) -> Tensor:
    """`all_reduce` and `scatter` in one."""
    return _Collective.apply(partial, group, dim, _sum_and_cut, _join)
