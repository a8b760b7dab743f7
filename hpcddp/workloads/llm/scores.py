"""The losses of `--objective reward` and `classify`, and what `evaluate --predictions` writes for each record."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpcddp.corpus.scored import facts_of
from hpcddp.data.packing import Rows
from hpcddp.data.token_rows import IGNORED, Sample, TokenRows
from hpcddp.workloads.llm.objective import FromLogits, Predictions, Terms


def reward_terms(predictions: Predictions) -> Terms:
    """Bradley and Terry's model of which side is preferred, as a mean over pairs."""
    chosen, rejected = predictions.pair_sums(predictions.scores[:, 0])
    margin = chosen - rejected
    return {
        "loss": predictions.over_pairs(-nn.functional.logsigmoid(margin)),
        "margin": predictions.over_pairs(margin),
        "accuracy": predictions.over_pairs(margin > 0),
    }


def class_terms(predictions: Predictions) -> Terms:
    """Cross-entropy, as a mean over records."""
    right = predictions.scores.argmax(1) == predictions.target
    count = predictions.count
    return {"loss": (predictions.cross_entropy(), count), "accuracy": (right.float().sum(), count)}


def number_terms(predictions: Predictions) -> Terms:
    """The squared error, as a mean over records."""
    assert predictions.value is not None
    errors = torch.where(predictions.trained, predictions.scores[:, 0] - predictions.value, 0)
    count = predictions.count
    return {"loss": (errors.square().sum(), count), "absolute_error": (errors.abs().sum(), count)}


class RowsWithTypes(TokenRows):
    """For an encoder that is told which tokens are of the second text of a record."""

    def __getitem__(self, index: int) -> Sample:
        (inputs, target), sequences = super().__getitem__(index), self.rows.sequences(index)
        firsts = torch.from_numpy(np.append(facts_of(self.rows.store)["first"][sequences], 1))  # the last is padding's
        return inputs | {"token_type_ids": (inputs["position_ids"] >= firsts[target["sequence"]]).long()}, target


class RecordScores:
    """Turns the outputs for packed held-out rows into a row for each record, in the order of the files."""

    def __init__(self, rows: Rows, labels: Sequence[str], sides: int) -> None:
        self._rows, self._labels, self._sides = rows, np.array(labels), sides
        self._records = np.sort(self._records_of(range(len(rows))))

    def __len__(self) -> int:
        return len(self._records)

    def places(self, samples: range) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Where the records of these samples belong, and their numbers among all that the files hold."""
        records = self._records_of(samples)
        return self._records.searchsorted(records), {"records": facts_of(self._rows.store)["number"][records]}

    def arrays(self, output: Any, target: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        """For the records of one batch."""
        read = target["tokens"] != IGNORED
        logits = output.logits.cpu()[read].float().numpy()
        if self._sides == 2:
            return {"outputs/chosen": logits[0::2, 0], "outputs/rejected": logits[1::2, 0]}
        if len(self._labels) == 1:
            found, wanted = logits[:, 0], target["value"][read].numpy()
        else:
            found, wanted = self._labels[logits.argmax(1)], self._labels[target["tokens"][read].numpy()]
        return {"outputs/logits": logits, "outputs/label": found, "targets/label": wanted}

    def _records_of(self, samples: range) -> np.ndarray:
        sequences = [sequence for sample in samples for sequence in self._rows.sequences(sample)]
        return np.array(sequences[:: self._sides], np.int64) // self._sides


class PairLogProbs(RecordScores):
    """For each pair, the summed log-probability of both answers, and with a `beta` the margin of `dpo`."""

    def __init__(self, rows: Rows, beta: float | None) -> None:
        super().__init__(rows, (), sides=2)
        self._beta = beta

    def arrays(self, output: Any, target: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        """One row at a time, since a softmax is as large as its logits."""
        found = []
        for row, logits in enumerate(output.logits):
            own = {name: each[row : row + 1].to(logits.device) for name, each in target.items()}
            predictions, pairs = FromLogits(logits[None], own), (int(own["sequence"].max()) + 1) // 2
            chosen, rejected = predictions.pair_sums(predictions.log_probs)
            gains = predictions.pair_sums(predictions.log_probs - predictions.starting_log_probs)
            found.append(torch.stack([chosen, rejected, gains[0] - gains[1]])[:, :pairs].cpu())
        sums = torch.cat(found, 1).numpy()
        margins = {} if self._beta is None else {"outputs/margin": self._beta * sums[2]}
        return {"outputs/chosen": sums[0], "outputs/rejected": sums[1]} | margins
