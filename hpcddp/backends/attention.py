"""What a kernel for causal attention over packed records must offer, and the plain computation that it replaces."""

from typing import NamedTuple

import torch
from torch import Tensor

Tables = tuple[Tensor, ...]


class Scoring(NamedTuple):
    """How one layer turns the products of queries and keys into scores."""

    scale: float
    window: int | None  # the tokens that one sees, itself included; None for all of its record so far
    cap: float | None  # which the scores approach by a tanh
    longest: int  # no record has more tokens


class AttentionCall(NamedTuple):
    """All that a kernel must know of a layer, but the number of its tokens."""

    heads: int
    key_heads: int
    head_size: int
    value_size: int
    scoring: Scoring


class AttentionKernel:
    """Each token attends to those of its own record, up to itself. Records differ only in the values of tables."""

    name: str  # in the log and in result.json
    multiple = 1  # of tokens, that a row must have

    def why_unsuited(self, call: AttentionCall, dtype: torch.dtype) -> str | None:
        """What the kernel is known to lack for this call, if anything."""
        return None

    def load(self) -> None:
        """Imports what `attend` needs. It may raise."""

    def tables(self, positions: Tensor, window: int | None) -> Tables:
        """Describes the records on the host, once for a batch. `positions` has its rows, and is 0 where one begins.

        A table of one dimension may have any length. The shapes of the others follow from that of `positions`.
        """
        return (first_keys(positions, window).int(),)

    def unfolded(self, tables: Tables) -> Tables:
        """Makes of the tables, on the device and once for all layers, what `attend` takes and is too large to send."""
        return tables

    def attend(self, query: Tensor, key: Tensor, value: Tensor, tables: Tables, scoring: Scoring) -> Tensor:
        """Takes [rows, heads, tokens, size] and gives [rows, tokens, heads, size], without reading a device value."""
        raise NotImplementedError


class PlainAttention(AttentionKernel):
    """The definition, with all the scores at once."""

    name = "plain"

    def tables(self, positions: Tensor, window: int | None) -> Tables:
        return (hidden_keys(first_keys(positions, window)).unsqueeze(1),)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, tables: Tables, scoring: Scoring) -> Tensor:
        key, value = (repeat_heads(each, query.shape[1]) for each in (key, value))
        scores = query @ key.mT * scoring.scale
        if scoring.cap is not None:
            scores = (scores / scoring.cap).tanh() * scoring.cap
        weights = scores.masked_fill(tables[0], -torch.inf).softmax(-1)
        return (weights @ value).transpose(1, 2)


def first_keys(positions: Tensor, window: int | None) -> Tensor:
    """For each token, the place in its row of the earliest one that it sees."""
    index = torch.arange(positions.shape[-1], device=positions.device)
    return index - (positions if window is None else positions.clamp(max=window - 1))


def hidden_keys(firsts: Tensor) -> Tensor:
    """For each token and each key of its row, whether the key is out of its sight. It takes `first_keys`."""
    index = torch.arange(firsts.shape[-1], device=firsts.device)
    return (index < firsts[..., None]) | (index > index[:, None])


def repeat_heads(grouped: Tensor, heads: int) -> Tensor:
    """Keys or values with a head for each of the queries'."""
    return grouped.unsqueeze(2).expand(-1, -1, heads // grouped.shape[1], -1, -1).flatten(1, 2)


def why_not_flash(call: AttentionCall, dtype: torch.dtype, largest_head: int) -> str | None:
    """The limits that the vendors' flash attention kernels share."""
    if dtype.itemsize != 2:
        return "it needs --precision bf16"
    if call.scoring.cap is not None:
        return "it has no soft cap"
    if call.head_size != call.value_size:
        return "it needs keys and values of one size"
    return f"it takes heads of at most {largest_head}" if call.head_size > largest_head else None
