"""A copy of a model that is small enough to try things on."""

import copy
from typing import Any

import torch

from hpcddp.workloads.llm.apart import keep_records_apart
from hpcddp.workloads.llm.stock import from_config

_VOCABULARY = 64
_MOST_PARAMETERS = 200_000_000
_HEADS = ("num_attention_heads", "num_key_value_heads")
_INNER_SIZES = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "dff", "intermediate_size_mlp", "_rank")
_RECURRENT = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}


class NoCopy(Exception):
    """No small model of this family runs."""


def narrow_copy(config: Any, window: int) -> Any:
    """Every layer of the model, with random weights and as few of them as its family allows."""
    cause = "it is too large"
    for narrowness in ("heads and their size", "heads", "neither"):
        try:
            narrow = _narrowed(config, window, narrowness)
            with torch.device("meta"):
                outline = from_config(narrow)
            if outline.num_parameters() > _MOST_PARAMETERS:
                continue
            model = keep_records_apart(from_config(narrow))
            _run_both_ways(model.eval().requires_grad_(False))
            return model
        except Exception as error:  # families tie their sizes together in too many ways to foresee
            cause = str(error).strip().partition("\n")[0]
    raise NoCopy(cause)


def _narrowed(config: Any, window: int, narrowness: str) -> Any:
    narrow = copy.deepcopy(config)
    text = narrow.get_text_config()
    if varying := getattr(
        text, "per_layer_attributes", None
    ):  # such as Gemma 4's heads; they can be read only by layer
        layers, text.per_layer_config = list(text.per_layer_config), None
    sizes = {name: 32 for name in vars(text) if name.endswith(_INNER_SIZES)}
    sizes |= {"vocab_size": _VOCABULARY, "vocab_size_per_layer_input": _VOCABULARY}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "sliding_window": window}
    sizes |= {"attention_chunk_size": window, "floor_scale": 4, "hidden_size_per_layer_input": 8}
    if narrowness != "neither":
        head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        head = head if narrowness == "heads" else 16
        sizes |= dict.fromkeys(_HEADS, 2) | {"head_dim": head, "hidden_size": 2 * head, "rotary_dim": 8}
        sizes |= _RECURRENT
        if hasattr(text, "qk_rope_head_dim"):  # latent attention, where head_dim is only the rotary part
            del sizes["head_dim"]
    for name, size in sizes.items():
        current = getattr(text, name, None)
        derived = isinstance(getattr(type(text), name, None), property)
        if isinstance(current, int) and current and not derived:
            setattr(text, name, size)
    if varying:
        kept = {*varying, "skip"} - sizes.keys()
        text.per_layer_config = {at: {name: getattr(each, name) for name in kept} for at, each in enumerate(layers)}
    return narrow


def _run_both_ways(model: Any) -> None:
    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(_with_gradient):
        model(input_ids=torch.arange(17, 27)[None]).logits.sum().backward()


def _with_gradient(module: object, arguments: object, embedded: torch.Tensor) -> torch.Tensor:
    return embedded + torch.zeros_like(embedded, requires_grad=True)
