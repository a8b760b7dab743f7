"""LoRA around a model, and its saved tensors with or without the adapters. peft does the arithmetic."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpcddp.compat import plain_name
from hpcddp.config.options import parse_patterns
from hpcddp.storage.weights import LazyTensor
from hpcddp.workloads.llm.embeddings import token_layers
from hpcddp.workloads.llm.file_names import Tensors
from hpcddp.workloads.llm.heads import head_paths
from hpcddp.workloads.llm.lora_targets import linear_layers

# Keys of peft's configuration, as a run's record and an adapter_config.json have them.
Settings = dict[str, Any]
SCALE = ("r", "lora_alpha", "use_rslora")
TARGETS = (
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "rank_pattern",
    "alpha_pattern",
    "trainable_token_indices",
)
PREFIX = "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta.default"


def add_lora(model: Any, settings: Settings) -> Any:
    """Freeze `model`, all but a classifier's head, and wrap it. Settings without targets leave the choice to peft."""
    import peft

    if not settings.get("target_modules") and not settings.get("target_parameters"):
        choices = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        settings = settings | {"target_modules": choices.get(model.config.model_type, "all-linear")}
    transposed = any(not isinstance(layer, torch.nn.Linear) for layer in linear_layers(model).values())
    head = {path: model.get_submodule(path) for path in head_paths(model)}
    task = {"task_type": "SEQ_CLS", "modules_to_save": list(head)} if head else {"task_type": "CAUSAL_LM"}
    config = peft.LoraConfig(fan_in_fan_out=transposed, **json.loads(json.dumps(settings | task)))
    adapted = peft.get_peft_model(model, config)
    for path, module in head.items():  # peft would train a copy of it, under other names
        model.set_submodule(path, module.float().requires_grad_())
    for module in adapted.modules():
        if isinstance(module, peft.tuners.trainable_tokens.TrainableTokensLayer):
            module.trainable_tokens_original.clear()  # only unmerging needs these, and a split model lacks their values
    return adapted.train()


def settings_in(config: Mapping[str, Any]) -> Settings:
    """What decides the adapters' places and their effect, out of peft's whole configuration, as JSON."""
    given = {key: config[key] for key in SCALE + TARGETS if config.get(key)}
    return dict(json.loads(json.dumps(given, default=sorted)))


def settings_of_run(record: Mapping[str, Any] | None, fields: Mapping[str, Any]) -> Settings | None:
    """None for a run without LoRA. A run whose record lacks them had peft's targets, and trained no rows."""
    if record and record.get("lora"):
        return dict(record["lora"])
    if not fields.get("lora_rank"):
        return None
    targets = fields.get("lora_targets")
    settings = {"r": fields["lora_rank"], "lora_alpha": fields.get("lora_alpha") or 2 * fields["lora_rank"]}
    if targets and targets != "peft":
        settings["target_modules"] = targets if targets == "all-linear" else parse_patterns(targets)
    return settings


def row_settings(model: Any, tokens: list[int]) -> Settings:
    """The settings that train these tokens' input and output rows."""
    paths = [path for path, _ in model.named_modules()]

    def shortest(path: str) -> str:  # which other classes of the family have too
        name = path.rpartition(".")[2]
        return name if sum(other.endswith(name) for other in paths) == 1 else path

    return {"trainable_token_indices": {shortest(path): tokens for path in token_layers(model)} if tokens else None}


def trained_tokens(settings: Settings) -> list[int]:
    """The tokens whose rows train beside the adapters."""
    given = settings.get("trainable_token_indices") or []
    return sorted(set().union(*given.values()) if isinstance(given, dict) else given)


def plain_key(key: str) -> str:
    """What a frozen tensor of a peft model is called without peft."""
    return ".".join(part for part in key.removeprefix(PREFIX).split(".") if part not in ("base_layer", "token_adapter"))


def is_adapter(key: str) -> bool:
    """Whether this tensor of a peft model is one that peft added."""
    return ".lora_" in key or ".trainable_tokens_delta" in key


def lora_layers(adapted: Any) -> dict[str, tuple[str, Any]]:
    """For each adapted weight's plain key, the path and the module of its adapter."""
    from peft.tuners.lora import LoraLayer

    modules = {plain_name(f"{path}.")[:-1]: each for path, each in adapted.named_modules()}
    return {
        plain_key(f"{path}.{_attribute(layer)}"): (path, layer)
        for path, layer in modules.items()
        if isinstance(layer, LoraLayer)
    }


def row_layers(adapted: Any) -> dict[str, tuple[str, list[int]]]:
    """For each table's plain key, the key of its trained rows and their tokens."""
    from peft.utils.other import TrainableTokensWrapper

    modules = {plain_name(f"{path}.")[:-1]: each for path, each in adapted.named_modules()}
    return {
        plain_key(f"{path}.weight"): (f"{path}.{ROWS}", layer.token_adapter.token_indices["default"])
        for path, layer in modules.items()
        if isinstance(layer, TrainableTokensWrapper)
    }


def with_trained_rows(adapted: Any, weights: Tensors, adapters: Tensors) -> Tensors:
    """The plain `weights`, with the rows that were trained in place of the base model's. Tied tables stay one."""
    weights, made = dict(weights), {}
    for key, (name, tokens) in row_layers(adapted).items():
        pair = weights[key], adapters[name]
        if pair not in made:
            made[pair] = LazyTensor(pair[0].shape, torch.float32, partial(_with_rows, *pair, tokens))
        weights[key] = made[pair]
    return weights


def merged(adapted: Any, weights: Tensors, adapters: Tensors) -> Tensors:
    """The plain `weights`, each of which gets its update as it is read. `adapted` is on the meta device."""
    adapted.load_state_dict({key: each.read().float() for key, each in adapters.items()}, strict=False, assign=True)
    weights = with_trained_rows(adapted, weights, adapters)
    for key, (_, layer) in lora_layers(adapted).items():
        read = partial(_updated, weights[key], layer)
        weights[key] = replace(weights[key], dtype=torch.float32, read=read, read_block=None)
    return weights


def _attribute(layer: Any) -> str:
    return getattr(layer, "parameter_name", "weight")  # experts are one parameter, not layers


def _with_rows(table: LazyTensor, rows: LazyTensor, tokens: list[int]) -> Tensor:
    return table.read().float().index_copy_(0, torch.tensor(tokens), rows.read().float())


@torch.no_grad()
def _updated(weight: LazyTensor, layer: Any) -> Tensor:
    owner, attribute, values = layer.get_base_layer(), _attribute(layer), weight.read().float()
    placeholder = getattr(owner, attribute)
    setattr(owner, attribute, torch.nn.Parameter(values))  # peft puts the update on the weight's device
    update: Tensor = layer.get_delta_weight("default")
    setattr(owner, attribute, placeholder)
    return update.add_(values)
