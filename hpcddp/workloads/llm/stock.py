"""Builds the class of transformers that trains a configuration, without the towers that it has for images or sound.

Where a family offers its text model as a causal class of its own, that one is built. Otherwise the published class is,
and loses its towers. An export takes them from the base model's files in both cases.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hpcddp.errors import UsageError
from hpcddp.workloads.llm.heads import scores_text


def auto_class(config: Any) -> Any:
    """The auto class that builds the model to train, or None if the configuration is of no model that writes text."""
    import transformers

    if scores_text(config):
        return transformers.AutoModelForSequenceClassification
    if config.is_encoder_decoder:
        return None
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.AutoModelForMultimodalLM
    return None


def from_config(config: Any, dtype: torch.dtype = torch.float32, towers: bool = False) -> Any:
    """A model with random weights, on the default device. No memory is spent on a tower, unless it is wanted."""
    loader, config = auto_class(config), copy.deepcopy(config)
    if towers or not has_towers(config):
        return loader.from_config(config, dtype=dtype, trust_remote_code=False)
    with torch.device("meta"):
        model = without_towers(loader.from_config(config, dtype=dtype, trust_remote_code=False))
    if torch.get_default_device().type == "meta":
        return model
    if not has_towers(model.config):  # the family has a class for the text model alone
        return loader.from_config(config, dtype=dtype, trust_remote_code=False)
    body, head = body_of(model), output_layer(model)
    new_head = nn.Linear(head.in_features, head.out_features, head.bias is not None, dtype=dtype)
    made = {body: type(body)._from_config(body.config, dtype=dtype), head: new_head}  # noqa: SLF001
    for path, module in list(model.named_modules()):
        if module in made:
            model.set_submodule(path, made[module])
        elif _embeds_tokens(module):
            model.set_submodule(path, type(module)(module.config, body.config))
    made[body]._init_weights(new_head)  # noqa: SLF001
    model.tie_weights()
    return without_towers(model)


def has_towers(config: Any) -> bool:
    """Whether the configuration describes more than a text model."""
    return config.get_text_config() is not config


def body_of(model: Any) -> Any:
    """The part of a stock model that turns tokens into hidden states."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    body = next(child for child in model.children() if embeddings in child.modules())
    while head in body.modules() or (hasattr(body, "config") and has_towers(body.config)):
        inner = next(child for child in body.children() if embeddings in child.modules())
        if not hasattr(inner, "config"):
            break
        body = inner
    return body


class _NeedsTower(UsageError, AttributeError):
    pass


class _Absent:
    """Stands where a tower was. Some models ask for its device or its dtype even when they are given only text."""

    def __init__(self, body: Any, path: str) -> None:
        self._body, self._path = body, path

    def __getattr__(self, name: str) -> Any:
        if name in ("device", "dtype"):
            return getattr(self._body, name)
        if name.startswith("_"):
            raise AttributeError(name)
        return self()

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise _NeedsTower(
            f"the model uses its {self._path}, which is not loaded for training on text. Use another model, or a "
            "subclass of hpcddp.Llm whose model() loads the whole."
        )


def without_towers(model: Any) -> Any:
    """Removes all that lies beside the text model and the output layer, in place. The rest keeps its names."""
    for path in tower_paths(model):
        owner, _, name = path.rpartition(".")
        delattr(model.get_submodule(owner), name)
        setattr(model.get_submodule(owner), name, _Absent(body_of(model), path))
    for module in filter(_embeds_tokens, model.modules()):
        module.requires_grad_(False)
    return model


def tower_paths(model: Any) -> list[str]:
    """The modules and weights of a stock model that only images and sound need."""
    if not has_towers(model.config):
        return []
    kept = {body_of(model), output_layer(model), *filter(_embeds_tokens, model.modules())}
    around = {module: path for path, module in model.named_modules() if not kept.isdisjoint(module.modules())}
    return [
        f"{path}.{name}".lstrip(".")
        for parent, path in around.items()
        if parent not in kept
        for name, member in [*parent.named_children(), *parent.named_parameters(recurse=False)]
        if member not in around
    ]


def in_towers(config: Any, keys: Iterable[str]) -> list[str]:
    """Those keys of a model's tensors, with or without adapters, that belong to what `without_towers` removes."""
    with torch.device("meta"):
        paths = tower_paths(from_config(config, towers=True)) if has_towers(config) else []
    return [key for key in keys if any(f".{path}." in f".{key}." for path in paths)]


def output_layer(model: Any) -> Any:
    """The layer that turns a decoder's hidden states into logits or scores."""
    return model.score if scores_text(model.config) else model.get_output_embeddings()


def _embeds_tokens(module: object) -> bool:
    """Whether a tower's part has rows for some ids of the vocabulary, so that text passes through it (Gemma 3n)."""
    return hasattr(module, "vocab_offset")


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps transformers from logging warnings."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
