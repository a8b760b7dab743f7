"""Data ranks that do the same work: the same samples, or the same dropout masks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from hpcddp.checks.health.mistakes import Mistake
from hpcddp.errors import name_ranks, name_some
from hpcddp.tensors.digests import digests_of
from hpcddp.tensors.host import to_host
from hpcddp.tensors.nested import tensors_in

PASSES = 8  # of each model, that are looked at
_FEWEST = 3  # two tiny batches may be equal by chance


@dataclass
class Pass:
    """One rank's digests of one forward pass. One that is empty is not known."""

    inputs: bytes
    whole_batch: bool = False  # the inputs include the targets, and are of several different samples
    gradient: bytes = b""  # of the first that backward gave
    generator: bytes = b""  # torch's random state before and after, if that moved


@dataclass
class Passes:
    """The first forward passes of one model."""

    model: str
    dropout: Sequence[str] = ()  # the modules that drop
    seen: list[Pass] = field(default_factory=list)


def _readable(batch: Any) -> list[torch.Tensor]:
    plain = (tensor for tensor in tensors_in(batch) if type(tensor) is torch.Tensor and not tensor.is_meta)
    return [tensor.detach() for tensor in plain if not (tensor.is_nested or tensor.is_quantized) and tensor.numel()]


def digest_inputs(batch: Any) -> bytes:
    """One digest of all the tensors in a nested value."""
    digests = digests_of(_readable(batch))
    return xxhash.xxh3_128_digest(b"".join(digests)) if digests else b""


def rows_differ(batch: Any) -> bool:
    """Whether the batch is more than copies of one sample."""
    values = (to_host(tensor) for tensor in _readable(batch) if tensor.dim())
    return any(not torch.equal(rows[1:], rows[:-1]) for rows in values)


def shared_work(by_rank: Sequence[Passes | None], data_ranks: Sequence[int], cohorts: Sequence[int]) -> list[Mistake]:
    """Judge one model's passes. Ranks with the same data rank rightly do the same."""
    known = {rank: own for rank, own in enumerate(by_rank) if own and len(own.seen) >= _FEWEST}

    def alike(key: Callable[[Passes], Hashable]) -> list[list[int]]:
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for rank, own in known.items():
            if value := key(own):
                groups[cohorts[rank], value].append(rank)
        return [ranks for ranks in groups.values() if len({data_ranks[rank] for rank in ranks}) > 1]

    def inputs(own: Passes) -> tuple[bytes, ...]:
        return tuple(each.inputs for each in own.seen if each.inputs)

    def masks(own: Passes) -> tuple[bytes, ...]:
        return tuple(each.generator for each in own.seen if each.generator and own.dropout)

    mistakes = []
    same_data = [ranks for ranks in alike(inputs) if _is_redundant([known[rank].seen for rank in ranks])]
    if same_data:
        own = known[same_data[0][0]]
        evidence = (
            f"{name_ranks(same_data[0]).capitalize()} gave {own.model} bit-identical inputs in all {len(own.seen)} "
            "batches that were looked at."
        )
        mistakes.append(Mistake("identical_data", evidence, ranks=sorted(sum(same_data, []))))
    # Ranks that share their inputs may be tensor ranks, which must share their masks too.
    same_masks = [ranks for ranks in alike(masks) if len({inputs(known[rank]) for rank in ranks}) > 1]
    if same_masks:
        own = known[same_masks[0][0]]
        evidence = (
            f"{name_ranks(same_masks[0]).capitalize()} had the same random state before and after {len(masks(own))} "
            f"forward passes of {own.model}, which has dropout in {name_some(own.dropout, 3)}."
        )
        mistakes.append(Mistake("identical_dropout", evidence, ranks=sorted(sum(same_masks, []))))
    return mistakes


def _is_redundant(ranks: list[list[Pass]]) -> bool:
    """Equal inputs need not be equal work: a graph or a grid may be the same, and the targets each rank's own."""
    first = ranks[0]
    if any(each.whole_batch for each in first):
        return True
    gradients = [tuple(each.gradient for each in seen) for seen in ranks]
    if any(gradients[0]) and len(set(gradients)) < len(ranks):
        return True
    explained = any(each.generator for each in first) or not any(gradients[0])  # by masks that differ, or not known
    return explained and len({each.inputs for each in first}) > 1
