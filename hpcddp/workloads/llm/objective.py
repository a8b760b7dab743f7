"""The objective owns the output layer: it takes hidden states and their targets, and gives the terms of the loss."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpcddp.data.token_rows import IGNORED, tokens_of
from hpcddp.errors import UsageError
from hpcddp.parallel.blocks import WholeUnit
from hpcddp.tensors.nested import call
from hpcddp.workloads.llm.loss import ChunkedLoss, Operands, Shaping, count_chunks

Terms = Mapping[str, tuple[Tensor, Tensor]]  # each a sum and its count; "loss" is trained, and the others are logged


class Predictions:
    """How likely a model finds the next tokens of a microbatch. Each value is computed when it is first read.

    The tensors have one entry for each token, in the order of the rows. Tokens that are not trained may be left out,
    and those that remain have 0 in both kinds of log-probability. `trained` says which are trained, and `count` is
    their number. Under classify, `target` has a text's class, and `value` its number.
    """

    sequence: Tensor | None = None  # each token's, counted through the microbatch; not under --objective sft
    value: Tensor | None = None  # that sequence's label, or what the starting model made of it

    def __init__(self, target: Tensor) -> None:
        self.target = target
        self.trained = target != IGNORED
        self.count = self.trained.sum()

    @property
    def log_probs(self) -> Tensor:
        """The log-probability of each target."""
        return self._both[0]

    @property
    def mean_log_probs(self) -> Tensor:
        """The mean log-probability of all the vocabulary's tokens."""
        return self._both[1]

    @property
    def scores(self) -> Tensor:
        """A classifier's or a reward model's outputs, a row for each token. A text's are in the row that is trained."""
        raise UsageError('loss_terms reads scores, which this model lacks; give the class objective: str = "classify".')

    def cross_entropy(self) -> Tensor:
        """`-log_probs.sum()`, for fewer products where the loss needs no more than this."""
        return -self.log_probs.sum()

    @cached_property
    def starting_log_probs(self) -> Tensor:
        """The log-probabilities under the model that the run started from, for use with `pair_sums` or `pair_means`.

        Only a sequence's total is kept, so each of its trained tokens has an equal share of that.
        """
        self._require_sequences("starting_log_probs")
        assert self.value is not None
        return torch.where(self.trained, self.value, 0)

    def pair_sums(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's sums of these values over the chosen and over the rejected side's trained tokens.

        The shapes do not depend on the data, so most entries are of no pair, and `over_pairs` leaves those out.
        """
        places = self._require_sequences("pairs").clamp(min=0)
        values = torch.where(self.trained, values.to(torch.promote_types(values.dtype, torch.float32)), 0)
        sums = values.new_zeros(len(values) + len(values) % 2).index_add(0, places, values)
        chosen, rejected = sums.view(-1, 2).unbind(1)
        return chosen, rejected

    def pair_means(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """As `pair_sums`, each divided by its side's number of trained tokens."""
        (chosen, rejected), lengths = self.pair_sums(values), self._pair_lengths
        return chosen / lengths[0].clamp(min=1), rejected / lengths[1].clamp(min=1)

    def over_pairs(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """A term of the loss, from a value for each pair: their sum, and the number of pairs."""
        is_pair = self._pair_lengths[0] > 0
        return torch.where(is_pair, values, 0.0).sum(), is_pair.sum()

    @cached_property
    def _pair_lengths(self) -> tuple[Tensor, Tensor]:
        return self.pair_sums(self.trained)

    def _require_sequences(self, what: str) -> Tensor:
        if self.sequence is None:
            raise UsageError(
                f'loss_terms reads {what}, which these records lack; give the class objective: str = "dpo".'
            )
        return self.sequence

    @cached_property
    def _both(self) -> tuple[Tensor, Tensor]:
        return self._compute()

    def _compute(self) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


def numbered(target: Any) -> Any:
    """A batch's target, in which the sequences are counted through all rows, and not from 0 in each."""
    if not isinstance(target, Mapping) or "sequence" not in target:
        return target
    counts = target["sequence"].amax(-1, keepdim=True) + 1
    return {**target, "sequence": target["sequence"] + counts.cumsum(0) - counts}


class FromLogits(Predictions):
    """The plain computation, from whole logits by torch's own functions."""

    def __init__(self, logits: Tensor, target: Any) -> None:
        super().__init__(tokens_of(target).flatten())
        if isinstance(target, Mapping):
            self.sequence, self.value = numbered(target)["sequence"].flatten(), target["value"].flatten()
        self._logits = logits.flatten(0, -2).float()

    @property
    def scores(self) -> Tensor:
        return self._logits

    def cross_entropy(self) -> Tensor:
        return nn.functional.cross_entropy(self._logits, self.target, reduction="sum")

    def _compute(self) -> tuple[Tensor, Tensor]:
        losses = nn.functional.cross_entropy(self._logits, self.target, reduction="none")
        return -losses, (self._logits.mean(1) - self._logits.logsumexp(1)) * self.trained


class _Chunked(Predictions):
    """From a linear layer's weight, by the chunked loss."""

    def __init__(self, loss: ChunkedLoss, operands: Operands, target: Tensor, chunks: int) -> None:
        super().__init__(target)
        self._loss, self._arguments = loss, (operands, target, chunks)

    def cross_entropy(self) -> Tensor:
        return self._loss.cross_entropy(*self._arguments)

    def _compute(self) -> tuple[Tensor, Tensor]:
        return self._loss.log_probs(*self._arguments)


class _Called(Predictions):
    """From any layer, such as one with an adapter. It is called on each chunk, and once more in backward."""

    def __init__(self, score: Callable[[Tensor, Tensor], Any], hidden: Tensor, target: Tensor, chunks: int) -> None:
        super().__init__(target)
        self._score, self._chunks = score, (hidden.chunk(chunks), target.chunk(chunks))

    def _compute(self) -> tuple[Tensor, Tensor]:
        of_targets, means = zip(*map(self._score, *self._chunks))
        return torch.cat(of_targets), torch.cat(means)


class Head(NamedTuple):
    """How an output layer's predictions are computed. With neither `loss` nor `recompute`, from whole logits."""

    shaping: Shaping
    loss: ChunkedLoss | None = None
    recompute: Callable[..., Any] | None = None

    def predictions(self, layer: Any, hidden: Tensor, target: Tensor, chunks: int) -> Predictions:
        if self.loss is not None:
            bias = getattr(layer, "original_module", layer).bias  # peft's trained rows are in the weight alone
            return _Chunked(self.loss, (hidden, layer.weight, bias), target, chunks)
        if self.recompute is not None:
            return _Called(partial(self.recompute, partial(self._score, layer)), hidden, target, chunks)
        return FromLogits(self.shaping(layer(hidden)), target)

    def _score(self, layer: nn.Module, hidden: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        whole = FromLogits(self.shaping(layer(hidden)), target)
        return whole.log_probs, whole.mean_log_probs


class Targets(NamedTuple):
    """The objective's part of a batch."""

    tokens: Tensor
    places: Tensor | None = None  # of those tokens among all the batch's positions, unless they are all
    chunks: int | None = None  # unless the sizes are to decide
    sequence: Tensor | None = None  # as `Predictions` has these two
    value: Tensor | None = None
    bare: bool = False  # asks for the tokens' log-probabilities and the tokens, in place of the terms


class Objective(WholeUnit):
    """The output layer together with `terms`, which makes the terms of the loss of its predictions."""

    def __init__(self, layer: nn.Module, head: Head, terms: Callable[[Predictions], Terms]) -> None:
        super().__init__()
        self.layer, self.head, self.terms = layer, head, terms

    def forward(self, hidden: Tensor, targets: Targets | None) -> Any:
        """Gives the terms. Without targets it gives the logits, for metrics and predictions."""
        if targets is None:
            return self.head.shaping(self.layer(hidden))
        hidden = hidden.flatten(0, -2)
        if targets.places is not None:
            hidden = hidden.index_select(0, targets.places)
        chunks = targets.chunks or count_chunks(hidden)
        predictions = self.head.predictions(self.layer, hidden, targets.tokens, chunks)
        predictions.sequence, predictions.value = targets.sequence, targets.value
        return (predictions.log_probs, targets.tokens) if targets.bare else self.terms(predictions)


class BodyAndObjective(nn.Module):
    """What is split and trained in the stock model's place. Both parts hold that model's own modules."""

    def __init__(self, body: Any, objective: Objective) -> None:
        super().__init__()
        self.body, self.objective, self.config = body, objective, body.config

    def forward(self, inputs: Any, targets: Targets | None) -> Any:
        """Gives the terms of the loss, or without targets an output that has `logits`."""
        from transformers.modeling_outputs import CausalLMOutput

        result = self.objective(call(partial(self.body, use_cache=False), inputs)[0], targets)
        return CausalLMOutput(logits=result) if targets is None else result
