"""A traced step's activations on one rank, for any microbatch and any way of splitting."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from hpcddp.parallel.tensor.plan import TensorPlan
from hpcddp.planning.outline import Outline
from hpcddp.planning.trace import Kept, Kind


class Size(NamedTuple):
    """Bytes, of which some grow with the microbatch."""

    fixed: float = 0
    per_sample: float = 0

    def at(self, rows: int) -> float:
        return self.fixed + rows * self.per_sample


def _total(sizes: Collection[Size]) -> Size:
    return Size(sum(size.fixed for size in sizes), sum(size.per_sample for size in sizes))


@dataclass(frozen=True)
class Activations:
    kept: Size = Size()  # from each microbatch's forward pass to its backward
    passing: Size = Size()  # while backward is at its widest point

    def bytes(self, rows: int, in_flight: int) -> int:
        return round(in_flight * self.kept.at(rows) + self.passing.at(rows))


def count_activations(
    outline: Outline,
    plan: TensorPlan | None,
    modules: Collection[nn.Module],
    sequence_parallel: bool,
    recomputing: bool,
    caches_casts: bool,
) -> Activations:
    """Of the stage that has these modules. `caches_casts` is whether autocast keeps its copies of trained weights."""
    trace = outline.trace
    if trace is None:
        return Activations()
    cuts, degree = (plan.cuts, plan.degree) if plan else ({}, 1)
    styles = plan.styles if plan else {}
    gathering = tuple(f"{path}." for path, style in styles.items() if style == "colwise_gather_output")
    splitting = frozenset(name for name, cut in cuts.items() if cut.dim == 0 and not name.startswith(gathering))
    flow = trace.flow(splitting, frozenset(name for name, cut in cuts.items() if cut.dim == 1))

    def size_of(kept: Kept) -> Size:
        storage, kind = kept.storage, flow.kinds.get(kept.storage, Kind.INPUT if kept.storage.given else Kind.CONSTANT)
        if kind == Kind.CONSTANT:
            cut = cuts.get(flow.sources.get(storage, ""))
            return Size(fixed=storage.size * (math.prod(cut.local_shape) / math.prod(cut.shape) if cut else 1))
        between_layers = kind == Kind.WHOLE and kept.block is not None and storage not in flow.gathered
        split = kind == Kind.SPLIT or (sequence_parallel and between_layers)
        return Size(per_sample=storage.size / trace.rows / (degree if split else 1))

    own = [kept for kept in trace.kept.values() if kept.layer in modules]
    sizes = {kept.storage: size_of(kept) for kept in own}
    # An operator's backward holds the gradients of its output and of its input.
    passing = Size(per_sample=2 * max((size.per_sample for size in sizes.values()), default=0))
    if not recomputing:
        return Activations(_total(sizes.values()), passing)

    trained = {name for name, weight in outline.model.named_parameters() if weight.requires_grad}
    lasting = {kept.storage: size_of(kept) for kept in trace.block_inputs if kept.layer in modules}
    lasting = {storage: size for storage, size in lasting.items() if storage.weight is None}
    blocks: defaultdict[nn.Module, list[Size]] = defaultdict(list)
    for kept in own:
        if kept.block is None or (caches_casts and flow.sources.get(kept.storage) in trained):
            lasting[kept.storage] = sizes[kept.storage]
        elif kept.storage not in lasting:
            blocks[kept.block].append(sizes[kept.storage])
    largest = max(map(_total, blocks.values()), key=lambda size: size.at(1), default=Size())
    return Activations(_total(lasting.values()), _total([passing, largest]))
