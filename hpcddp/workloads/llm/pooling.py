"""Lets a stock sequence classifier score rows that hold several records.

Called with `position_ids`, such a model then gives logits for every token, as a language model does, so that shapes
stay fixed. Those at a sequence's last token are what the stock model gives for that sequence alone.
"""

import copy
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from hpcddp.workloads.llm.attention import RecordMasks, as_added_mask
from hpcddp.workloads.llm.heads import is_encoder


def read_rows(model: Any, apart: int | None = None, pad_token_id: int | None = None) -> None:
    """Changes the model's forward(). With `apart`, each row has that many sequences, which the model gets one by one.

    That serves every family. Without it, `scoring_trial` must have shown that this family's records can share a row.
    """
    read = partial(_packed, _encode if is_encoder(model.config) else _decode)
    if apart is not None:
        read = partial(_apart, apart)
    model.forward = MethodType(partial(_forward, read), model)
    if pad_token_id is not None:
        model.config.get_text_config().pad_token_id = pad_token_id


def reads_rows(module: object) -> bool:
    """Whether its forward() is the one that `read_rows` gives."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    return getattr(function, "func", None) is _forward


def head_layers(model: Any) -> list[Callable[[Tensor], Tensor]]:
    """What the stock model applies to its pooled state, in that order."""
    if hasattr(model, "pre_classifier"):  # DistilBERT makes its activation in forward()
        return [model.pre_classifier, torch.relu, model.dropout, model.classifier]
    body = model.base_model
    pooler = [child for name, child in body.named_children() if name.startswith("pooler")]
    return pooler + [child for child in model.children() if child is not body]


def _forward(read: Any, model: Any, *args: Any, **inputs: Any) -> Any:
    from transformers.modeling_outputs import SequenceClassifierOutput

    if inputs.get("position_ids") is None:
        return type(model).forward(model, *args, **inputs)
    given = {name: value for name, value in inputs.items() if value is not None}  # peft names every argument
    return SequenceClassifierOutput(logits=read(model, given))


def _packed(pool: Any, model: Any, inputs: dict[str, Any]) -> Tensor:
    pooled = pool(model, inputs)
    value: Tensor = pooled.flatten(0, 1).unsqueeze(1)  # texts of one token, of which a head may take the first
    for layer in head_layers(model):
        value = layer(value)
    return value.reshape(*pooled.shape[:2], -1)


def _decode(model: Any, inputs: dict[str, Any]) -> Tensor:
    """A decoder's states need no pooling, since a record's last token has seen all of it."""
    masks = RecordMasks.of(model.config, inputs["position_ids"].shape[1])
    hidden: Tensor = model.base_model(**masks.added_to(inputs))[0]
    return hidden


def _encode(model: Any, inputs: dict[str, Any]) -> Tensor:
    """For each token, the pooled state of its record."""
    positions, config = inputs["position_ids"], model.config
    index = torch.arange(positions.shape[1], device=positions.device)
    first = index - positions
    together = first[:, :, None] == first[:, None, :]
    masks: Any = as_added_mask(~together)
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        far = (index[:, None] - index).abs() > config.sliding_window
        masks = {"full_attention": masks, "sliding_attention": as_added_mask(~together | far)}
    if (padding := padding_position(model)) is not None:
        counted = (inputs["input_ids"] != padding).long()
        before = counted.cumsum(1) - counted
        positions = padding + counted * (before - before.gather(1, first) + 1)
    hidden: Tensor = model.base_model(**inputs | {"position_ids": positions, "attention_mask": masks})[0]
    if getattr(config, "classifier_pooling", None) == "mean":
        return together.to(hidden.dtype) @ hidden / together.sum(2, keepdim=True)
    return hidden.gather(1, first[:, :, None].expand_as(hidden))


def padding_position(model: Any) -> int | None:
    """RoBERTa and its kin give padding the position of its token's id, and count the other tokens from the next."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    return getattr(table, "padding_idx", None)


def unused_positions(config: Any) -> int:
    """How many of `max_position_embeddings` no token of a text can have."""
    from transformers import AutoModel

    if not is_encoder(config):
        return 0
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        padding = padding_position(AutoModel.from_config(copy.deepcopy(config), trust_remote_code=False))
    return 0 if padding is None else padding + 1


def _apart(count: int, model: Any, inputs: dict[str, Any]) -> Tensor:
    """Makes a padded batch of the rows' sequences, as a tokenizer would."""
    positions, pad = inputs["position_ids"], model.config.get_text_config().pad_token_id
    rows, length = len(positions), positions.shape[1] // count
    index, sequence = torch.arange(length, device=positions.device), (positions == 0).cumsum(1) - 1
    lengths = (sequence[:, None] == torch.arange(count, device=index.device)[:, None]).sum(2, keepdim=True)
    places, real = (lengths.cumsum(1) - lengths + index).clamp(max=positions.shape[1] - 1), index < lengths
    batch = {"attention_mask": real.long().flatten(0, 1)}
    for name, filler in (("input_ids", pad or 0), ("token_type_ids", 0)):
        if name in inputs:
            batch[name] = inputs[name].gather(1, places.flatten(1)).masked_fill(~real.flatten(1), filler)
    batch = {name: value.view(-1, length) for name, value in batch.items()}
    logits: Tensor = type(model).forward(model, **batch).logits.view(rows, count, -1)
    return logits.gather(1, sequence.clamp(max=count - 1)[:, :, None].expand(-1, -1, logits.shape[2]))
