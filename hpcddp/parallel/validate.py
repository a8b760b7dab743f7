"""Refusing what would be lost, without any error, when a model's parameters are moved or split."""

import torch
from torch import Tensor, nn

from hpcddp.compat import gradient_hooks, refreshed_attributes
from hpcddp.errors import UsageError
from hpcddp.parallel.module_state import attributes


def check_shardable(model: nn.Module) -> None:
    """Under fsdp a model computes with copies of its parameters."""
    for name, parameter in model.named_parameters():
        if any(gradient_hooks(parameter)):
            raise hook_on_shard(name)
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise UsageError(
                f"{path or 'the model'} has a max_norm, so its forward() writes to its weight, and under fsdp that "
                "write is lost. Use --strategy zero1, which keeps each weight whole."
            )


def hook_on_shard(name: str) -> UsageError:
    """The refusal of a gradient hook on a parameter that is split."""
    return UsageError(
        f"{name} has a gradient hook, which would never run on its whole gradient: each rank has only a shard of that. "
        "Register the hook in forward(), on a view of the weight, or use --strategy zero1 without --tensor-parallel."
    )


def check_shared_memory(model: nn.Module) -> None:
    """Two parameters on one piece of memory stay tied only where neither is ever copied."""
    runs = []
    for name, parameter in model.named_parameters():
        if parameter.layout == torch.strided and parameter.numel() and parameter.data_ptr():
            runs.append((parameter.data_ptr(), parameter.nbytes, parameter.is_contiguous(), name))
    runs.sort(key=lambda run: run[0])
    for (start, size, dense, first), (next_start, _, _, second) in zip(runs, runs[1:]):
        if next_start == start or (dense and next_start < start + size):
            raise UsageError(
                f"{first} and {second} are two parameters in the same memory, and moving or splitting the model would "
                "untie them. Tie them as one parameter (b.weight = a.weight), and transpose it in forward() if "
                "needed; or on the CPU use --strategy ddp without --stages or --tensor-parallel."
            )


def _check_views(model: nn.Module) -> None:
    """A buffer or attribute such as `weight.detach()` follows the weight only while that stays where it is."""
    weights = {_storage(parameter): name for name, parameter in model.named_parameters() if _storage(parameter)}
    for path, module in model.named_modules():
        for name, value in attributes(module).items():
            is_view = isinstance(value, Tensor) and not value.requires_grad and not isinstance(value, nn.Parameter)
            if not is_view or name in refreshed_attributes(module) or _storage(value) not in weights:
                continue
            for weight, parameter in model.named_parameters():  # weights from one file may share its storage
                if _storage(parameter) and 0 <= value.data_ptr() - parameter.data_ptr() < parameter.nbytes:
                    raise UsageError(
                        f"{f'{path}.{name}'.lstrip('.')} is in the same memory as {weight}, and moving or splitting "
                        "the model would untie them. Take the view in forward(), or clone() it; or on the CPU use "
                        "--strategy ddp without --stages or --tensor-parallel."
                    )


def _storage(tensor: Tensor) -> int:
    """Its address, or 0 for a tensor without memory of the usual kind."""
    usual = tensor.layout == torch.strided and not tensor.is_meta and type(tensor) in (Tensor, nn.Parameter)
    return tensor.untyped_storage().data_ptr() if usual else 0


def release_derived(model: nn.Module) -> None:
    """A tensor computed from a parameter holds it in place. Pruning and weight_norm compute theirs before each call."""
    _check_views(model)
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if not isinstance(value, Tensor) or value.grad_fn is None:
                continue
            if name not in refreshed_attributes(module):
                raise UsageError(
                    f"{f'{path}.{name}'.lstrip('.')} was computed from a parameter when the model was built, and "
                    "cannot follow it to another rank or device. Compute it in forward(), or detach() it; or on the "
                    "CPU use --strategy ddp without --stages or --tensor-parallel."
                )
            vars(module)[name] = value.detach()
