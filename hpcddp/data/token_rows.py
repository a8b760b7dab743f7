"""Rows of records as a language model's samples: tokens, their positions, and the next token as the target."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from hpcddp.data.packing import Rows

IGNORED = -100  # the target that cross_entropy skips
Record = tuple[np.ndarray, np.ndarray]  # its tokens, and which of them are trained
Sample = tuple[dict[str, Any], Any]  # the target is the next tokens, or what `with_sequences` makes of them


def make_row(records: Iterable[Record], context: int) -> Sample:
    """Lays records end to end. Positions count from 0 in each, which is all that marks where one begins.

    Padding comes last, where no record can see it, and has position 0 throughout.
    """
    row, positions, targets = np.zeros(context, np.int64), np.zeros(context, np.int64), np.full(context, IGNORED)
    start = 0
    for tokens, trained in records:
        stop = start + len(tokens)
        row[start:stop] = tokens
        positions[start:stop] = np.arange(len(tokens))
        targets[start : stop - 1] = np.where(trained[1:], tokens[1:], IGNORED)
        start = stop
    return {"input_ids": torch.from_numpy(row), "position_ids": torch.from_numpy(positions)}, torch.from_numpy(targets)


def with_sequences(sample: Sample, records: Sequence[Record], values: Sequence[float]) -> Sample:
    """The sample of these records for an objective that judges whole sequences, each of which has a value.

    Its target has three entries for each token: `tokens`, `sequence`, which counts the row's sequences and is -1 in the
    padding, and that sequence's `value`. A sequence with no trained token is one to score. Its `tokens` has the value,
    cut to a whole number that is not negative, at its last token alone.
    """
    (inputs, tokens), lengths = sample, [len(trained) for _, trained in records]
    for (_, trained), end, value in zip(records, np.cumsum(lengths), values):
        if not trained.any():
            tokens[end - 1] = int(np.clip(value, 0, 2**30))
    padding = len(tokens) - sum(lengths)
    sequence = np.repeat([*range(len(records)), -1], [*lengths, padding])
    each = np.repeat(np.array([*values, 0], np.float32), [*lengths, padding])
    return inputs, {"tokens": tokens, "sequence": torch.from_numpy(sequence), "value": torch.from_numpy(each)}


def no_value(sequence: int) -> float:
    """For an objective that judges whole sequences, and knows nothing of them but their tokens."""
    return 0.0


def tokens_of(target: Any) -> Tensor:
    """The part of a target that is `IGNORED` wherever no prediction is read."""
    tokens: Tensor = target["tokens"] if isinstance(target, Mapping) else target
    return tokens


@dataclass
class TokenRows(Dataset[Sample]):
    """A data set of rows, of whose records `make_sample` makes a sample."""

    rows: Rows
    make_sample: Callable[[Iterable[Record]], Sample]
    value_of: Callable[[int], float] | None = None
    """For `with_sequences`, by a sequence's number in the store."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Sample:
        records = self._laid_out(self.records(index))
        sample = self.make_sample(records)
        if self.value_of is None:
            return sample
        return with_sequences(sample, records, [self.value_of(each) for each in self.rows.sequences(index)])

    def _laid_out(self, records: list[Record]) -> list[Record]:
        return records

    def records(self, index: int) -> list[Record]:
        """The tokens of each record of a row, and which of them are trained on."""
        return self.rows.records(index)
