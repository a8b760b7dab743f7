"""Counts the floating-point operations that training on a row needs, from shapes and records on the host.

Only products count, and only those that the result needs: no padding, recomputation or masked part of attention.
"""

from collections.abc import Iterable
from os.path import commonprefix
from typing import Any

import numpy as np
from torch import nn

from hpcddp.data.packing import Rows
from hpcddp.data.token_rows import Record
from hpcddp.parallel.routers import find_routers
from hpcddp.workloads.llm.heads import is_encoder, scores_text

_SAMPLED_ROWS = 512


def flops_per_row(model: Any, rows: Rows, shares_prompts: bool = False) -> float:
    """The mean over rows from all over the data. `model` is a transformers model, which needs no weights."""
    config = model.config.get_text_config()
    head = nn.Identity() if scores_text(model.config) else model.get_output_embeddings()  # a score costs too little
    in_head = set(head.modules())
    per_token = _products((layer for layer in model.get_decoder().modules() if layer not in in_head), _active(model))
    per_target = _products(head.modules(), {})
    indices = np.unique(np.linspace(0, len(rows) - 1, _SAMPLED_ROWS).round().astype(int))
    records = [record for index in indices for record in rows.records(index)]
    lengths = np.array([len(tokens) for tokens, _ in records], float)
    targets = sum(int(trained[1:].sum()) for _, trained in records)
    pairs = zip(records[::2], records[1::2]) if shares_prompts else ()
    twice = np.array([_prompt_length(*pair) for pair in pairs], float)
    total = per_token * (lengths.sum() - twice.sum()) + per_target * targets
    return float(total + _attention(config, lengths) - _attention(config, twice)) / len(indices)


def _prompt_length(chosen: Record, rejected: Record) -> int:
    """The tokens that both sides begin with, up to the one from which a trained token is predicted."""
    same = len(commonprefix([chosen[0].tolist(), rejected[0][:-1].tolist()]))
    return min(same, int(rejected[1].argmax()) - 1) if rejected[1].any() else same


def _active(model: Any) -> dict[nn.Module, float]:
    """For the modules that hold routed experts or their adapters, the share of the weights that one token meets."""
    picks = next((router.picks for router in find_routers(model)), None)
    shares: dict[nn.Module, float] = {}
    for path, module in model.named_modules() if picks else ():
        base = module.get_base_layer() if hasattr(type(module), "get_base_layer") else module
        stacks = [weight for weight in base.parameters(recurse=False) if weight.dim() == 3]
        if stacks and type(base).__name__.endswith("Experts") and "shared" not in path:
            shares |= dict.fromkeys(module.modules(), min(1.0, (picks or 0) / len(stacks[0])))
    return shares


def _products(layers: Iterable[nn.Module], active: dict[nn.Module, float]) -> float:
    """For one token: a weight costs 2 forward, 2 for the input's gradient, and 2 for its own unless it is frozen."""
    total = 0.0
    for layer in layers:
        if isinstance(layer, nn.Embedding):  # a look-up is no product
            continue
        for name, weight in layer.named_parameters(recurse=False):
            if weight.dim() > 1 and not name.endswith("bias"):
                total += weight.numel() * active.get(layer, 1.0) * (6 if weight.requires_grad else 4)
    return total


def _attention(config: Any, lengths: np.ndarray) -> float:
    """For records of these lengths, in which a token sees those before it, or in an encoder all, up to a window."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * getattr(config, "num_hidden_layers", 0)
    total = 0.0
    for number, kind in enumerate(kinds):
        own = config.per_layer_config[number] if getattr(config, "is_heterogeneous", False) else config
        heads = getattr(own, "num_attention_heads", None)
        if not heads:
            continue
        size = getattr(own, "head_dim", None) or own.hidden_size // heads
        # Two products, for the scores and the values, and twice as many in backward.
        per_pair = 6 * heads * (getattr(own, "qk_head_dim", size) + getattr(own, "v_head_dim", size))
        reaches = {"full_attention": np.inf, "sliding_attention": getattr(own, "sliding_window", None) or np.inf}
        if kind == "chunked_attention":
            chunks, rest = np.divmod(lengths, own.attention_chunk_size)
            earlier = (chunks * own.attention_chunk_size * (own.attention_chunk_size + 1) + rest * (rest + 1)).sum() / 2
        else:
            seen = np.minimum(lengths, reaches.get(kind, 0))
            earlier = (seen * (seen + 1) / 2 + (lengths - seen) * seen).sum()
        total += per_pair * (2 * earlier - lengths.sum() if is_encoder(config) else earlier)
    return float(total)
