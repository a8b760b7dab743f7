"""The ways to multiply each token by the matrices of the experts that it has chosen. None of them drops a token.

A kernel gives every pair of a token and one of its experts a row, so that each expert's rows lie together.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpcddp.compat import grouped_mm

_TILE = 128  # rows that a NeuronCore multiplies at once


class Rows(NamedTuple):
    """One batch as a kernel has laid it out. A row that no pair has is padding."""

    places: Tensor  # [tokens, picks]: the row of each pair
    experts: Tensor  # the expert of each row
    product: Callable[[Tensor, Tensor], Tensor]  # of [rows, in] and [experts, in, out]


class ExpertsDemand(NamedTuple):
    """What a run would ask of a kernel."""

    experts: int
    sizes: tuple[int, int]  # the features that an expert takes, and its inner width on one rank
    dtype: torch.dtype
    compiled: bool


class ExpertKernel:
    """`experts_trial` lists those of a backend, and uses one only once it has been right there."""

    name: str
    reads = False  # it reads the experts' loads on the host, so it waits for the device and cannot be compiled

    def why_unsuited(self, demand: ExpertsDemand) -> str | None:
        """Why it cannot serve, where that is known without trying it."""
        return None

    def arrange(self, choices: Tensor, count: int) -> Rows:
        """`choices` has each token's experts, of which there are `count` in all."""
        raise NotImplementedError


class GroupedMm(ExpertKernel):
    """One product for all experts, whose loads stay on the device."""

    name = "grouped_mm"

    def why_unsuited(self, demand: ExpertsDemand) -> str | None:
        if demand.dtype == torch.float64:
            return "it has no float64"
        if demand.compiled and demand.dtype != torch.bfloat16:
            return "torch compiles it only in bfloat16"
        multiple = 16 // demand.dtype.itemsize
        odd = [size for size in demand.sizes if size % multiple]
        return f"an expert's side of {odd[0]} on one rank is no multiple of {multiple}" if odd else None

    def arrange(self, choices: Tensor, count: int) -> Rows:
        places, experts, ends = _sorted(choices, count)
        return Rows(places, experts, partial(grouped_mm, ends=ends))


class ByExpert(ExpertKernel):
    """An ordinary product for each expert."""

    name, reads = "by_expert", True

    def arrange(self, choices: Tensor, count: int) -> Rows:
        places, experts, ends = _sorted(choices, count)
        loads = ends.diff(prepend=ends.new_zeros(1)).tolist()

        def product(rows: Tensor, matrices: Tensor) -> Tensor:
            return torch.cat([own @ matrix for own, matrix in zip(rows.split(loads), matrices.unbind())])

        return Rows(places, experts, product)


def _sorted(choices: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each pair's row, each row's expert, and where each expert's rows end."""
    experts, order = choices.flatten().sort(stable=True)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    ends = torch.searchsorted(experts, torch.arange(count, device=order.device), right=True, out_int32=True)
    return places.view(choices.shape), experts, ends


class Blocks(ExpertKernel):
    """Fixed shapes and no sort: each expert fills as many equal blocks of rows as it needs, and pads its last.

    A block holds an even load, so however the tokens choose, there are at most twice as many blocks as experts.
    """

    name = "blocks"

    def arrange(self, choices: Tensor, count: int) -> Rows:
        pairs, numbers = choices.numel(), partial(torch.arange, device=choices.device)
        size = -(-pairs // (count * _TILE)) * _TILE
        blocks = (pairs + count * (size - 1)) // size
        chosen = (choices.reshape(-1, 1) == numbers(count)).int()
        so_far = chosen.cumsum(0)
        needed = (so_far[-1][:, None] > numbers(blocks) * size).sum(1)
        ends = needed.cumsum(0)
        places = (chosen * ((ends - needed) * size + so_far - 1)).sum(1)
        owners = (numbers(blocks)[:, None] >= ends).sum(1).clamp(max=count - 1)

        def product(rows: Tensor, matrices: Tensor) -> Tensor:
            return torch.bmm(rows.view(blocks, size, -1), matrices.index_select(0, owners)).flatten(0, 1)

        return Rows(places.view(choices.shape), owners[:, None].expand(-1, size).flatten(), product)


def mix(rows: Rows, hidden: Tensor, weights: Tensor, network: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """For each token, the sum of `network(its rows, their weights)`. Padding has the weight 0, and must give 0."""
    places, length = rows.places, len(rows.experts)
    own = torch.arange(len(places), device=places.device)[:, None].expand_as(places)
    tokens = places.new_zeros(length).scatter(0, places.flatten(), own.flatten())
    scales = weights.new_zeros(length).scatter(0, places.flatten(), weights.flatten())
    outputs = network(_Move.apply(hidden, tokens, places, True), scales[:, None].to(hidden.dtype))
    mixed: Tensor = _Move.apply(outputs, tokens, places, False)
    return mixed


class _Move(torch.autograd.Function):
    """From tokens to their rows, or back to each token's sum. Either is the other's backward pass.

    Autograd's own would add with atomic operations, which on a GPU are slow and do not repeat their bits.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, tokens: Tensor, places: Tensor, to_rows: bool) -> Tensor:
        ctx.save_for_backward(tokens, places)
        ctx.to_rows = to_rows
        return _moved(values, tokens, places, to_rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        tokens, places = ctx.saved_tensors
        return _moved(gradient, tokens, places, not ctx.to_rows), None, None, None


def _moved(values: Tensor, tokens: Tensor, places: Tensor, to_rows: bool) -> Tensor:
    if to_rows:
        return values.index_select(0, tokens)
    return values.index_select(0, places.flatten()).view(*places.shape, -1).sum(1).to(values.dtype)
