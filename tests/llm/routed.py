"""Tiny mixtures of experts, and plain transformers trained on them record by record with its own balance loss."""

import numpy as np
import torch
import transformers

from hpcddp.data.order import samples_at
from tests.llm.tiny import SIZES, make_tokenizer

COEFFICIENT = 0.5  # large enough for a wrong router loss to show in the weights
_BALANCED = {"router_aux_loss_coef": COEFFICIENT, "num_experts_per_tok": 2}
_GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 2, "topk_group": 1}
_GROUPED |= {"first_k_dense_replace": 1, "num_hidden_layers": 3, "n_shared_experts": 1}
_QWEN = _BALANCED | {"num_experts": 6, "moe_intermediate_size": 16}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
_RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "head_dim": 32}
_RECURRENT |= {"linear_value_head_dim": 8, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
_RECURRENT["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_GEMMA = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_GEMMA |= {"hidden_size_per_layer_input": 0, "global_head_dim": 8, "sliding_window": 5}
MIXTURES = {
    "mixtral": _BALANCED | {"num_local_experts": 3, "output_router_logits": True},
    "qwen3_moe": _QWEN,
    "qwen3_5_moe_text": _QWEN | _RECURRENT | {"shared_expert_intermediate_size": 16},
    "gpt_oss": _BALANCED | {"num_local_experts": 4, "sliding_window": 5},
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 48},
    "glm4_moe": _GROUPED,
    "deepseek_v3": _GROUPED | _LATENT | {"num_key_value_heads": 4},
    "gemma4_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
}


def save_mixture(folder, family, edit=None, **settings):
    """`edit` may change the model before it is saved."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | MIXTURES.get(family, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("bias"):  # they start at zero, where adding one twice would not show
                tensor.normal_(std=0.1)
        if edit is not None:
            edit(model)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def record_terms(model, tokens, trained):
    """One record's summed cross-entropy, and its balance loss or 0."""
    tokens, trained = torch.from_numpy(tokens), torch.from_numpy(trained)
    output = model(input_ids=tokens[None, :-1], output_router_logits=True, use_cache=False)
    losses = torch.nn.functional.cross_entropy(output.logits[0].float(), tokens[1:], reduction="none")
    balance = getattr(output, "aux_loss", None)
    return losses[trained[1:]].sum(), 0.0 if balance is None else balance


def train_by_record(model, rows, steps, batch, coefficient=COEFFICIENT, lr=0.1, seed=1234):
    """Trains the model as `SGD_FLAGS` ask, and gives each step's loss and router loss."""
    optimizer, history = torch.optim.SGD(model.train().parameters(), lr=lr, momentum=0.9), []
    for step in range(steps):
        indices = samples_at(np.arange(step * batch, (step + 1) * batch), seed, len(rows))
        records = [record for index in indices for record in rows.records(int(index))]
        weights = [int(trained[1:].sum()) for _, trained in records]
        entropies, balances = zip(*(record_terms(model, *record) for record in records))
        balance = sum(weight * each for weight, each in zip(weights, balances)) / sum(weights)
        loss = sum(entropies) / sum(weights) + coefficient * balance
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        history.append((loss.item(), torch.as_tensor(balance).item()))
    return history


SGD_FLAGS = (
    "--context 64 --holdout 0 --global-batch-size 4 --lr 0.1 --momentum 0.9 --schedule constant --log-interval 1"
)
