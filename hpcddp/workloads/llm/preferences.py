"""`--objective dpo`: its loss, and the starting model's log-probabilities, which that loss compares with."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from hpcddp.data.token_rows import IGNORED, Record, TokenRows, with_sequences
from hpcddp.data.token_store import TokenStore
from hpcddp.workloads.llm.objective import FromLogits, Predictions, Terms

ENTRY = np.dtype([("key", "<u8"), ("sum", "<f8")])  # a run stores these, so neither this nor `key_of` may change
_TIE = 1e-5  # a margin that is only rounding, as all are before the first update


def dpo_terms(predictions: Predictions, beta: float) -> Terms:
    """Direct preference optimization (Rafailov et al., 2023), as a mean over pairs."""
    chosen, rejected = predictions.pair_sums(predictions.log_probs - predictions.starting_log_probs)
    margin = beta * (chosen - rejected)
    return {
        "loss": predictions.over_pairs(-nn.functional.logsigmoid(margin)),
        "margin": predictions.over_pairs(margin),
        "accuracy": predictions.over_pairs(margin > _TIE),
    }


def reads_starting_model(terms: Callable[[Predictions], Terms]) -> bool:
    """Whether an objective needs `starting_log_probs`, as a call on one small pair shows."""
    records = [(np.arange(2), np.arange(2) > 0)] * 2
    _, target = with_sequences(({}, torch.tensor([1, IGNORED] * 2)), records, [0.0, 0.0])
    predictions = FromLogits(torch.zeros(1, 4, 2), {name: each[None] for name, each in target.items()})
    with torch.random.fork_rng(devices=[]):
        terms(predictions)
    return "starting_log_probs" in vars(predictions)


def key_of(sequence: Record) -> int:
    """A sequence is known by its content, which no layout, packing or growth of the data changes."""
    tokens, trained = sequence
    return xxhash.xxh3_64_intdigest(tokens.astype("<i8").tobytes() + trained.tobytes())


class StartingLogProbs:
    """For each sequence that the starting model has read, the sum over its trained tokens."""

    def __init__(self) -> None:
        self._keys, self._sums = np.empty(0, np.uint64), np.empty(0)

    def replace(self, entries: np.ndarray) -> None:
        """Of several entries for one sequence, the first counts."""
        self._keys, firsts = np.unique(entries["key"], return_index=True)
        self._sums = entries["sum"][firsts]

    def sum_of(self, key: int) -> float | None:
        place = int(self._keys.searchsorted(np.uint64(key)))
        return float(self._sums[place]) if place < len(self._keys) and int(self._keys[place]) == key else None

    def mean_of(self, store: TokenStore, sequence: int) -> float:
        """For each trained token. A loss is not a number until the sequence has been read."""
        tokens, trained = store[sequence]
        total = self.sum_of(key_of((tokens, trained)))
        return math.nan if total is None else total / int(trained.sum())


class RowsInHalves(TokenRows):
    """One pair in each row, whose second half begins with the rejected side. See `read_halves`."""

    def _laid_out(self, records: list[Record]) -> list[Record]:
        (tokens, trained), rejected = records
        padding = (0, self.rows.context // 2 - len(tokens))
        return [(np.pad(tokens, padding), np.pad(trained, padding)), rejected]


def read_halves(model: nn.Module) -> None:
    """Has a model that cannot keep records apart take each half of a row as a row of its own."""
    model.forward = partial(_forward_in_halves, model)


def _forward_in_halves(model: nn.Module, input_ids: Tensor, **keywords: Any) -> Any:
    output = type(model).forward(model, input_ids=input_ids.reshape(2 * len(input_ids), -1), **keywords)
    output.logits = output.logits.unflatten(0, (-1, 2)).flatten(1, 2)
    return output
