"""Tensor plans for the encoders of transformers, which publishes plans for its decoders only."""

from torch import nn

# For each layout of a block: the list of blocks, and the styles of a block's layers.
_PLANS = {
    "encoder.layer": {  # BERT, RoBERTa, ELECTRA and their kin
        "attention.self.query": "colwise",
        "attention.self.key": "colwise",
        "attention.self.value": "colwise",
        "attention.output.dense": "rowwise",
        "intermediate.dense": "colwise",
        "output.dense": "rowwise",
    },
    "transformer.layer": {  # DistilBERT
        "attention.q_lin": "colwise",
        "attention.k_lin": "colwise",
        "attention.v_lin": "colwise",
        "attention.out_lin": "rowwise",
        "ffn.lin1": "colwise",
        "ffn.lin2": "rowwise",
    },
    "layers": {  # ModernBERT
        "attn.Wqkv": "packed_colwise",
        "attn.Wo": "rowwise",
        "mlp.Wi": "packed_colwise",
        "mlp.Wo": "rowwise",
    },
}


def encoder_plan(model: nn.Module) -> dict[str, str]:
    """The plan whose layers are all in this model's first block. It is empty if there is none."""
    paths = dict(model.named_modules())
    for blocks, styles in _PLANS.items():
        if all(f"{blocks}.0.{layer}" in paths for layer in styles):
            return {f"{blocks}.*.{layer}": style for layer, style in styles.items()}
    return {}
