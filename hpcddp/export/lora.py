"""LoRA's weights as a PEFT adapter, or folded into the model. peft gives the names and does the arithmetic."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hpcddp.errors import UsageError, name_some
from hpcddp.export.safetensors_file import write_safetensors
from hpcddp.storage.base_model import BaseModel
from hpcddp.storage.weights import LazyTensor


def write_adapter(adapted: Any, tensors: dict[str, LazyTensor], base: BaseModel, folder: Path) -> None:
    """`adapted` is the peft model on the meta device, and `tensors` its state."""
    import peft

    if base.changed:
        raise UsageError(
            f"{name_some(base.changed, 3)} no longer equalled {base.name}'s when the run saved it, so an adapter "
            "alone would be another model; add --merge."
        )
    base.verify()
    state = peft.get_peft_model_state_dict(adapted, _read_adapters(adapted, tensors), save_embedding_layers=False)
    lazy = {key: LazyTensor(tuple(value.shape), value.dtype, value.detach) for key, value in state.items()}
    write_safetensors(folder / "adapter_model.safetensors", lazy)
    config = adapted.peft_config["default"]
    config.inference_mode = True
    config.save_pretrained(folder)


def merged(adapted: Any, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The plain model's state, in which each adapted weight gets its update as it is read."""
    from peft.tuners.lora import LoraLayer

    adapters = _read_adapters(adapted, tensors)
    adapted.load_state_dict(adapters, strict=False, assign=True)
    plain = {_plain_key(key): tensor for key, tensor in tensors.items() if key not in adapters}
    for path, layer in adapted.named_modules():
        if isinstance(layer, LoraLayer):
            attribute = getattr(layer, "parameter_name", "weight")  # experts are one parameter, not layers
            key = _plain_key(f"{path}.{attribute}")
            plain[key] = LazyTensor(plain[key].shape, plain[key].dtype, partial(_updated, plain[key], layer, attribute))
    return plain


def _read_adapters(adapted: Any, tensors: dict[str, LazyTensor]) -> dict[str, Tensor]:
    return {key: tensors[key].read() for key, parameter in adapted.named_parameters() if parameter.requires_grad}


def _plain_key(key: str) -> str:
    return ".".join(part for part in key.removeprefix("base_model.model.").split(".") if part != "base_layer")


@torch.no_grad()
def _updated(weight: LazyTensor, layer: Any, attribute: str) -> Tensor:
    owner, values = layer.get_base_layer(), weight.read()
    placeholder = getattr(owner, attribute)
    setattr(owner, attribute, torch.nn.Parameter(values))  # peft puts the update on the weight's device
    values.add_(layer.get_delta_weight("default"))
    setattr(owner, attribute, placeholder)
    return values
