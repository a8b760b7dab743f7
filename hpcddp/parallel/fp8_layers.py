"""`--precision fp8`: which layers compute in fp8, and the trial that the device's kernel has to pass first."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from hpcddp.backends.base import Backend
from hpcddp.errors import UsageError, counted
from hpcddp.launch.logs import log
from hpcddp.parallel.blocks import find_blocks
from hpcddp.parallel.forward_pass import ForwardPass
from hpcddp.parallel.model import ParallelModel
from hpcddp.tensors import fp8

_SENSITIVE = re.compile(r"lora_|router|(^|\.)gate$")  # adapters and routers, which are small besides
_RESULTS = ("output", "gradient of the input", "gradient of the weight")


def check_fp8(backend: Backend) -> None:
    """Refuses devices that have no fp8. Every rank must call it."""
    if backend.job.channel.any(not backend.has_fp8()):
        raise UsageError(
            f"--precision fp8 needs NVIDIA GPUs of compute capability 8.9 or more, such as L4, L40S, H100 or B200, and "
            f"this job's {backend.name} devices are not all such; use --precision bf16."
        ).on_every_rank()


def use_fp8(model: ParallelModel) -> str | None:
    """Has the blocks compute in fp8, or gives the reason why they stay in bfloat16. Every rank must call it."""
    backend, layers = model.backend, fp8_layers(model.module)
    check_fp8(backend)
    if not layers:
        raise UsageError(
            f"--precision fp8 is for the nn.Linear layers of repeated blocks, with {fp8.MULTIPLE} features or more, "
            f"and a {type(model.module).__name__} has none; use --precision bf16."
        ).on_every_rank()
    if reason := backend.job.first_reason(_try(backend, model.config.compile)):
        log.warning(f"the fp8 kernel is dropped, and the run computes in bfloat16, which costs only speed: {reason}.")
        model.precision = replace(model.precision, fp8=False)
        return reason
    for layer in layers:
        _install(layer, _under_autocast)
    slow = "" if model.config.compile else "; without --compile, that may be slower than bfloat16"
    log.info(f"fp8 computes the products of {counted(len(layers), 'linear layer')} in the blocks{slow}")
    return None


def note_fp8(forward_pass: ForwardPass, why_not: str | None) -> None:
    """Adds what `use_fp8` came to to the kernels that the run reports."""
    if (kernels := forward_pass.kernels) is not None:
        unused = {**kernels.not_used, **({"fp8": why_not} if why_not else {})}
        forward_pass.kernels = replace(kernels, products="bf16" if why_not else "fp8", not_used=unused)


def imitate_fp8(model: nn.Module) -> None:
    """Has a reference's copy round as the run does, so that a check need not allow for fp8's coarseness."""
    for layer in fp8_layers(model):
        _install(layer, partial(fp8.linear, fp8.plainly))


def fp8_layers(model: nn.Module) -> list[nn.Linear]:
    """The layers that compute in fp8. Embeddings, the output layer, attention's scores and fused experts do not."""
    inside = [named for block in find_blocks(model, by_size=False) for named in block.named_modules()]
    plain = [(path, layer) for path, layer in inside if type(layer) is nn.Linear and "forward" not in vars(layer)]
    return [layer for path, layer in plain if min(layer.weight.shape) >= fp8.MULTIPLE and not _SENSITIVE.search(path)]


def _install(layer: nn.Module, product: Callable[..., Tensor]) -> None:
    vars(layer).update(product=product, forward=MethodType(_forward, layer))  # tensor parallelism calls the first


def _forward(layer: Any, input: Tensor) -> Tensor:
    result: Tensor = (layer.product if input.numel() else nn.functional.linear)(input, layer.weight, layer.bias)
    return result


def _under_autocast(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_autocast_enabled(input.device.type):
        return fp8.linear(fp8.on_device, input, weight, bias)
    return nn.functional.linear(input, weight, bias)


def _try(backend: Backend, compiled: bool) -> str | None:
    """What is wrong with the kernel on this rank. Vendors' code and compilers fail in too many ways to foresee."""
    generator = torch.Generator().manual_seed(0)
    *operands, upstream = (torch.randn(shape, generator=generator) for shape in ((200, 256), (384, 256), (200, 384)))

    def run(linear: Callable[..., Tensor], device: torch.device | str) -> list[Tensor]:
        leaves = [each.to(device, copy=True).requires_grad_() for each in operands]
        with torch.enable_grad():
            output = linear(*leaves)
            results = output.detach(), *torch.autograd.grad(output, leaves, upstream.to(device, output.dtype))
        return [each.cpu().float() for each in results]

    def kernel(input: Tensor, weight: Tensor) -> Tensor:
        return fp8.linear(fp8.on_device, input.bfloat16(), weight.bfloat16())

    operands = [each.bfloat16().float() for each in operands]  # so that a compiler may leave that rounding out
    try:
        found = run(backend.compile(kernel) if compiled else kernel, backend.device)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"it raises {type(error).__name__} ({first_line})"
    for name, ours, plain in zip(_RESULTS, found, run(partial(fp8.linear, fp8.plainly), "cpu")):
        distance = float((ours - plain).norm() / plain.norm())
        if not distance <= torch.finfo(torch.bfloat16).eps:
            return f"its {name} differs from the plain computation's by {100 * distance:.2g}%"
    return None
