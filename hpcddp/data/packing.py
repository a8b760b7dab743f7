"""Rows of a fixed length made of whole records, and the masks that keep a row's records apart."""

import bisect
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from hpcddp.data.token_store import TokenStore

IGNORED = -100  # the target that cross_entropy skips
RECORDS_AT_ONCE = 8192
_BLOCKED = -1e30  # finite in bfloat16 too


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


def write_rows(folder: Path, store: TokenStore, records: Iterable[int], context: int, pack: bool) -> None:
    """Fills a folder that `TokenRows` reads."""
    remaining = iter(records)
    counts = {"rows": 0, "records": 0, "tokens": 0}
    with open(folder / "records", "wb") as order, open(folder / "ends", "wb") as ends:
        while True:
            block = np.fromiter(itertools.islice(remaining, RECORDS_AT_ONCE), np.int64)
            if not len(block):
                break
            lengths = store.lengths(block).tolist()
            rows = best_fit(lengths, context) if pack else [[index] for index in range(len(block))]
            order.write(block[list(itertools.chain(*rows))].tobytes())
            ends.write((counts["records"] + np.cumsum(list(map(len, rows)), dtype=np.int64)).tobytes())
            counts["rows"] += len(rows)
            counts["records"] += len(block)
            counts["tokens"] += sum(lengths)
    (folder / "summary.json").write_text(json.dumps(counts))


@dataclass(frozen=True)
class RecordMasks:
    """Makes the keywords that keep a Hugging Face model's attention inside each record.

    Given positions alone, transformers finds the records itself, but it reads a tensor's value to do so. That stalls
    an accelerator, and makes XLA's graph depend on the data.
    """

    windows: dict[str, int | None]
    """How far back each type of layer sees; None for no limit."""

    def inputs(self, positions: Tensor) -> dict[str, Any]:
        """`positions` count from 0 in each record of one row."""
        masks = {window: _mask(positions, window) for window in set(self.windows.values())}
        by_type = {name: masks[window] for name, window in self.windows.items()}
        return {"position_ids": positions, "attention_mask": by_type if len(masks) > 1 else masks.popitem()[1]}


def _mask(positions: Tensor, window: int | None) -> Tensor:
    """Added to the scores, a form that both eager attention and SDPA take."""
    index = torch.arange(len(positions))
    earliest = index - (positions if window is None else positions.clamp(max=window - 1))
    visible = (index >= earliest[:, None]) & (index <= index[:, None])
    return torch.where(visible, 0.0, _BLOCKED)[None]


def make_row(
    records: Iterable[tuple[np.ndarray, np.ndarray]], context: int, masks: RecordMasks | None
) -> tuple[dict[str, Any], Tensor]:
    """A model's keywords and the next token at each position. Padding comes last, where no record can see it."""
    row, positions, targets = np.zeros(context, np.int64), np.zeros(context, np.int64), np.full(context, IGNORED)
    start = 0
    for tokens, trained in records:
        stop = start + len(tokens)
        row[start:stop] = tokens
        positions[start:stop] = np.arange(len(tokens))
        targets[start : stop - 1] = np.where(trained[1:], tokens[1:], IGNORED)
        start = stop
    apart = masks.inputs(torch.from_numpy(positions)) if masks else {}
    return {"input_ids": torch.from_numpy(row), **apart}, torch.from_numpy(targets)


class TokenRows(Dataset[tuple[dict[str, Any], Tensor]]):
    """The rows that `write_rows` planned. `masks` may be None if each holds one record."""

    def __init__(self, store: TokenStore, folder: Path, context: int, masks: RecordMasks | None) -> None:
        self.store, self.folder, self.context, self.masks = store, folder, context, masks
        self.summary: dict[str, int] = json.loads((folder / "summary.json").read_text())

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return TokenRows, (self.store, self.folder, self.context, self.masks)

    def __len__(self) -> int:
        return self.summary["rows"]

    def __getitem__(self, index: int) -> tuple[dict[str, Any], Tensor]:
        return make_row(self.records(index), self.context, self.masks)

    def records(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The records of a row."""
        index = range(len(self))[index]
        order, ends = self._maps
        return [self.store[record] for record in order[ends[index - 1] if index else 0 : ends[index]].tolist()]

    @cached_property
    def _maps(self) -> list[np.ndarray]:
        return [np.memmap(self.folder / name, np.int64, "r") for name in ("records", "ends")]
