"""Summing gradients in one flat buffer, in an order that is the same at every step."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hpcddp.backends.mpi_group import MpiGroup


class FlatReducer:
    """Each gradient moves into the buffer as backward produces it, so gradients are never held twice."""

    def __init__(self, parameters: dict[str, Tensor], group: Any) -> None:
        self._parameters = {name: each for name, each in parameters.items() if each.requires_grad}
        self._group = group
        self._views: dict[str, Tensor] = {}
        self._buffers: list[Tensor] = []
        for dtype in dict.fromkeys(each.dtype for each in self._parameters.values()):
            members = {name: each for name, each in self._parameters.items() if each.dtype == dtype}
            sizes = [each.numel() for each in members.values()]
            self._buffers.append(torch.zeros(sum(sizes), dtype=dtype, device=next(iter(members.values())).device))
            for (name, parameter), part in zip(members.items(), self._buffers[-1].split(sizes)):
                # A fused optimizer pairs a weight with its gradient by place in memory, so both need one layout.
                strides = torch.empty_like(parameter, device="meta").stride()
                self._views[name] = part.as_strided(parameter.shape, strides)
                parameter.register_post_accumulate_grad_hook(partial(self._move_in, name))

    def _move_in(self, name: str, parameter: Tensor) -> None:
        view, gradient = self._views[name], parameter.grad
        if gradient is not view and gradient is not None:
            if gradient.is_sparse:
                view.zero_().add_(gradient)
            else:
                view.copy_(gradient)
            parameter.grad = view

    def missing(self) -> list[str]:
        return [name for name, parameter in self._parameters.items() if parameter.grad is None]

    def reduce(self, scale: Tensor | float, used: Collection[str]) -> None:
        for name, parameter in self._parameters.items():
            if parameter.grad is None:
                self._views[name].zero_()
                parameter.grad = self._views[name] if name in used else None
            else:
                self._move_in(name, parameter)
        for buffer in self._buffers:
            if isinstance(self._group, MpiGroup):
                self._group.collectives.all_reduce(buffer, "SUM", float(scale))  # scales each slice while in cache
            else:
                if self._group is not None:
                    dist.all_reduce(buffer, group=self._group)
                buffer.mul_(scale)
