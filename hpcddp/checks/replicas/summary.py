"""One rank's digests, and the fixed-size message that shows whether all peers agree."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpcddp.checks.replicas.tables import Row
from hpcddp.tensors.digests import DigestPass, digests_of, is_finite
from hpcddp.tensors.placement import LocalTensor

_PRIME = (1 << 127) - 1
_LIMBS = 4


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
        """Read the sum."""
        numbers = total.tolist()
        balance = sum(limb << (32 * index) for index, limb in enumerate(numbers[:_LIMBS])) % _PRIME
        not_finite, weights, compared, compared_bytes, scanned, scanned_bytes, *extras = numbers[_LIMBS:]
        return cls(balance == 0, not not_finite, weights, (compared, compared_bytes), (scanned, scanned_bytes), extras)


def _bytes(piece: LocalTensor) -> int:
    return piece.tensor.numel() * piece.tensor.element_size()


class LocalDigests:
    def __init__(self, rank: int, pieces: list[LocalTensor], may_be_infinite: set[str]) -> None:
        """`may_be_infinite` names frozen weights, which like buffers may be masks."""
        self.rank, self.pieces, self._may_be_infinite = rank, pieces, may_be_infinite
        self.cohorts: dict[Sequence[int], list[LocalTensor]] = {}
        for piece in pieces:
            self.cohorts.setdefault(piece.peers, []).append(piece)

    def _finite(self, piece: LocalTensor) -> bool:
        return is_finite(piece.tensor, piece.kind == "buffers" or piece.name in self._may_be_infinite)

    def message(self, extras: Sequence[int], traced: bool = False) -> np.ndarray:
        """What this rank adds to the one sum that a healthy check costs.

        Of n peers, the first adds its digest 1 - n times and each other adds its own once, modulo a prime. The total
        is zero when every set of peers agrees, however many sets and tensors there are. With `traced`, an XLA
        device digests all but the buffers, which may be masks of infinities.
        """
        balance, finite = 0, True
        weights = compared = compared_bytes = scanned = scanned_bytes = 0
        for peers, pieces in self.cohorts.items():
            place, size = peers.index(self.rank), len(peers)
            digest_pass = DigestPass(place, size)
            for piece in pieces:
                shared = size > 1 and not piece.local
                count = digest_pass.add(piece.key, piece.tensor, shared, traced and piece.kind != "buffers")
                if place == 0 and piece.kind != "settings":
                    first = not any(piece.offset)  # a tensor is counted by its first shard
                    scanned, scanned_bytes = scanned + first, scanned_bytes + count
                    if shared:
                        compared, compared_bytes = compared + first, compared_bytes + count
                        weights += piece.kind == "weights"
            digest, surely_finite = digest_pass.finish()
            balance += digest * (1 if place else 1 - size)
            finite &= surely_finite or all(map(self._finite, pieces))
        balance %= _PRIME
        limbs = [(balance >> (32 * index)) & 0xFFFFFFFF for index in range(_LIMBS)]
        counts = [weights, compared, compared_bytes, scanned, scanned_bytes]
        return np.array([*limbs, not finite, *counts, *extras], np.int64)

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
