"""Computes the tokens that both sides of a pair begin with once.

The rejected side loses them, so all that works token by token is spared. Attention alone looks at other tokens. Its
operands are spread out again to both whole sequences, so any way of attending serves as it is.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpcddp.compat import mark_any_length
from hpcddp.data.token_rows import IGNORED, tokens_of
from hpcddp.tensors.nested import map_leaves


class SharedPrompts(NamedTuple):
    spread: Tensor  # for each token of the whole row, its place in the short one
    kept: Tensor  # the reverse

    def added_to(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of the short row, whose others describe the records of the whole one."""
        for table in self:
            mark_any_length(table)
        return {**keywords, "shared_prompts": self}


def share_prompts(
    inputs: Mapping[str, Any], target: Any, lengths: Sequence[int], multiple: int
) -> tuple[dict[str, Any], Any, SharedPrompts]:
    """Shortens one row of records with these lengths by a `multiple` of tokens. Each two records are a pair."""
    tokens, unread = inputs["input_ids"][0], tokens_of(target)[0] == IGNORED
    places, start = torch.arange(len(tokens)), 0
    twins = places.clone()
    for first, second in zip(lengths[::2], lengths[1::2]):
        own, most = start + first, min(first, second - 1)
        same = (tokens[start : start + most] == tokens[own : own + most]) & unread[own : own + most]
        count = int(same.cumprod(0).sum())
        twins[own : own + count], start = places[start : start + count], own + second
    dropped = twins != places
    dropped &= dropped.cumsum(0) <= dropped.sum() // multiple * multiple
    spread, kept = ((~dropped).cumsum(0) - 1)[torch.where(dropped, twins, places)], places[~dropped]
    short, target = map_leaves(lambda each: each[:, kept], (dict(inputs), target))
    return short, target, SharedPrompts(spread, kept)


def taking_shared_prompts(attention: Callable[..., Any]) -> Callable[..., Any]:
    """An attention function for transformers that also takes a row which `share_prompts` has shortened."""

    def attend(module: nn.Module, *operands: Any, shared_prompts: SharedPrompts | None = None, **keywords: Any) -> Any:
        if shared_prompts is None:
            return attention(module, *operands, **keywords)
        whole = [each.transpose(1, 2).index_select(1, shared_prompts.spread).transpose(1, 2) for each in operands[:3]]
        return attention(module, *whole, *operands[3:], **keywords)[0].index_select(1, shared_prompts.kept), None

    return attend
