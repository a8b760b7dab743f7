"""Summing gradients in flat buffers, in an order that is the same at every step."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from hpcddp.backends.group import Group
from hpcddp.mesh import DATA, as_peers
from hpcddp.parallel.model import ParallelModel
from hpcddp.tensors.gradient_hooks import InternalHook


class Bucket:
    """The gradients that one group sums. Each moves in as backward produces it, so none is held twice."""

    def __init__(self, parameters: dict[str, Tensor], group: Group) -> None:
        self._parameters, self._group = parameters, group
        self._views: dict[str, Tensor] = {}
        self._buffers: list[Tensor] = []
        self._admit([name for name, parameter in parameters.items() if parameter.requires_grad])

    def _admit(self, names: Collection[str]) -> None:
        members = {name: value for name, value in self._parameters.items() if name in names or name in self._views}
        self._buffers = []
        for dtype in dict.fromkeys(parameter.dtype for parameter in members.values()):
            alike = {name: parameter for name, parameter in members.items() if parameter.dtype == dtype}
            sizes = [parameter.numel() for parameter in alike.values()]
            self._buffers.append(torch.zeros(sum(sizes), dtype=dtype, device=next(iter(alike.values())).device))
            for (name, parameter), part in zip(alike.items(), self._buffers[-1].split(sizes)):
                if name not in self._views and parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(InternalHook(self._move_in, name))
                # A fused optimizer pairs a weight with its gradient by place in memory, so both need one layout.
                strides = torch.empty_like(parameter, device="meta").stride()
                self._views[name] = part.as_strided(parameter.shape, strides)

    def _move_in(self, name: str, parameter: Tensor) -> None:
        view, gradient = self._views[name], parameter.grad
        if gradient is not view and gradient is not None:
            if gradient.is_sparse:
                view.zero_().add_(gradient)
            else:
                view.copy_(gradient)
            parameter.grad = view

    def as_expected(self) -> bool:
        """Whether exactly the members have gradients: none went unused, and no other was unfrozen."""
        return all((value.grad is not None) == (name in self._views) for name, value in self._parameters.items())

    def reduce(self, scale: Tensor | float, used: Collection[str] | None = None) -> None:
        """`used` names the parameters with a gradient on some rank. None says that all were as expected."""
        unfrozen = {name for name in self._parameters if name in used and name not in self._views} if used else ()
        if unfrozen:
            self._admit(unfrozen)
        for name, view in self._views.items():
            parameter = self._parameters[name]
            if parameter.grad is None:
                view.zero_()
                parameter.grad = view if used is None or name in used else None
            else:
                self._move_in(name, parameter)
        for buffer in self._buffers:
            self._group.all_reduce_scaled(buffer, scale)


def make_buckets(model: ParallelModel, names: Iterable[str], axes: tuple[str, ...] = DATA) -> list[Bucket]:
    """Buckets that sum over these axes, and over the stages that share a weight. Every rank must call it."""
    mesh, wanted, buckets = model.mesh, set(names), []
    for holders in dict.fromkeys(model.holders_of(name) for name in model.index.shapes):
        members = set(holders)
        partition = [as_peers(members.intersection(ranks)) for ranks in mesh.partition(*axes, "stage")]
        if len(partition[0]) == 1:
            group = model.backend.group(mesh)
        else:
            group = model.backend.group_among(partition)
        held = {name: value for name, value in model.parameters.items() if model.holders_of(name) == holders}
        buckets.append(Bucket({name: value for name, value in held.items() if name in wanted}, group))
    return buckets
