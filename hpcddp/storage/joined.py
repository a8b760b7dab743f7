"""A weight that a model's files hold in pieces, as they often hold one tensor for each expert."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from hpcddp.storage.safetensors import StoredWeight


@dataclass(frozen=True)
class JoinedWeight(StoredWeight):
    """Its file and key are those of its first piece. A slice of it reads only the same slice of each piece."""

    pieces: tuple[StoredWeight, ...]
    dim: int

    @classmethod
    def of(cls, pieces: Sequence[StoredWeight], dim: int, shape: tuple[int, ...]) -> "JoinedWeight":
        """What `torch.stack` or `torch.cat` makes of the pieces, whichever gives this shape."""
        first: dict[str, Any] = {spec.name: getattr(pieces[0], spec.name) for spec in fields(StoredWeight)}
        first["shape"] = shape
        return cls(**first, pieces=tuple(pieces), dim=dim % len(shape))

    def end_to_end(self) -> list[StoredWeight]:
        """The stored tensors whose values follow each other in it. The list is empty if they lie in another way."""
        stacks = [each.pieces for each in self.pieces if isinstance(each, JoinedWeight) and each.dim == 0]
        if self.dim == 0:
            found = list(self.pieces)
        elif self.dim == 1 and {len(each) for each in stacks} == {self.shape[0]} and len(stacks) == len(self.pieces):
            found = [piece for of_one_expert in zip(*stacks) for piece in of_one_expert]
        else:
            found = []
        return found if len(found) > 1 and all(type(piece) is StoredWeight for piece in found) else []

    def read(self, ranges: list[range], values: Tensor) -> None:
        dim, wanted, start = self.dim, ranges[self.dim], 0
        for piece in self.pieces:
            stacked = len(piece.shape) < len(self.shape)
            stop = start + (1 if stacked else piece.shape[dim])
            if own := range(max(start, wanted.start), min(stop, wanted.stop)):
                place = values.narrow(dim, own.start - wanted.start, len(own))
                along = [] if stacked else [range(own.start - start, own.stop - start)]
                piece.read([*ranges[:dim], *along, *ranges[dim + 1 :]], place.squeeze(dim) if stacked else place)
            start = stop
