"""The `llm` workload's options, and what follows from them and the base model's configuration."""

import importlib
import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from hpcddp.corpus.records import OF_PAIRS, SCORED, ObjectiveName
from hpcddp.errors import UsageError
from hpcddp.workloads.llm.heads import is_encoder
from hpcddp.workloads.llm.pooling import unused_positions
from hpcddp.workloads.llm.repository import Repository

DEFAULT_CONTEXT = 1024
DEFAULT_BETA = 0.1


def _option(text: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": text})


def without_dropout(config: Any) -> Any:
    """Sets each of a configuration's rates of dropout to 0."""
    for part in (config, config.get_text_config()):
        rates = [name for name, value in vars(part).items() if isinstance(value, float) and "drop" in name]
        part.update(dict.fromkeys(rates, 0.0))
    return config


@dataclass
class LlmOptions:
    """The fields of `Llm`, each of which is a flag."""

    base_model: str = field(metadata={"help": "a model's name on the Hugging Face Hub, or its folder"})
    data: str | None = _option("files, folders, quoted patterns or hf://NAME[:CONFIG][:SPLIT], with commas")
    eval_data: str | None = _option("held-out files, in place of a part of --data")
    holdout: float | None = _option("fraction of the records held out, 0 for none; if unset, 0.05 up to 1,000")
    context: int | None = _option(
        "tokens in a sample, or in each side of a pair, to which a longer one is cut; if unset, 1024 or the "
        "model's limit"
    )
    pack: bool = _option("fill each sample with several records, which never attend to each other", True)
    from_scratch: bool = _option("take the model's shape and tokenizer, and start from random weights", False)
    lora_rank: int | None = _option("train LoRA adapters of this rank, and freeze the rest")
    lora_alpha: float | None = _option("the adapters are scaled by this over their rank; if unset, twice the rank")
    lora_targets: str | None = _option(
        "layers to adapt, with commas, or peft for peft's choice; if unset, the blocks' linear layers but routers"
    )
    revision: str | None = _option(
        "the branch, tag or commit of a model on the Hub; a branch can move, so give a long run a commit"
    )
    chat_template: str | None = _option("a Jinja file, in place of the model's chat template")
    attention: Literal["sdpa", "eager"] | None = _option("transformers' attention, in place of the device's own kernel")
    token_dtype: Literal["uint16", "uint32", "int64"] | None = _option(
        "of raw .bin files; if unset, the smallest that holds the vocabulary"
    )
    streaming: bool = _option(
        "tokenize --data while training and keep no cache; every rank reads the files in order, and records are "
        "shuffled in blocks of 1,024; it takes no --mix, and evaluates only --eval-data",
        False,
    )
    columns: str | None = _option(
        "other names for the columns: instruction=question,output=answer makes chats, "
        "prompt=question,completion=answer leaves bare text, text=text chooses a form, and NAME= ignores a column"
    )
    mix: str | None = _option(
        "the shares of the entries of --data, by tokens, such as 3,1; an epoch has every record at least once, and "
        "repeats those of an entry that falls short"
    )
    add_tokens: str | None = _option(
        "new special tokens, with commas; their rows start as the mean of the others, and are trained even under LoRA"
    )
    objective: ObjectiveName = _option(
        "learn the records, prefer the chosen answers, score them, or give labels", "sft"
    )
    beta: float | None = _option("for dpo: the higher, the nearer the model stays to its start; if unset, 0.1")
    router_loss: float | None = _option(
        "the weight of a mixture of experts' balance loss; if unset, the model's own, and none under reward or classify"
    )

    hpcddp_transformer = True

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
        if self.objective == "dpo" and self.beta is None:
            self.beta = DEFAULT_BETA
        if self.beta is not None and self.objective != "dpo" and type(self).beta is None:  # a subclass may have its own
            raise UsageError(f"--beta has no effect under --objective {self.objective}; add --objective dpo.")
        if self.beta is not None and self.objective == "dpo" and not 0 < self.beta < math.inf:
            raise UsageError(f"--beta {self.beta} is not a positive number; use about {DEFAULT_BETA}.")
        if self.streaming and self.objective != "sft":
            raise UsageError(f"--streaming is for --objective sft, and not for {self.objective}; drop it.")
        if self.router_loss is not None and not 0 <= self.router_loss < math.inf:
            raise UsageError(f"--router-loss {self.router_loss} is not a weight; use 0 for none, or about 0.001.")
        # Now, on all ranks at once. Otherwise the others would begin these imports only when prepare() has ended.
        with suppress(ImportError):  # `Repository` names what is missing
            importlib.import_module("transformers.modeling_layers")

    def hpcddp_defaults(self, steps: int | None) -> dict[str, Any]:
        """The values for the options of `train` that the command leaves open. `steps` is its --steps."""
        own_stream = not getattr(self, "stream", LlmOptions).__module__.startswith("hpcddp.")
        whole, adapted = (1e-6, 1e-5) if self.objective == "dpo" else (2e-5, 2e-4)
        return {
            "epochs": 1.0,
            "optimizer": "adamw",
            "lr": whole if self.lora_rank is None and not self.from_scratch else adapted,
            "weight_decay": 0.0,
            "clip_norm": 1.0,
            # A stream's length is not known before it ends.
            "schedule": "constant" if steps is None and (self.streaming or own_stream) else "linear",
            "precision": "bf16",
        }

    @cached_property
    def hpcddp_resumed(self) -> dict[str, Any]:
        """The manifest of the checkpoint that the run resumes from. It is empty for a new run."""
        return {}

    @cached_property
    def hpcddp_source(self) -> dict[str, Any]:
        """What `describe_source` found out about the weights of --init-from or `evaluate`. It is empty without any."""
        return {}

    @cached_property
    def repository(self) -> Repository:
        """The base model's files."""
        return Repository(self.base_model, self.revision)

    @cached_property
    def config(self) -> Any:
        """The base model's configuration, with `use_cache` off. Pairs are compared without dropout."""
        config = self.repository.config(self.attention)
        return without_dropout(config) if self.reads_pairs else config

    @property
    def reads_pairs(self) -> bool:
        """Whether each record is a chosen and a rejected sequence."""
        return self.objective in OF_PAIRS

    @property
    def gives_scores(self) -> bool:
        """Whether the model is a classifier or a reward model."""
        return self.objective in SCORED

    def check_objective(self) -> None:
        """Refuses a base model that cannot be trained for it."""
        from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

        kind = f"{self.base_model} ({self.config.model_type})"
        if not self.gives_scores and is_encoder(self.config):
            raise UsageError(
                f"{kind} is an encoder, which attends to later tokens and so cannot learn to write them under "
                f"--objective {self.objective}; use --objective classify or reward, or a causal language model."
            )
        if self.gives_scores and type(self.config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise UsageError(
                f"transformers has no class for sequence classification with {kind}, which --objective "
                f"{self.objective} exports; give --base-model a model of another family."
            )

    @property
    def row_length(self) -> int:
        """The tokens of a sample, which has room for both sides of any pair."""
        return self.longest_sequence * (2 if self.reads_pairs else 1)

    @cached_property
    def longest_sequence(self) -> int:
        """`--context`, or its default for this model."""
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if not limit or limit < 0:
            return self.context or DEFAULT_CONTEXT
        limit -= unused_positions(self.config)
        if self.context is not None and self.context > limit:
            raise UsageError(
                f"--context {self.context} is more than the {limit:,} positions of {self.base_model}; use --context "
                f"{limit} or less."
            )
        return self.context or min(DEFAULT_CONTEXT, int(limit))
