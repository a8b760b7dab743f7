"""One rank's digests, and the fixed-size message that shows whether all peers agree."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from hpcddp.parity.digests import digests_of, is_finite, surely_finite
from hpcddp.parity.ledger import Row
from hpcddp.placement import Piece

_PRIME = (1 << 127) - 1
_LIMBS = 4
_SLICED_ABOVE = 1 << 18  # elements; smaller tensors are dealt out whole


@dataclass(frozen=True)
class Summary:
    """The sum of all ranks' messages."""

    agree: bool
    finite: bool
    replicated_weights: int
    compared: tuple[int, int]  # tensors, bytes
    scanned: tuple[int, int]
    extras: list[int]

    @classmethod
    def of(cls, total: np.ndarray) -> "Summary":
        numbers = total.tolist()
        balance = sum(limb << (32 * index) for index, limb in enumerate(numbers[:_LIMBS])) % _PRIME
        not_finite, weights, compared, compared_bytes, scanned, scanned_bytes, *extras = numbers[_LIMBS:]
        return cls(balance == 0, not not_finite, weights, (compared, compared_bytes), (scanned, scanned_bytes), extras)


def _bytes(piece: Piece) -> int:
    return piece.tensor.numel() * piece.tensor.element_size()


class Inventory:
    def __init__(self, rank: int, pieces: list[Piece], may_be_infinite: set[str]) -> None:
        """`may_be_infinite` names frozen weights, which like buffers may be masks."""
        self.rank, self.pieces, self._may_be_infinite = rank, pieces, may_be_infinite
        self.cohorts: dict[Sequence[int], list[Piece]] = {}
        for piece in pieces:
            self.cohorts.setdefault(piece.peers, []).append(piece)

    def _finite(self, piece: Piece) -> bool:
        return is_finite(piece.tensor, piece.kind == "buffers" or piece.name in self._may_be_infinite)

    def message(self, extras: Sequence[int]) -> np.ndarray:
        """What this rank adds to the one sum that a healthy check costs.

        Of n peers, the first adds its digest 1 - n times and each other adds its own once, modulo a prime. The total
        is zero when every set of peers agrees, however many sets and tensors there are.
        """
        balance, counts, finite = 0, [0] * 5, True
        for peers, pieces in self.cohorts.items():
            place, size = peers.index(self.rank), len(peers)
            compared = [piece for piece in pieces if not piece.local] if size > 1 else []
            if compared:
                names = "\0".join([piece.key for piece in compared]).encode()
                digest = xxhash.xxh3_128_intdigest(b"".join([names, *digests_of([piece.tensor for piece in compared])]))
                balance += digest * (1 if place else 1 - size)
            finite &= self._scan_share(pieces, place, size)
            if place == 0:
                tensors = [piece for piece in compared if piece.kind != "settings"]
                whole = [piece for piece in pieces if piece.kind != "settings"]
                counts[0] += sum(piece.kind == "weights" for piece in tensors)
                for at, group in ((1, tensors), (3, whole)):
                    counts[at] += sum(not any(piece.offset) for piece in group)  # a tensor's first shard counts it
                    counts[at + 1] += sum(map(_bytes, group))
        balance %= _PRIME
        limbs = [(balance >> (32 * index)) & 0xFFFFFFFF for index in range(_LIMBS)]
        return np.array([*limbs, not finite, *counts, *extras], np.int64)

    def _scan_share(self, pieces: list[Piece], place: int, size: int) -> bool:
        """Peers that agree hold the same bits, so each looks for NaN in its own share of them."""
        mine, parts = [], []
        for index, piece in enumerate(pieces):
            tensor = piece.tensor
            if (
                size > 1
                and not piece.local
                and tensor.numel() > _SLICED_ABOVE
                and tensor.is_cpu
                and not tensor.is_sparse
            ):
                rows = -(-len(tensor) // size)
                tensor = tensor.detach()[place * rows : (place + 1) * rows]
            elif not piece.local and index % size != place:
                continue
            mine.append(piece)
            parts.append(tensor)
        return surely_finite(parts) or all(map(self._finite, mine))

    def rows(self) -> list[Row]:
        """The whole detail, for a vote or a snapshot."""
        return [
            Row(
                peers,
                [piece.key for piece in pieces],
                np.frombuffer(b"".join(digests_of([piece.tensor for piece in pieces])), np.uint64).reshape(-1, 2),
                np.array([self._finite(piece) for piece in pieces]),
                np.array([not piece.local for piece in pieces]),
                np.array([_bytes(piece) for piece in pieces], np.int64),
            )
            for peers, pieces in self.cohorts.items()
        ]
