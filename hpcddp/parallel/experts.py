"""The routed experts of a Hugging Face model, computed by a backend's kernel. Their classes and names stay.

transformers' own functions ignore autocast, sort, and copy every expert to add a LoRA adapter to it.
"""

from functools import partial
from types import MethodType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from hpcddp.backends.experts import ByExpert, ExpertKernel, Rows, mix
from hpcddp.compat import forward_hooks

DOWN = "down_proj"
_LLAMA4 = "Llama4TextExperts"  # outside transformers' interface, since it weighs the experts' inputs
_RANK_MULTIPLE = 8  # that a grouped product needs


class Experts(NamedTuple):
    """One layer's experts, whose matrices are stacked in two parameters."""

    outer: nn.Module  # what the model calls: the experts, or peft's wrapper of them
    base: Any
    adapters: dict[str, Any]  # peft's wrapper of each parameter that has one
    parent: nn.Module

    @property
    def up(self) -> str:
        """The name of the first matrices."""
        return "gate_up_proj" if getattr(self.base, "has_gate", True) else "up_proj"

    @property
    def weighs_inputs(self) -> bool:
        return type(self.base).__name__ == _LLAMA4

    @property
    def transposed(self) -> bool:
        """Whether a matrix is stored as [in, out], and not as a Linear's is."""
        return self.weighs_inputs or bool(self.base.is_transposed)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of experts, the features that they take and give, and their inner width."""
        count, rows, columns = self.base.down_proj.shape
        return (count, columns, rows) if self.transposed else (count, rows, columns)


def find_experts(model: nn.Module) -> dict[str, Experts]:
    """By the path of what the model calls. Experts that have code of the user's are left to that code."""
    found: dict[str, Experts] = {}
    for path, outer in model.named_modules():
        base, adapters = outer, {}
        while hasattr(base, "parameter_name") and hasattr(base, "lora_A"):
            adapters[str(base.parameter_name)], base = base, base.get_submodule("base_layer")
        stacked = "is_concatenated" in vars(base) or type(base).__name__ == _LLAMA4
        if not stacked or any(base is other.base for other in found.values()):
            continue
        own = getattr(base.forward, "__self__", None)
        stock = type(base).forward.__module__.startswith("transformers.") and (
            isinstance(own, ExpertsForward) or "forward" not in vars(base)
        )
        if stock and not (adapters and forward_hooks(base)):
            found[path] = Experts(outer, base, adapters, model.get_submodule(path.rpartition(".")[0]))
    return found


class Exchange(Protocol):
    """The collectives around experts of which each rank has a slice."""

    def enter(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]: ...

    def leave(self, partial_sum: Tensor) -> Tensor: ...


class ExpertsForward:
    """The forward() of a layer's experts."""

    def __init__(self, experts: Experts) -> None:
        self._experts = experts
        self.kernel: ExpertKernel = ByExpert()
        self.exchange: Exchange | None = None

    @classmethod
    def of(cls, experts: Experts) -> "ExpertsForward":
        """Theirs, which is put in place if they have none yet."""
        own = getattr(experts.outer.forward, "__self__", None)
        if not isinstance(own, cls):
            own = cls(experts)
            experts.outer.forward = own.forward  # for a method, and not for an object, blocks share a compiled graph
            if experts.weighs_inputs:
                experts.parent.forward = MethodType(_route_llama4, experts.parent)
        return own

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        base, device = self._experts.base, hidden_states.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else base.down_proj.dtype
        given = hidden_states.to(dtype), top_k_index.long(), top_k_weights
        if self.exchange is not None:
            given = self.exchange.enter(*given)
        output = self._uncompiled(*given) if self.kernel.reads else self._mixed(*given)
        if self.exchange is not None:
            output = self.exchange.leave(output)
        if getattr(base, "has_bias", False) and not getattr(base, "has_post_expert_norm", False):
            shares = (_one_hot(top_k_index, len(base.down_proj)) * top_k_weights[..., None]).sum(1)
            output = output + shares.to(dtype) @ base.down_proj_bias.to(dtype)  # once, to the ranks' sum
        return output.to(hidden_states.dtype)

    @torch.compiler.disable
    def _uncompiled(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        return self._mixed(hidden, choices, weights)

    def _mixed(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        rows = self.kernel.arrange(choices, self._experts.sizes[0])
        return mix(rows, hidden, weights, partial(self._network, rows))

    def _network(self, rows: Rows, values: Tensor, scales: Tensor) -> Tensor:
        experts, base = self._experts, self._experts.base
        if experts.weighs_inputs:
            gate, up = self._linear(rows, values * scales, experts.up).chunk(2, -1)
            return self._linear(rows, (up * base.act_fn(gate)).to(values.dtype), DOWN)
        inner = self._linear(rows, values, experts.up, biased=base.has_bias)
        inner = base._apply_gate(inner) if base.has_gate else base.act_fn(inner)  # noqa: SLF001
        if getattr(base, "has_post_expert_norm", False):
            output = self._linear(rows, inner.to(values.dtype), DOWN, biased=base.has_bias)
            return (base._apply_post_expert_norm(output, rows.experts) * scales).to(values.dtype)  # noqa: SLF001
        # Weighing the narrow side spares backward a copy of every row's output.
        return self._linear(rows, (inner * scales).to(values.dtype), DOWN)

    def _linear(self, rows: Rows, values: Tensor, name: str, biased: bool = False) -> Tensor:
        experts, dtype = self._experts, values.dtype
        stored = getattr(experts.base, name).to(dtype)
        output = rows.product(values, stored if experts.transposed else stored.mT)
        for left, right, scale in _factors(experts.adapters.get(name), len(stored)):
            first, second = (left, right) if experts.transposed else (right.mT, left.mT)
            padding = -first.shape[2] % _RANK_MULTIPLE
            first = nn.functional.pad(first.to(dtype), (0, padding)).contiguous()
            second = nn.functional.pad((second * scale).to(dtype), (0, 0, 0, padding)).contiguous()
            output = output + rows.product(rows.product(values, first), second)
        if biased:  # by a product, since a look-up's gradient would be added up in 16 bits
            bias = getattr(experts.base, f"{name}_bias").to(dtype)
            output = output + _one_hot(rows.experts, len(stored)).to(dtype) @ bias
        return output


def _one_hot(indices: Tensor, count: int) -> Tensor:
    return indices[..., None] == torch.arange(count, device=indices.device)


def factor_names(adapter: Any) -> tuple[str, str]:
    """The factor that has a stored matrix's rows, and the one that has its columns."""
    return ("lora_B", "lora_A") if getattr(adapter, "_did_swap_in_out_features", False) else ("lora_A", "lora_B")


def _factors(adapter: Any, count: int) -> list[tuple[Tensor, Tensor, float]]:
    """For each adapter that is active, the two stacks whose product, scaled, it adds to the stored matrices."""
    if adapter is None or adapter.disable_adapters or adapter.merged:
        return []
    found = []
    for name in adapter.active_adapters:
        if name in adapter.lora_A:
            a = adapter.lora_A[name].weight.unflatten(0, (count, -1))
            b = adapter.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
            left, right = (b, a) if factor_names(adapter)[0] == "lora_B" else (a.mT, b.mT)
            found.append((left, right, adapter.scaling[name]))
    return found


def _route_llama4(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4's own code gives every token to every expert, as zeros where it is not chosen."""
    hidden = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = layer.router(hidden)
    weights, choices = scores.topk(layer.top_k)
    return layer.shared_expert(hidden) + layer.experts(hidden, choices, weights), logits
