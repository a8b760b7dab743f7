"""What makes a base model a classifier or a reward model: its labels, its configuration, and its head's modules."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from hpcddp.parallel.blocks import count_parameters

T = TypeVar("T")
ADAPTERS_CONFIG = "classifier_config.json"  # in place of config.json, in the export of an adapter
_MARK = "hpcddp_scores"  # the attribute of a configuration that `Scorer.configure` has made


@dataclass(frozen=True)
class Scorer:
    """A model that gives each text some numbers, in place of next tokens. A run's files record these fields."""

    labels: list[str]  # of its outputs, in their order; a model with one output gives a number
    pad_token_id: int | None
    end_token_id: int | None = None  # that training has added to each text, and the base model's tokenizer does not

    def settings(self) -> dict[str, Any]:
        """The entries of config.json that transformers and its pipelines read."""
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {name: number for number, name in enumerate(self.labels)},
            "problem_type": "regression" if len(self.labels) == 1 else "single_label_classification",
        }

    def configure(self, config: Any) -> Any:
        """A copy of the base model's configuration, of which `auto_class` makes a model with this head."""
        config = copy.deepcopy(config)  # it gets no padding token, whose row would then not be trained
        for part in (config, config.get_text_config()):
            part.update(self.settings() | {_MARK: True})
        return config


def scores_text(config: Any) -> bool:
    """Whether this configuration is a `Scorer`'s."""
    return bool(getattr(config, _MARK, False))


def without_head(config: Any) -> Any:
    """A copy of a configuration, of which the causal model is built."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop(_MARK, None)
    return config


def is_encoder(config: Any) -> bool:
    """Whether each token sees the whole text, as in BERT."""
    import transformers

    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder


def head_paths(model: Any) -> list[str]:
    """The modules with weights that turn a text's pooled state into its scores. A causal model has none."""
    if not scores_text(model.config):
        return []
    body = model.base_model
    pooler = [f"{model.base_model_prefix}.pooler"] if isinstance(getattr(body, "pooler", None), nn.Module) else []
    return pooler + [name for name, child in model.named_children() if child is not body and count_parameters(child)]


def in_head(model: Any, by_key: Mapping[str, T]) -> dict[str, T]:
    """The entries whose keys, which are as in the model's `state_dict()`, lie in one of `head_paths`."""
    prefixes = tuple(f"{path}." for path in head_paths(model))
    return {key: value for key, value in by_key.items() if key.startswith(prefixes)}
