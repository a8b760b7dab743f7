"""Splitting routed experts as a dense MLP is split: each rank has a slice of every expert's inner width.

So the ranks' loads are equal however the tokens choose, and no token has to travel to its experts.
"""

from collections.abc import Iterator

from torch import Tensor

from hpcddp.backends.group import Group
from hpcddp.parallel.experts import DOWN, Experts, factor_names
from hpcddp.parallel.tensor import collectives


def can_split(experts: Experts) -> bool:
    """False if they have more than their matrices and biases, such as a norm of each expert's whole output."""
    own = {name.removesuffix("_bias") for name, _ in experts.base.named_parameters()}
    return own == {experts.up, DOWN} and not getattr(experts.base, "has_post_expert_norm", False)


def expert_cuts(experts: Experts) -> Iterator[tuple[Tensor, int | None, int]]:
    """Each parameter that works on slices, with the dimension to cut and the fused parts that lie along that.

    The dimension is None for an adapter's whole factor, of whose gradient each rank computes a part.
    """
    base = experts.base
    fused = 2 if experts.up == "gate_up_proj" and getattr(base, "is_concatenated", True) else 1
    for name, dim, parts in (experts.up, 1 + experts.transposed, fused), (DOWN, 2 - experts.transposed, 1):
        yield getattr(base, name), dim, parts
        if name in experts.adapters:
            adapter = experts.adapters[name]
            for side, factor in enumerate(factor_names(adapter), 1):
                for weight in getattr(adapter, factor).parameters():
                    yield weight, int(factor == "lora_A") if side == dim else None, parts
    if getattr(base, "has_bias", False):
        yield getattr(base, f"{experts.up}_bias"), 1, fused


class SliceExchange:
    """Under sequence parallelism each rank has routed its own tokens, which are gathered with their choices."""

    def __init__(self, group: Group, sequence: bool) -> None:
        self._group, self._sequence = group, sequence

    def enter(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        group = self._group
        if not self._sequence:
            return collectives.copy_to_slices(hidden, group), choices, collectives.copy_to_slices(weights, group)
        choices = collectives.all_gather(choices.float(), group, 0).long()  # Neuron's collectives take no int64
        return collectives.gather_to_slices(hidden, group, 0), choices, collectives.gather_to_slices(weights, group, 0)

    def leave(self, partial_sum: Tensor) -> Tensor:
        if self._sequence:
            return collectives.reduce_scatter(partial_sum, self._group, 0)
        return collectives.all_reduce(partial_sum, self._group)
