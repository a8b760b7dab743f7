"""Tiny checkpoints of any family, saved as its publisher saves them: in bfloat16, and with their towers."""

import re
import shutil

import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hpcddp.workloads.llm.stock import auto_class
from tests.llm.bases import change, change_tensors, tensors_in
from tests.llm.tiny import SIZES, make_tokenizer

MOST_PARAMETERS = 3_000_000
# Each of these is set in every family that has such a setting.
SMALL = {"moe_intermediate_size": 16, "num_local_experts": 4, "num_experts": 4, "n_routed_experts": 4}
SMALL |= {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 16, "n_group": 1, "topk_group": 1}
SMALL |= {"vocab_size_per_layer_input": SIZES["vocab_size"], "hidden_size_per_layer_input": 8}
SMALL |= dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank"], 8)
SMALL |= {"n_shared_experts": 1, "rotary_dim": 4, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4}
SMALL |= {"linear_key_head_dim": 4, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SMALL |= {"first_k_dense_replace": 1, "intermediate_size_mlp": 48, "initializer_range": 0.1}
TOWER = dict.fromkeys(["hidden_size", "intermediate_size", "embed_dim", "d_model", "encoder_ffn_dim"], 16)
TOWER |= dict.fromkeys(["num_hidden_layers", "depth", "encoder_layers", "num_global_layers"], 1)
TOWER |= dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads", "encoder_attention_heads"], 2)
TOWER |= dict.fromkeys(["out_hidden_size", "output_proj_dims", "projector_input_dim", "projector_output_dim"], 32)
TOWER |= {"image_size": 16, "patch_size": 4, "head_dim": 8, "position_embedding_size": 16, "vision_output_dim": 32}
TOWER |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}

_BOTH = ["sliding_attention", "full_attention"]
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
_HYBRID |= {"rope_parameters": _SECTIONS | {"partial_rotary_factor": 0.25}}
_GEMMA4 = {"num_hidden_layers": 4, "layer_types": _BOTH * 2, "sliding_window": 5, "global_head_dim": 16}
_GEMMA4 |= {"num_kv_shared_layers": 2, "final_logit_softcapping": 3.0, "pad_token_id": 4}
# The families that people use, with the settings of their text models that bring out what is special in each.
POPULAR = {
    "llama": {"rope_parameters": _LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "llama4": {"no_rope_layers": [1, 0], "moe_layers": [1], "attention_chunk_size": 6, "floor_scale": 4},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {},
    "qwen3_vl": {"rope_parameters": _SECTIONS},
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID,
    "gemma3": {"layer_types": _BOTH, "sliding_window": 5},
    "gemma4": _GEMMA4,
    "mistral3": {},
    "mixtral": {},
    "gpt_oss": {"layer_types": _BOTH, "sliding_window": 5},
    "glm4": {},
    "glm4_moe": {"use_qk_norm": True},
    "deepseek_v3": {"num_key_value_heads": 4, "qk_nope_head_dim": 12, "n_group": 2},
}
_OWN = {"qwen3_vl_moe": POPULAR["qwen3_vl"], "qwen2_vl": POPULAR["qwen3_vl"], "qwen2_5_vl": POPULAR["qwen3_vl"]}
_OWN |= {"qwen3_next": {"layer_types": _HYBRID["layer_types"]}, "lfm2": {"layer_types": ["conv", "full_attention"]}}
_OWN |= POPULAR | {f"{name}_text": settings for name, settings in POPULAR.items()}
_AROUND = {"gemma3": {"mm_tokens_per_image": 4}, "gemma4": {"audio_config": {}, "vision_config": {}}}


def published_class(config):
    """The auto class that loads the whole of such a checkpoint."""
    whole = config.get_text_config() is not config and type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    return transformers.AutoModelForMultimodalLM if whole else auto_class(config)


def tiny_config(family, **changes):
    """`changes` are settings of the text model."""
    around = _AROUND.get(family, {})
    usual = transformers.AutoConfig.for_model(family, **around)
    text = usual.get_text_config()
    sizes = SIZES | _those_of(text, SMALL) | _OWN.get(family, {}) | changes
    sizes |= {name: 0.0 for name, value in vars(text).items() if "drop" in name and isinstance(value, float)}
    if "qk_rope_head_dim" in sizes:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    if text is usual:
        return transformers.AutoConfig.for_model(family, **sizes)
    parts = {name: part for name in usual.sub_configs if (part := getattr(usual, name)) is not None}
    parts = {name: type(part)(**sizes if part is text else _those_of(part, TOWER)) for name, part in parts.items()}
    return transformers.AutoConfig.for_model(family, **around | parts)


def _those_of(config, settings):
    known = {*vars(config), *config.attribute_map}
    return {name: value for name, value in settings.items() if name in known}


def tiny_model(family, **changes):
    """In float32. Its norms and biases are random too, since a 0 or a 1 would hide being used twice or not at all."""
    config = tiny_config(family, **changes)
    loader = published_class(config)
    with torch.device("meta"):
        if loader.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError(f"these sizes leave {family} large")
    torch.manual_seed(0)
    model = loader.from_config(config)
    for weight in (weight for weight in model.parameters() if weight.dim() == 1 or not weight.any()):
        weight.data += torch.randn_like(weight) / 10
    return model


def save_published(folder, family, **changes):
    tiny_model(family, **changes).bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def load_published(folder):
    """Every tensor of the class must be in the files, and no other."""
    loader = published_class(transformers.AutoConfig.from_pretrained(folder))
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


def save_in_fp8(folder, family, tile=(8, 16), **changes):
    """With a scale for each tile of a block's matrices, as DeepSeek has, or with None for each matrix, as Mistral has.

    Returns the tensors that these stand for.
    """
    plain = {}

    def quantize(tensors):
        for key in [key for key in tensors if re.search(r"(?<!transformer)\.layers\..*proj\w*\.weight", key)]:
            rows, columns = tile or tensors[key].shape
            scales = (1 + torch.rand(-(-len(tensors[key]) // rows), -(-tensors[key].shape[1] // columns))) / 300
            each = scales.kron(torch.ones(rows, columns))[tuple(map(slice, tensors[key].shape))]
            tensors[key] = (tensors[key] / each).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = scales if tile else scales.squeeze()
            tensors |= {} if tile else {key.replace("weight", "activation_scale"): torch.ones(())}
            plain[key] = tensors[key].float() * each

    plain |= tensors_in(save_published(folder, family, **changes))
    change_tensors(folder, quantize)
    settings = {"quant_method": "fp8", "weight_block_size": tile, "activation_scheme": "dynamic" if tile else "static"}
    change(f"{folder}/config.json", quantization_config=settings)
    return plain


def save_in_mxfp4(folder):
    """gpt-oss with random codes for its experts. Returns the tensors that transformers makes of them."""
    plain = tensors_in(save_published(folder, "gpt_oss", intermediate_size=64))

    def quantize(tensors):
        for key in [key for key in tensors if re.search(r"experts\.\w+proj$", key)]:
            experts, inputs, outputs = tensors.pop(key).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            plain[key] = convert_moe_packed_tensors(blocks, scales)

    change_tensors(folder, quantize)
    change(f"{folder}/config.json", quantization_config={"quant_method": "mxfp4"})
    return plain


def save_widened_twin(folder, twin, plain):
    """The same model without quantization."""
    shutil.copytree(folder, twin)
    safetensors.torch.save_file(plain, f"{twin}/model.safetensors", {"format": "pt"})
    change(f"{twin}/config.json", quantization_config=None)
    return str(twin)
