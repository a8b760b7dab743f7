"""The `llm` workload's options and methods."""

import importlib
import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from hpcddp.data.file_lists import find_files
from hpcddp.data.holdout import Holdout
from hpcddp.data.packing import IGNORED, TokenRows
from hpcddp.engine.engine import Engine
from hpcddp.errors import UsageError
from hpcddp.workloads.llm import corpus
from hpcddp.workloads.llm.attention import RowMasks, Trial, choose_masks, record_masks, try_family
from hpcddp.workloads.llm.models import add_lora, build_model
from hpcddp.workloads.llm.repository import CONFIG_FILES, TOKENIZER_FILES, WEIGHT_FILES, Repository
from hpcddp.workloads.llm.shortcut import add_shortcut, fuse_optimizer
from hpcddp.workloads.llm.streaming import TokenStream

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 1024
# A subclass that has one of its own may want the logits, or give the model other rows.
_SHORTCUT_NEEDS = ("model", "loss", "dataset", "eval_dataset", "stream", "collate", "layers", "train_step")


def _option(text: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class Llm:
    """Trains a Hugging Face causal language model on chat, prompt or text records."""

    base_model: str = field(metadata={"help": "a model's name on the Hugging Face Hub, or its folder"})
    data: str | None = _option("files, folders or patterns, with commas")
    eval_data: str | None = _option("held-out files, in place of a part of --data")
    holdout: float | None = _option("fraction of the records held out, 0 for none; if unset, 0.05 up to 1,000")
    context: int | None = _option("tokens in a sample; if unset, 1024 or the model's limit")
    pack: bool = _option("fill each sample with several records, which never attend to each other", True)
    from_scratch: bool = _option("take the model's shape and tokenizer, and start from random weights", False)
    lora_rank: int | None = _option("train LoRA adapters of this rank, and freeze the rest")
    lora_alpha: float | None = _option("the adapters are scaled by this over their rank; if unset, twice the rank")
    lora_targets: str | None = _option("layers to adapt, with commas, or all-linear; if unset, peft's choice")
    revision: str | None = _option("the branch, tag or commit of a model on the Hub")
    chat_template: str | None = _option("a Jinja file, in place of the model's chat template")
    attention: Literal["sdpa", "eager"] | None = _option("how attention is computed; if unset, transformers' choice")
    token_dtype: Literal["uint16", "uint32", "int64"] | None = _option(
        "of raw .bin files; if unset, the smallest that holds the vocabulary"
    )
    streaming: bool = _option("tokenize --data while training, in the files' order, and keep no cache of it", False)

    def __post_init__(self) -> None:
        if not self.base_model:
            raise UsageError("--base-model is empty; give a model's name on the Hugging Face Hub, or its folder.")
        # The run records its fields, and whatever reads them later may start in another folder.
        if os.path.isdir(os.path.expanduser(self.base_model)):
            self.base_model = os.path.abspath(os.path.expanduser(self.base_model))
            if self.revision is not None:
                raise UsageError(f"--revision is for a model on the Hub, and {self.base_model} is a folder; drop it.")
        if self.chat_template is not None:
            self.chat_template = os.path.abspath(self.chat_template)
        for flag, value, least in (("--context", self.context, 2), ("--lora-rank", self.lora_rank, 1)):
            if value is not None and value < least:
                raise UsageError(f"{flag} {value} is too small; use {least} or more.")
        if self.holdout is not None and not 0 <= self.holdout < 1:
            raise UsageError(
                f"--holdout {self.holdout} is not a fraction; use at least 0 and less than 1, such as 0.1."
            )
        if self.holdout and self.eval_data is not None:
            raise UsageError("--holdout and --eval-data both say what to evaluate on; drop one.")
        if self.holdout and self.streaming:
            raise UsageError("--holdout needs all the records at once, which --streaming avoids; give --eval-data.")
        if self.lora_rank is None and (self.lora_alpha is not None or self.lora_targets is not None):
            raise UsageError("--lora-alpha and --lora-targets have no effect without LoRA; add --lora-rank 8.")
        if self.lora_alpha is not None and not 0 < self.lora_alpha < math.inf:
            raise UsageError(f"--lora-alpha {self.lora_alpha} is not a positive number; use twice the rank.")
        # Now, on all ranks at once. Otherwise the others would begin these imports only when prepare() has ended.
        with suppress(ImportError):  # `Repository` names what is missing
            importlib.import_module("transformers.modeling_layers")

    @property
    def hpcddp_optimizer(self) -> tuple[str, float]:
        """The optimizer and the rate to use where --optimizer and --lr are not given."""
        return "adamw", 2e-5 if self.lora_rank is None and not self.from_scratch else 2e-4

    def prepare(self) -> None:
        """Downloads the model, fills the cache of tokens, and says how the data was understood."""
        if self.from_scratch and self.lora_rank:
            raise UsageError("--lora-rank would freeze the random weights of --from-scratch; drop one.")
        needs_tokenizer = not all(map(corpus.is_shard, self._files))
        self.repository.fetch(CONFIG_FILES + TOKENIZER_FILES)
        training, held_out = self._load_rows(recheck=True)
        first = self.stream(0, 1).first_record() if training is None else training.records(0)[0]
        if first is None:
            raise UsageError(f"{self.data} holds nothing to learn; give --data files that are not empty.")
        if not self.from_scratch:  # last, so that a bad record is reported before a long download
            self.repository.fetch(CONFIG_FILES + WEIGHT_FILES)
            self.repository.weights_folder()
        if training is not None:
            corpus.report_store(str(self.data), training.store, self.row_length)
        if held_out is not None and self.eval_data is not None:
            corpus.report_store(self.eval_data, held_out.store, self.row_length)
        for label, rows in (("training", training), ("held out", held_out)):
            if rows is not None:
                corpus.report_rows(label, rows)
        decode = self.tokenizer.decode if needs_tokenizer else lambda tokens: " ".join(map(str, tokens))
        log.info(f"the first record, with [[trained tokens]] marked: {corpus.marked_tokens(*first, decode)}")

    def model(self) -> nn.Module:
        model = build_model(self.repository, self.config, self.from_scratch)
        if self.lora_rank is None:
            return model
        return add_lora(model, self.repository, self.lora_rank, self.lora_alpha, self.lora_targets)

    def dataset(self) -> TokenRows | None:
        """None with --streaming, so that `stream` is used."""
        return self._rows[0]

    def stream(self, index: int, count: int) -> TokenStream:
        return TokenStream(self._corpus(recheck=False), find_files(str(self.data), "--data"), index, count)

    def eval_dataset(self) -> TokenRows | None:
        return self._rows[1]

    def loss(self, output: Any, target: Tensor) -> tuple[Tensor, Tensor]:
        if output.logits is None:  # the shortcut has computed it
            return output.loss, (target != IGNORED).sum()
        total = nn.functional.cross_entropy(output.logits.flatten(0, 1).float(), target.flatten(), reduction="sum")
        return total, (target != IGNORED).sum()

    def hpcddp_tune(self, engine: Engine) -> None:
        """Spare the engine what work it can be spared. Every rank must call it, before the first batch is read."""
        if not callable(getattr(self, "optimizer", None)):
            fuse_optimizer(engine)
        if any(getattr(type(self), name, None) is not getattr(Llm, name, None) for name in _SHORTCUT_NEEDS):
            return
        windows = record_masks(self.config, self.row_length).windows
        shortcut = engine.parallel.shortcut = add_shortcut(engine.parallel, self._trial, windows, self.row_length)
        if self._masks is not None:
            self._masks.needed = not (shortcut is not None and shortcut.joins and self._trial.finds_records)

    def derived_metrics(self, evaluation: dict[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(evaluation["loss"], 700))}  # a float ends at about e ** 709

    @property
    def tokens_per_sample(self) -> float | None:
        """On average, and without the padding. It is not known for a stream."""
        rows = self.dataset()
        return None if rows is None else rows.summary["tokens"] / len(rows)

    @cached_property
    def hpcddp_holdout(self) -> Holdout:
        """Which records are held out, as checkpoints record it."""
        return Holdout()

    @cached_property
    def repository(self) -> Repository:
        """The base model's files."""
        return Repository(self.base_model, self.revision)

    @cached_property
    def config(self) -> Any:
        """The base model's configuration, with `use_cache` off."""
        return self.repository.config(self.attention)

    @cached_property
    def tokenizer(self) -> Any:
        """The base model's tokenizer, with the chat template that training uses."""
        tokenizer = self.repository.tokenizer()
        if self.chat_template is not None:
            try:
                tokenizer.chat_template = Path(self.chat_template).read_text("utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                raise UsageError(f"cannot read --chat-template: {error}. Give a Jinja file in UTF-8.") from None
        return tokenizer

    @cached_property
    def row_length(self) -> int:
        """`--context`, or its default for this model."""
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if not limit or limit < 0:
            return self.context or DEFAULT_CONTEXT
        if self.context is not None and self.context > limit:
            raise UsageError(
                f"--context {self.context} is more than the {limit:,} positions of {self.base_model}; use --context "
                f"{limit} or less."
            )
        return self.context or min(DEFAULT_CONTEXT, int(limit))

    @cached_property
    def _files(self) -> list[Path]:
        if self.data is None:
            raise UsageError("the workload llm needs --data (files, folders or patterns, with commas); add it.")
        held_out = [] if self.eval_data is None else find_files(self.eval_data, "--eval-data")
        return find_files(self.data, "--data") + held_out

    @cached_property
    def _rows(self) -> tuple[TokenRows | None, TokenRows | None]:
        return self._load_rows(recheck=False)

    def _load_rows(self, recheck: bool) -> tuple[TokenRows | None, TokenRows | None]:
        if not self.streaming:
            return self._corpus(recheck).load(str(self.data), self.eval_data, self.holdout)
        return None, None if self.eval_data is None else self._corpus(recheck).load_held_out(self.eval_data)

    @property
    def _packed(self) -> bool:
        return corpus.has_records(self._files) and self.pack

    @cached_property
    def _trial(self) -> Trial:
        return try_family(self.config, self.row_length, self.attention)

    @cached_property
    def _masks(self) -> RowMasks | None:
        return choose_masks(self.config, self.base_model, self.row_length, self._packed, self._trial)

    def _corpus(self, recheck: bool) -> corpus.Corpus:
        template = [] if self.chat_template is None else [Path(self.chat_template)]
        return corpus.Corpus(
            name=self.base_model,
            tokenizer=lambda: self.tokenizer,
            tokenizer_files=lambda: self.repository.tokenizer_files() + template,
            vocabulary=self.config.get_text_config().vocab_size,
            context=self.row_length,
            token_dtype=self.token_dtype,
            pack=self._packed,
            masks=self._masks,
            recheck=recheck,
            holdout=self.hpcddp_holdout,
        )
