"""Rows of a fixed length made of whole sequences of tokens."""

import bisect
import itertools
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from hpcddp.data.token_store import TokenStore

RECORDS_AT_ONCE = 8192


def best_fit(lengths: Sequence[int], context: int) -> list[list[int]]:
    """Groups of indices whose lengths total at most `context`: longest first, each into the fullest row with room."""
    rows: list[list[int]] = []
    spaces: list[tuple[int, int]] = []  # each row's room and number, sorted
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect.bisect_left(spaces, (lengths[index], 0))
        if place < len(spaces):
            room, row = spaces.pop(place)
        else:
            room, row = context, len(rows)
            rows.append([])
        rows[row].append(index)
        bisect.insort(spaces, (room - lengths[index], row))
    return sorted(map(sorted, rows))


def write_rows(
    folder: Path, store: TokenStore, blocks: Iterable[np.ndarray], context: int, pack: bool, together: int = 1
) -> None:
    """Fills a folder that `Rows` reads. Each block of records is packed on its own, `together` sequences at a time."""
    counts = {"rows": 0, "records": 0, "sequences": 0, "tokens": 0}
    with open(folder / "records", "wb") as order, open(folder / "ends", "wb") as ends:
        for records in blocks:
            block = store.sequences_of(records).reshape(-1, together)
            lengths = store.lengths(block).sum(1).tolist()
            rows = best_fit(lengths, context) if pack else [[index] for index in range(len(block))]
            order.write(block[list(itertools.chain(*rows))].tobytes())
            ends.write((counts["sequences"] + together * np.cumsum(list(map(len, rows)), dtype=np.int64)).tobytes())
            counts["rows"] += len(rows)
            counts["records"] += len(records)
            counts["sequences"] += block.size
            counts["tokens"] += sum(lengths)
    (folder / "summary.json").write_text(json.dumps(counts))


class Rows:
    """The rows that `write_rows` planned."""

    def __init__(self, store: TokenStore, folder: Path, context: int) -> None:
        self.store, self.folder, self.context = store, folder, context
        self.summary: dict[str, int] = json.loads((folder / "summary.json").read_text())

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Rows, (self.store, self.folder, self.context)

    def __len__(self) -> int:
        return self.summary["rows"]

    def records(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The tokens of each sequence in a row, and which of them are trained on."""
        return [self.store[sequence] for sequence in self.sequences(index)]

    def sequences(self, index: int) -> list[int]:
        """The numbers in the store of a row's sequences."""
        index = range(len(self))[index]
        order, ends = self._maps
        return list(order[ends[index - 1] if index else 0 : ends[index]].tolist())

    @cached_property
    def _maps(self) -> list[np.ndarray]:
        return [np.memmap(self.folder / name, np.int64, "r") for name in ("records", "ends")]
