"""Refusing what would be lost, without any error, when a model's parameters are moved or split."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcddp.backends.base import Backend
from hpcddp.errors import UsageError
from hpcddp.launch.logs import log


def check_gradient_hooks(model: nn.Module, strategy: str) -> None:
    hooked = [
        name for name, each in model.named_parameters() if each._backward_hooks or each._post_accumulate_grad_hooks
    ]
    if not hooked:
        return
    if strategy == "fsdp":
        raise UsageError(
            f"{hooked[0]} has a gradient hook, which would never run: under fsdp the model computes with copies of "
            "its parameters. Register the hook in forward(), on a view of the weight, or use --strategy zero1."
        )
    log.warning(
        f"{hooked[0]} has a gradient hook. It gets the gradient of each microbatch's summed loss, not of the batch's "
        "mean, so masking and scaling work as in one process and clamping does not; verify with --reference 1."
    )


def check_step_hooks(optimizer: Optimizer, strategy: str, backend: Backend) -> None:
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if hooked and backend.lazy and strategy != "ddp":
        raise UsageError(
            f"the optimizer has a step hook, which would miss the weights: {strategy} on XLA updates shards of its "
            "own. Do the hook's work in the step() of a subclass, or use --strategy ddp."
        )


def check_shared_memory(model: nn.Module, strategy: str, backend: Backend) -> None:
    """Two parameters on one piece of memory stay tied only where neither is ever copied."""
    if strategy == "ddp" and backend.on_host:
        return
    starts: dict[int, str] = {}
    for name, each in model.named_parameters():
        start = each.data_ptr() if each.layout == torch.strided and each.numel() else 0
        if start and (first := starts.setdefault(start, name)) != name:
            raise UsageError(
                f"{first} and {name} are two parameters in the same memory, and moving or splitting the model would "
                "untie them. Tie them as one parameter (b.weight = a.weight), and transpose it in forward() if needed."
            )


def release_derived(model: nn.Module) -> None:
    """A tensor computed from a parameter holds it in place. Pruning and weight_norm compute theirs before each call."""
    for path, module in model.named_modules():
        hooks = module._forward_pre_hooks.values()
        refreshed = {getattr(hook, field, None) for hook in hooks for field in ("name", "_tensor_name")}
        for name, value in vars(module).items():
            if not isinstance(value, Tensor) or value.grad_fn is None:
                continue
            if name not in refreshed:
                raise UsageError(
                    f"{f'{path}.{name}'.lstrip('.')} was computed from a parameter when the model was built, and "
                    "cannot follow it to another rank or device. Compute it in forward(), or detach() it."
                )
            vars(module)[name] = value.detach()
