"""Has fsdp gather in bfloat16 the weights that autocast would round anyway.

That halves what is sent. It also leaves autocast no copy to make, which backward would keep, and FSDP could not free.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hpcddp import compat
from hpcddp.mesh import DATA
from hpcddp.parallel.fsdp_guard import refuse
from hpcddp.parallel.model import ParallelModel
from hpcddp.tensors.nested import tensors_in
from hpcddp.tensors.precision import ROUNDED


class RoundedGathers:
    """Chooses the types in which one unit's weights are gathered for each call. Make it after `fully_shard`."""

    def __init__(self, model: ParallelModel, unit: nn.Module) -> None:
        self._model = model
        self._data_ranks = model.backend.group(model.mesh, *DATA)
        self._rounded: list[Tensor] | None = None  # the shards that are gathered so, known from the first call
        self._narrow = False  # they are, as FSDP is set now
        unit.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True)
        unit.register_forward_hook(self._after)

    @torch.compiler.disable
    def _before(self, unit: nn.Module, args: Any, kwargs: Any) -> None:
        """The user's code may also call the model without autocast, and then gets the weights as they are."""
        device = self._model.backend.device.type
        rounds = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == self._model.precision.compute
        if self._rounded is None and (rounds or torch.is_grad_enabled()):
            self._rounded = self._find_rounded(unit, args, kwargs) if rounds else []
        self._switch(unit, rounds)

    @torch.compiler.disable
    def _after(self, unit: nn.Module, args: Any, output: Any) -> None:
        if self._rounded and not self._narrow:
            self._switch(unit, True)  # an earlier call's backward pass may be yet to come
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(_refuse_both_ways)

    def _switch(self, unit: nn.Module, narrow: bool) -> None:
        if self._rounded and narrow != self._narrow:
            self._narrow = narrow
            compat.gather_as(unit, self._rounded, self._model.precision.compute if narrow else None)

    def _find_rounded(self, unit: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
        """As the workload has marked them, or else as a rehearsal of this call shows. All data ranks must call it."""
        weights = {name: weight for name, weight in unit.named_parameters() if _can_be_rounded(weight)}
        rehearsal = self._model.rehearsal
        if rehearsal is None or not weights:
            return [weight for weight in weights.values() if vars(weight).get(ROUNDED)]
        found = rehearsal(unit, args, kwargs)
        flags = [name not in found or not vars(weight).get(ROUNDED, True) for name, weight in weights.items()]
        objections = torch.tensor(flags, dtype=torch.float32).to(self._model.backend.device)
        self._data_ranks.all_reduce([objections], observed=False)  # each rank's batch may take other branches
        return [weight for weight, count in zip(weights.values(), objections.tolist()) if not count]


def _can_be_rounded(weight: Tensor) -> bool:
    in_half = weight.dtype == torch.float16 and not weight.requires_grad
    return compat.is_dtensor(weight) and (weight.dtype == torch.float32 or in_half)


def _refuse_both_ways(gradient: Tensor) -> None:
    refuse("a block is trained both with autocast and without it, and its weights can be gathered in only one type")
