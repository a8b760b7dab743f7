"""Which part of a logical tensor a rank holds, and which ranks should hold the same bits."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Span(NamedTuple):
    """A run of indices along one dimension.

    In a fused QKV weight, ranks that are not peers may still share a key or value head. `copies` counts the sets of
    peers that hold this run, and one of them is `first`.
    """

    start: int
    stop: int
    copies: int = 1
    first: bool = True


class Box(NamedTuple):
    """A block of a shard: where it lies in the whole tensor, and where in the rank's own."""

    whole: tuple[slice, ...]
    local: tuple[slice, ...]
    copies: int = 1
    first: bool = True

    @property
    def offset(self) -> tuple[int, ...]:
        return tuple(cut.start for cut in self.whole)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(cut.stop - cut.start for cut in self.whole)


@dataclass(frozen=True)
class Layout:
    """Each way of splitting refines a layout. Checks, clipping, saving and loading only read it.

    Along each dimension, the rank's tensor is its spans of the whole one laid end to end, and then any padding.
    """

    peers: Sequence[int]  # from `as_peers`, with this rank among them
    shape: tuple[int, ...] | None = None  # the whole tensor's; None where each peer holds all of it
    spans: tuple[tuple[Span, ...], ...] = ()

    @classmethod
    def block(cls, peers: Sequence[int], shape: Sequence[int], offset: Sequence[int], sizes: Sequence[int]) -> "Layout":
        """A shard that is one box."""
        return cls(peers, tuple(shape), tuple((Span(at, at + size),) for at, size in zip(offset, sizes)))

    def rows(self, shape: Sequence[int], index: int, parts: int, peers: Sequence[int]) -> "Layout":
        """One of `parts` equal chunks of the first dimension of a local tensor of this shape, as FSDP cuts it."""
        whole = self if self.shape is not None else Layout.block(peers, shape, [0] * len(shape), shape)
        size = -(-shape[0] // parts)
        start, stop, kept = index * size, (index + 1) * size, []
        for span in whole.spans[0]:
            length = span.stop - span.start
            if max(start, 0) < min(stop, length):
                kept.append(span._replace(start=span.start + max(start, 0), stop=span.start + min(stop, length)))
            start, stop = start - length, stop - length
        end = whole.spans[0][-1].stop
        return Layout(peers, whole.shape, (tuple(kept) or (Span(end, end),), *whole.spans[1:]))

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """A shard's shape without its padding."""
        return tuple(sum(span.stop - span.start for span in spans) for spans in self.spans)

    @cached_property
    def boxes(self) -> tuple[Box, ...]:
        """A shard's blocks."""
        placed = []
        for spans in self.spans:
            ends = itertools.accumulate(span.stop - span.start for span in spans)
            placed.append([(span, slice(end - span.stop + span.start, end)) for span, end in zip(spans, ends)])
        return tuple(
            Box(
                tuple(slice(span.start, span.stop) for span, _ in block),
                tuple(local for _, local in block),
                math.prod(span.copies for span, _ in block),
                all(span.first for span, _ in block),
            )
            for block in itertools.product(*placed)
        )
