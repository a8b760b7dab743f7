"""Finds the layers that the plans of transformers leave out or split in ways of their own."""

from typing import Any

from torch import nn

# A module gets a table's styles if its linear layers are exactly those of the table.
_COMMON = (
    {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"},
    {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"},
)
_FROM_LATENT = {"kv_a_proj_with_mqa": "mla_kv_a_proj", "kv_b_proj": "colwise", "o_proj": "rowwise"}
_LATENT = (_FROM_LATENT | {"q_proj": "colwise"}, _FROM_LATENT | {"q_a_proj": "replicate", "q_b_proj": "colwise"})
_GATES = dict.fromkeys(("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), "colwise")
_DELTA = (_GATES | {"out_proj": "rowwise"}, {"in_proj_qkvz": "colwise", "in_proj_ba": "colwise", "out_proj": "rowwise"})
_DELTA_PARTS = ("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim", "conv1d")


def known_styles(model: nn.Module, common: bool) -> dict[str, str]:
    """By path: for latent attention and gated delta nets, and with `common` for the layers of most other decoders.

    The names alone prove nothing, so `verify_plan` decides whether the split is right.
    """
    styles: dict[str, str] = {}
    for path, module in model.named_modules():
        tables = _DELTA if is_delta_net(module) else (*_LATENT, *_COMMON * common)
        for table in (table for table in tables if _linear_names(module) == table.keys()):
            styles |= {f"{path}.{name}": style for name, style in table.items()}
    return styles


def is_delta_net(module: Any) -> bool:
    """Whether it is the recurrent layer of Qwen3.5 or Qwen3-Next, whose heads work apart as attention's do."""
    laid_out = all(hasattr(module, name) for name in _DELTA_PARTS)
    return laid_out and any(_linear_names(module) == table.keys() for table in _DELTA) and module.out_proj.bias is None


def _linear_names(module: nn.Module) -> set[str]:
    return {name for name, each in module.named_children() if isinstance(getattr(each, "base_layer", each), nn.Linear)}
