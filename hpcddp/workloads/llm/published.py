"""The class that a model's config.json names, where training uses only its text model. Servers load that class."""

import copy
from typing import Any

import torch

from hpcddp.workloads.llm.adapters import PREFIX
from hpcddp.workloads.llm.embeddings import token_layers
from hpcddp.workloads.llm.heads import scores_text
from hpcddp.workloads.llm.stock import from_config, has_towers


def published_outline(config: Any, model: Any) -> tuple[Any, dict[str, str]]:
    """That class on the meta device, and its paths for those of the text `model`. None if it has no towers."""
    import transformers

    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if not has_towers(config):
        return None, {}
    if type(model.config) is type(config):
        with torch.device("meta"):
            return from_config(config, towers=True), {}
    if scores_text(config) or kind is None or kind.config_class is not type(config):
        return None, {}
    with torch.device("meta"):
        whole = kind(copy.deepcopy(config))
    (embedding, head), (its_embedding, its_head) = token_layers(model), token_layers(whole)
    return whole, {head: its_head, embedding.rpartition(".")[0]: its_embedding.rpartition(".")[0]}


def renamed(key: str, paths: dict[str, str]) -> str:
    """A key of a peft model around the text model, as one around the published class has it."""
    for own, published in paths.items():
        if key.startswith(f"{PREFIX}{own}."):
            return PREFIX + published + key.removeprefix(PREFIX + own)
    return key
