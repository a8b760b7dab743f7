"""The routers of a Hugging Face mixture of experts, which are the modules whose logits transformers can record."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hpcddp.compat import plain_name

BUSIEST = "busiest_expert"  # the term in which a forward pass gives each router's tokens for each of its experts
_PICKS = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


class Router(NamedTuple):
    """A module that chooses each token's experts."""

    path: str
    module: nn.Module
    slot: int  # of the logits among its results
    picks: int  # experts for each token


def find_routers(model: nn.Module) -> list[Router]:
    """In the model's order."""
    found = {}
    owner: Any
    for prefix, owner in model.named_modules():
        given = owner.can_record_outputs.get("router_logits") if hasattr(type(owner), "can_record_outputs") else None
        for recorder in given if isinstance(given, list) else [given] if given else []:
            kind, slot = getattr(recorder, "target_class", recorder), getattr(recorder, "index", 1)
            part = (getattr(recorder, "layer_name", None) or "").strip(".")
            for path, module in owner.named_modules(prefix=prefix):
                if kind in type(module).__mro__ and part in path:
                    found[path] = Router(plain_name(path), module, slot, _picks(module, owner.config.get_text_config()))
    return list(found.values())


def routed_blocks(model: nn.Module) -> dict[str, tuple[nn.Module, list[Router]]]:
    """By path, the outermost members of lists that have routers, with those."""
    waiting, found = {router.module: router for router in find_routers(model)}, {}
    for path, blocks in model.named_modules() if waiting else ():
        for name, block in blocks.named_children() if isinstance(blocks, nn.ModuleList) else ():
            if routers := [waiting.pop(module) for module in block.modules() if module in waiting]:
                found[f"{path}.{name}"] = block, routers
    return found


def _picks(router: nn.Module, config: Any) -> int:
    settings = (vars(router).get(name) for name in _PICKS), (getattr(config, name, None) for name in _PICKS[1:])
    return next((value for values in settings for value in values if isinstance(value, int)), 1)


def top_k(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """`torch.topk` by one maximum after another. A compiler would sort for it, and Neuron's cannot."""
    values = (input if largest else -input).detach().movedim(dim, -1).clamp(min=torch.finfo(input.dtype).min)
    numbers, found = torch.arange(values.shape[-1], device=values.device), []
    for _ in range(k):
        found.append(values.argmax(-1, keepdim=True))
        values = values.masked_fill(numbers == found[-1], -torch.inf)
    indices = torch.cat(found, -1).movedim(-1, dim)
    return torch.return_types.topk((input.gather(dim, indices), indices))


class _WithoutSort(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (top_k if function in (torch.topk, Tensor.topk) else function)(*args, **(kwargs or {}))


class Unsorted:
    """Its `forward` is that of a module which is to choose by `top_k`."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _WithoutSort():
            return self._forward(*args, **kwargs)
