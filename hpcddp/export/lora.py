"""LoRA's weights as a PEFT adapter, for the class that the base model's config.json names."""

import re
from pathlib import Path
from typing import Any

import torch

from hpcddp.errors import UsageError, name_some
from hpcddp.export.safetensors_file import cast, write_safetensors
from hpcddp.storage.base_model import BaseModel
from hpcddp.storage.weights import LazyTensor
from hpcddp.workloads.llm.adapters import PREFIX, lora_layers, plain_key
from hpcddp.workloads.llm.file_names import Tensors
from hpcddp.workloads.llm.lora_targets import also_matching
from hpcddp.workloads.llm.published import renamed


def check_frozen(base: BaseModel, weights: Tensors, stored: Tensors) -> None:
    """Refuse unless the base model's files, `stored`, give the run's frozen `weights`."""
    base.verify()
    referred = {plain_key(key) for reference in base.weights.values() for key in reference.keys}
    changed = base.changed or [
        key
        for key, tensor in stored.items()  # what a run holds in full, such as tables with added rows
        if key not in referred and not torch.equal(tensor.read().float(), _first_rows(weights[key], tensor).float())
    ]
    if changed:
        raise UsageError(
            f"{name_some(changed, 3)} no longer equalled {base.name}'s when the run saved it, so an adapter "
            "alone would be another model; add --merge."
        )


def _first_rows(tensor: LazyTensor, like: LazyTensor) -> torch.Tensor:
    return tensor.read()[tuple(map(slice, like.shape))]


def write_adapter(
    adapted: Any,
    trained: Tensors,
    head: Tensors,
    published: tuple[Any, dict[str, str]],
    dtype: torch.dtype,
    folder: Path,
) -> None:
    """`adapted` is the peft model on the meta device, and `published` what `published_outline` gives for it.

    `head` has the tensors of a classifier's head, by their plain keys.
    """
    import peft

    values = {key: tensor.read() for key, tensor in trained.items()}
    state = peft.get_peft_model_state_dict(adapted, values, save_embedding_layers=False)
    state |= {PREFIX + key: tensor.read() for key, tensor in head.items()}
    config, (whole, paths), tensors = adapted.peft_config["default"], published, {}
    for key, value in state.items():
        for name in {key, renamed(key, paths)}:  # peft only warns of keys that it misses, so each class gets its own
            tensors[name] = cast(name, LazyTensor(tuple(value.shape), value.dtype, value.detach), dtype)
    if whole is not None:
        layers = {renamed(f"{path}.", paths)[len(PREFIX) : -1] for path, _ in lora_layers(adapted).values()}
        if any(name.startswith(tuple(f"{path}." for path in paths)) for name in config.target_modules):
            config.target_modules = {re.sub(r".*?\.(?=\d+\.)", "", name, count=1) for name in config.target_modules}
        excluded = {*(config.exclude_modules or ()), *(also_matching(whole, config.target_modules, layers) or ())}
        config.exclude_modules = excluded or None
    write_safetensors(folder / "adapter_model.safetensors", dict(sorted(tensors.items())))
    config.inference_mode = True
    config.save_pretrained(folder)
