"""Makes a stock model whose parameters are float32 compute as one that was loaded in bfloat16 would.

Autocast already gives each product a rounded copy of its weight. What remains is the residual stream, which takes its
type from the embeddings and the norms, and a frozen base model, which needs no float32 master.
"""

from contextlib import ExitStack
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from hpcddp.parallel.experts import DOWN, find_experts
from hpcddp.parallel.model import ParallelModel
from hpcddp.storage.weights import open_weights
from hpcddp.tensors.precision import ROUNDED, STORED
from hpcddp.workloads.llm.adapters import is_adapter, plain_key
from hpcddp.workloads.llm.file_names import FileNames, Tensors
from hpcddp.workloads.llm.forward_pass import family_of
from hpcddp.workloads.llm.labelling import LlmLabels
from hpcddp.workloads.llm.lora_targets import linear_layers
from hpcddp.workloads.llm.models import outline_of


def mark_weights(llm: LlmLabels, model: nn.Module) -> None:
    """Tells the engine which weights `fsdp` may gather in bfloat16, and which frozen ones 16 bits hold exactly."""
    for layer in linear_layers(model).values():
        vars(layer.weight)[ROUNDED] = True
    exact = _keep_routers_exact(model)
    for experts in find_experts(model).values():
        for name in (experts.up, DOWN):
            vars(getattr(experts.base, name))[ROUNDED] = True
    if llm.lora_rank is None:
        return
    stored = {} if llm.from_scratch else _starting_weights(llm)
    for name, weight in model.named_parameters(remove_duplicate=False):
        # Only `plan` has adapters without files.
        dtype = getattr(llm.config if llm.from_scratch else stored.get(plain_key(name)), "dtype", None)
        # A norm's weight stays wide, since not every device's norm takes a narrow one beside a wide input.
        if dtype in (torch.bfloat16, torch.float16) and weight.dim() > 1 and weight not in exact:
            vars(weight)[STORED] = dtype


def _keep_routers_exact(model: nn.Module) -> set[Tensor]:
    """Routers of DeepSeek's kind tell apart scores that bfloat16 cannot, and autocast would undo their own widening.

    It gives their weights, which are marked not to be rounded.
    """
    routers = [each for each in model.modules() if hasattr(each, "e_score_correction_bias") and hasattr(each, "weight")]
    weights: set[Tensor] = {weight for router in routers for weight in router.parameters()}
    for router in routers:
        router.forward = MethodType(_without_autocast, router)
    for weight in weights:
        vars(weight)[ROUNDED] = False
    return weights


def _without_autocast(router: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    device = hidden_states.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return type(router).forward(router, hidden_states, *args, **kwargs)
    with torch.autocast(device, enabled=False):
        return type(router).forward(router, hidden_states.float(), *args, **kwargs)


def _starting_weights(llm: LlmLabels) -> Tensors:
    """The stored tensors that the frozen weights get in the end: those of a run or an export, or the base model's."""
    own: Tensors = {}
    if path := llm.hpcddp_source.get("path") or llm.hpcddp_resumed.get("path"):
        with open_weights(path) as saved:
            own = {plain_key(key): tensor for key, tensor in saved.tensors.items() if not is_adapter(key)}
        if saved.step is not None:
            return own
    return FileNames(outline_of(llm.model_config, llm.vocabulary_size), own or llm.repository.tensors()).in_model()


def narrow_activations(model: ParallelModel) -> None:
    """Has everything between the blocks' products be of their type. Call it once the forward pass is chosen."""
    family = family_of(model.module)
    model.precision = replace(model.precision, keeps_copies=False)  # a stock model uses each weight once
    for module in family.modules():
        if module is family.get_input_embeddings() or isinstance(module, nn.Embedding) or _scales_features(module):
            module.register_forward_hook(_as_autocast_type)
    if any(weight.element_size() == 2 for weight in family.parameters()):
        _AlwaysAutocast(family, model.backend.device.type, model.precision.compute)


def _scales_features(module: nn.Module) -> bool:
    """Whether it is a norm or the like, whose float32 weights would widen its result."""
    return {weight.dim() for weight in module.parameters()} == {1} and not any(True for _ in module.children())


def _as_autocast_type(module: nn.Module, inputs: Any, output: Any) -> Any:
    if isinstance(output, Tensor) and output.is_floating_point() and torch.is_autocast_enabled(output.device.type):
        return output.to(torch.get_autocast_dtype(output.device.type))
    return output


class _AlwaysAutocast:
    """Lets the user's code call a model whose weights are of two types, as an on_step() that generates text does."""

    def __init__(self, family: nn.Module, device_type: str, dtype: torch.dtype) -> None:
        self._device_type, self._dtype = device_type, dtype
        self._entered: ExitStack | None = None
        family.register_forward_pre_hook(self._enter)
        family.register_forward_hook(self._leave, always_call=True)

    def _enter(self, *_: object) -> None:
        if not torch.is_autocast_enabled(self._device_type):
            self._entered = ExitStack()
            self._entered.enter_context(torch.autocast(self._device_type, self._dtype))

    def _leave(self, *_: object) -> None:
        if self._entered is not None:
            self._entered.close()
            self._entered = None
