"""Has Llama 4 count from the start of each record, where the stock model counts from the start of the row.

It counts for the chunks within which most layers attend, and for the scale that the others give to their queries.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hpcddp.compat import forward_hooks
from hpcddp.workloads.llm.attention import RecordMasks

_KEYWORD = "record_positions"


class _Temperature:
    """Three hooks, which take the positions from a block to its attention, and from there to the queries."""

    def __init__(self, attention: Any) -> None:
        self._step, self._growth = attention.floor_scale, attention.attn_scale
        self._scales = torch.ones(())

    def pass_on(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        return args, {**kwargs, _KEYWORD: kwargs["position_ids"]}

    def take(self, attention: nn.Module, args: Any, kwargs: Any) -> Any:
        steps = (kwargs[_KEYWORD].float() + 1) // self._step
        self._scales = (steps.log1p() * self._growth + 1).unsqueeze(-1)
        return args, {name: value for name, value in kwargs.items() if name != _KEYWORD}

    def scale(self, projection: nn.Module, args: Any, queries: Tensor) -> Tensor:
        return (queries * self._scales).to(queries.dtype)


def counts_along_rows(block: nn.Module) -> bool:
    """Whether this block's attention has such a scale, and still takes it from the place in the row."""
    attention: Any = getattr(block, "self_attn", None)
    return bool(getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope)


def count_by_record(body: Any) -> None:
    """Changes the model in place. A layer with the scale neither rotates nor normalises its queries before it."""
    if getattr(body.config, "attention_chunk_size", None) and _add_masks not in forward_hooks(body):
        body.register_forward_pre_hook(_add_masks, with_kwargs=True)
    for block in filter(counts_along_rows, body.modules()):
        attention = block.self_attn
        attention.attn_temperature_tuning, temperature = False, _Temperature(attention)
        block.register_forward_pre_hook(temperature.pass_on, with_kwargs=True)
        attention.register_forward_pre_hook(temperature.take, with_kwargs=True)
        attention.q_proj.register_forward_hook(temperature.scale)


def _add_masks(body: Any, args: Any, kwargs: Any) -> Any:
    """Serves a caller that gives only positions, as most families can be given."""
    positions = kwargs.get("position_ids")
    if positions is None or kwargs.get("attention_mask") is not None or kwargs.get("use_cache"):
        return None
    return args, kwargs | RecordMasks.of(body.config, positions.shape[-1]).added_to({"position_ids": positions})
