"""The `llm` workload's methods."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from hpcddp.corpus.labels import LabelValues
from hpcddp.corpus.streaming import TokenStream
from hpcddp.data.packing import Rows
from hpcddp.data.token_rows import Sample, TokenRows, no_value, with_sequences
from hpcddp.errors import UsageError, counted
from hpcddp.launch.logs import log
from hpcddp.parallel.forward_pass import ForwardPass
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.routers import find_routers
from hpcddp.workloads.llm.apart import keep_records_apart, why_records_mix
from hpcddp.workloads.llm.attention import RecordMasks
from hpcddp.workloads.llm.batches import SampleForm, holds_records
from hpcddp.workloads.llm.flops import flops_per_row
from hpcddp.workloads.llm.forward_pass import Batching, choose_pass, family_of, stock_pass
from hpcddp.workloads.llm.heads import is_encoder
from hpcddp.workloads.llm.labelling import LlmLabels
from hpcddp.workloads.llm.models import model_to_train, outline_of
from hpcddp.workloads.llm.objective import FromLogits, Predictions, Terms
from hpcddp.workloads.llm.options import DEFAULT_BETA
from hpcddp.workloads.llm.pooling import read_rows
from hpcddp.workloads.llm.precision import mark_weights, narrow_activations
from hpcddp.workloads.llm.preferences import (
    RowsInHalves,
    StartingLogProbs,
    dpo_terms,
    read_halves,
    reads_starting_model,
)
from hpcddp.workloads.llm.repository import CONFIG_FILES, WEIGHT_FILES
from hpcddp.workloads.llm.routing import add_router_loss, router_coefficient
from hpcddp.workloads.llm.scores import (
    PairLogProbs,
    RecordScores,
    RowsWithTypes,
    class_terms,
    number_terms,
    reward_terms,
)
from hpcddp.workloads.llm.scoring_trial import try_scoring
from hpcddp.workloads.llm.trial import LONGEST_OPTIONAL_MASK, Trial, check_rows, try_family

_CALL_THE_MODEL = ("train_step", "layers")  # a subclass's methods under which the stock model gets samples as they are
_MAKE_BATCHES = ("dataset", "eval_dataset", "stream", "collate")


@dataclass
class Llm(LlmLabels):
    """Trains a Hugging Face language model, reward model or classifier on chat, prompt or text records."""

    hpcddp_fused_optimizer = True
    hpcddp_compiles_on = ("cuda",)

    def prepare(self) -> None:
        """Downloads the model, fills the cache of tokens, and says how the data was understood."""
        if self.from_scratch and self.lora_rank:
            raise UsageError("--lora-rank would freeze the random weights of --from-scratch; drop one.")
        self.prepare_data()
        _ = self._sample_form  # refuses a model that cannot take these rows
        if self.gives_scores and self.hpcddp_samples:  # which refuses a label that the model lacks
            log.info(self.describe_head())
        if not self.from_scratch:  # last, so that a bad record is reported before a long download
            self.repository.fetch(CONFIG_FILES + WEIGHT_FILES)
            self.repository.weights_folder()

    def model(self) -> nn.Module:
        model = model_to_train(self)
        if (scorer := self.scorer) is not None:
            sides = self.row_length // self.longest_sequence
            read_rows(family_of(model), sides if self._trial.problem else None, scorer.pad_token_id)
        if self._in_halves:
            read_halves(family_of(model))
        if not self._own_method("model"):  # which may change the weights, or use them otherwise
            mark_weights(self, model)
        return model

    def dataset(self) -> TokenRows | None:
        """None with --streaming, so that `stream` is used."""
        return self.hpcddp_samples[0]

    def stream(self, index: int, count: int) -> TokenStream:
        return self.stream_rows(index, count, self._sample_form)

    def eval_dataset(self) -> TokenRows | None:
        return self.hpcddp_samples[1]

    def loss_terms(self, predictions: Predictions) -> Terms:
        """The objective: each term is a sum and its count. "loss" is trained on, and any others are logged."""
        if self.objective == "dpo":
            return dpo_terms(predictions, self.beta or DEFAULT_BETA)
        if self.objective == "reward":
            return reward_terms(predictions)
        if self.objective == "classify":
            return (class_terms if predictions.scores.shape[1] > 1 else number_terms)(predictions)
        return {"loss": (predictions.cross_entropy(), predictions.count)}

    def loss(self, output: Any, target: Any) -> Any:
        """The objective on the stock model's whole logits: `(sum, count)`, or a dict of those if it has several."""
        terms = self._terms(FromLogits(output.logits, target))
        return terms["loss"] if terms.keys() == {"loss"} else terms

    def hpcddp_forward_pass(self, model: ParallelModel) -> ForwardPass:
        """How batches go through the model. It is asked on every rank, before the model's blocks are transformed."""
        chosen = self._choose_pass(model)
        if model.precision.mixed and not self._own_method("model"):
            narrow_activations(model)
        if self._has_routers:
            add_router_loss(self, model, chosen, self._own_method(*_CALL_THE_MODEL))
        return chosen

    def _choose_pass(self, model: ParallelModel) -> ForwardPass:
        shared = self.packed or self.reads_pairs
        if shared and (reason := why_records_mix(model.module, self.row_length, model.backend.any_shape)):
            fix = "use another model" if self.reads_pairs else "add --no-pack"
            raise UsageError(f"records cannot share a row of {self.base_model}: {reason}; {fix}.")
        keep_records_apart(model.module)  # a subclass's model() may have built it
        if own := self._own_method("loss", *_CALL_THE_MODEL):
            return stock_pass(model, self._masks, f"{type(self).__name__} has its own {own}()")
        trial, masks, family = self._trial, self._masks, family_of(model.module)
        if self._own_method("model") and isinstance(getattr(family, "config", None), type(self.config)):
            trial = self._try(family.config)  # its settings may be others
            masks = RecordMasks.of(family.config, self.row_length) if masks.windows else masks
        own_masks = self._sample_form.masks is not None and not self._own_method(*_MAKE_BATCHES)
        shares = self.reads_pairs and not router_coefficient(self, family)  # which each side has by itself
        batching = Batching(masks, own_masks, self.packed, shares=shares)
        return choose_pass(model, trial, self._terms, batching, self.row_length, self.attention)

    def hpcddp_plain_inputs(self, inputs: Any) -> Any:
        """A batch's inputs as any stock model takes them: with masks, in which each record sees only itself."""
        return self._masks.added_to(inputs) if holds_records(inputs) else inputs

    def derived_metrics(self, evaluation: dict[str, float]) -> dict[str, float]:
        """Perplexity. Under an objective of one's own, it needs a term that is named cross_entropy."""
        entropy = evaluation.get(
            "cross_entropy" if self._own_method("loss_terms") or self.objective != "sft" else "loss"
        )
        return {} if entropy is None else {"perplexity": math.exp(min(entropy, 700))}  # a float ends near e ** 709

    @cached_property
    def flops_per_sample(self) -> float | None:
        """What training on a row needs, on average. It is not known for a stream, or a subclass's model or data."""
        if self._own_method("model", "train_step", *_MAKE_BATCHES) or self.rows[0] is None:
            return None
        without_weights = copy.copy(self)
        without_weights.from_scratch = True
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            model = model_to_train(without_weights)
        return flops_per_row(family_of(model), self.rows[0], self.reads_pairs and not self._trial.why_not_shared)

    def _terms(self, predictions: Predictions) -> Terms:
        """A plain mean would count padding, and would depend on how the batch is split."""
        terms = self.loss_terms(predictions)
        for name, term in terms.items() if isinstance(terms, Mapping) else [("loss", None)]:
            if not (isinstance(term, tuple | list) and len(term) == 2):
                right = "predictions.over_pairs(values)" if self.reads_pairs else "(values.sum(), predictions.count)"
                raise UsageError(
                    f'loss_terms must give each term as a sum and its count; return {{"{name}": {right}}}.'
                )
        return terms

    def _own_method(self, *names: str) -> str | None:
        """The first of these methods that a subclass has added or replaced."""
        own = (name for name in names if getattr(type(self), name, None) is not getattr(Llm, name, None))
        return next((name for name in own if callable(getattr(self, name))), None)

    @cached_property
    def hpcddp_samples(self) -> tuple[TokenRows | None, TokenRows | None]:
        """The training rows and the held-out ones, as data sets."""
        has_types = self.gives_scores and is_encoder(self.config) and getattr(self.config, "type_vocab_size", 0) > 1
        kind = RowsWithTypes if has_types else RowsInHalves if self._in_halves else TokenRows
        training, held_out = (
            None if rows is None else kind(rows, self._sample_form, self._values(rows)) for rows in self.rows
        )
        return training, held_out

    @cached_property
    def hpcddp_starting_log_probs(self) -> StartingLogProbs | None:
        """Where the objective compares with the starting model. The run fills it before its first step."""
        return StartingLogProbs() if self.objective == "dpo" and reads_starting_model(self._terms) else None

    def hpcddp_record_scores(self) -> RecordScores | None:
        """What `evaluate --predictions` writes for each record or pair, in place of whole outputs."""
        if (held_out := self._judged_rows) is None:
            return None
        if (scorer := self.scorer) is not None:
            return RecordScores(held_out, scorer.labels, self.row_length // self.longest_sequence)
        return PairLogProbs(held_out, None if self._own_method("loss_terms", "loss") else self.beta or DEFAULT_BETA)

    def hpcddp_held_out_count(self) -> str | None:
        """What the held-out metrics are means over, where that is records or pairs."""
        rows = self._judged_rows
        return None if rows is None else counted(rows.summary["records"], "pair" if self.reads_pairs else "record")

    @property
    def _judged_rows(self) -> Rows | None:
        """The held-out rows, if the objective judges their records whole."""
        return None if self.objective == "sft" or self._own_method(*_MAKE_BATCHES) else self.rows[1]

    def full_sample(self) -> Sample:
        """A sample that has as many tokens and targets as any. It needs no data."""
        length, count = self.longest_sequence, self.row_length // self.longest_sequence
        records = [(np.zeros(length, np.int64), np.full(length, self.objective in ("sft", "dpo")))] * count
        sample = self._sample_form(records)
        return sample if self.objective == "sft" else with_sequences(sample, records, [0.0] * count)

    def _values(self, rows: Rows) -> Callable[[int], float] | None:
        if self.objective == "classify":
            files = next(each.files for each in self.loaded if each.store is rows.store)
            return LabelValues(rows.store, self.label_names, files)
        if self.hpcddp_starting_log_probs is not None:
            return partial(self.hpcddp_starting_log_probs.mean_of, rows.store)
        return None if self.objective == "sft" else no_value

    @property
    def _in_halves(self) -> bool:
        return self.objective == "dpo" and self._trial.problem is not None

    @cached_property
    def _trial(self) -> Trial:
        return self._try(self.config)

    def _try(self, config: Any) -> Trial:
        return (try_scoring if self.gives_scores else try_family)(config, self.row_length, self.attention)

    @cached_property
    def _has_routers(self) -> bool:
        with torch.random.fork_rng(devices=[]):
            outline = outline_of(self.model_config)
        router_coefficient(self, outline)  # refuses a --router-loss that this model cannot have
        return bool(find_routers(outline))

    @cached_property
    def _masks(self) -> RecordMasks:
        makes_its_own = self.gives_scores and (is_encoder(self.config) or self._trial.problem)
        return RecordMasks({}) if makes_its_own else RecordMasks.of(self.config, self.row_length)

    @cached_property
    def _sample_form(self) -> SampleForm:
        trial, context = self._trial, self.row_length
        check_rows(self.config, self.base_model, self.longest_sequence, self.packed, trial)
        form = SampleForm(context)
        if self._has_routers and not self._own_method(*_CALL_THE_MODEL):
            form = replace(form, weighs="tokens" if self.objective == "sft" else "records")
        if self.gives_scores:  # the model finds the records by their positions
            return form
        if self._in_halves:
            return SampleForm(context, positions=False)
        positions = self.packed or self.reads_pairs or (not trial.problem and context <= LONGEST_OPTIONAL_MASK)
        masked = positions and (trial.why_masks_in_samples or self._own_method(*_CALL_THE_MODEL))
        return replace(form, positions=positions, masks=self._masks if masked else None)
