"""Finding a model's blocks, which are the units of sharding and of activation checkpointing."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpcddp.backends.base import Backend

_CONTAINERS = (nn.Sequential, nn.ModuleList)
_LARGE = 1 << 18  # parameters; gathering fewer on their own costs more in latency than it saves in memory


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def find_blocks(module: nn.Module, by_size: bool) -> list[nn.Module]:
    """The outermost repeated blocks and, with `by_size`, large layers outside them."""
    kinds = Counter(type(child) for child in module.children())
    found: list[nn.Module] = []
    for child in module.children():
        called = type(child).forward is not nn.Module.forward
        listed = called and isinstance(module, _CONTAINERS)
        if listed and kinds[type(child)] > 1 and _count(child) and any(True for _ in child.children()):
            found.append(child)
        elif not isinstance(child, nn.MultiheadAttention) and (inner := find_blocks(child, by_size)):
            found += inner  # attention reads its projection's weight without calling it
        elif by_size and _count(child) >= _LARGE and (listed or isinstance(child, nn.Linear | nn.modules.conv._ConvNd)):
            found.append(child)
    return list(dict.fromkeys(found))


def sharding_units(model: nn.Module) -> list[nn.Module]:
    """Blocks that share no parameter with the rest. A tied parameter stays with the root, which all uses are in."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    blocks = find_blocks(model, by_size=True)
    return [block for block in blocks if all(everywhere[key] == count for key, count in uses(block).items())]


@contextmanager
def preserved(buffers: Iterable[Tensor]) -> Iterator[None]:
    """Undo what a forward pass does to running statistics."""
    saved = [(buffer, buffer.detach().clone()) for buffer in buffers]
    try:
        yield
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)


def recomputed(backend: Backend, function: Callable[..., Any], modules: Sequence[nn.Module]) -> Callable[..., Any]:
    """`function`, run again in backward in place of keeping its activations."""
    stateful = any(True for module in modules for _ in module.buffers())

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        if not stateful:
            return backend.recompute(function, *args, **kwargs)
        runs = 0

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal runs
            runs += 1
            with preserved(each for module in modules for each in module.buffers()) if runs > 1 else nullcontext():
                return function(*args, **kwargs)

        return backend.recompute(run, *args, **kwargs)

    return forward


def chain(layers: Sequence[Callable[..., Any]], *args: Any, **kwargs: Any) -> Any:
    value = layers[0](*args, **kwargs)
    for layer in layers[1:]:
        value = layer(value)
    return value


def in_segments(backend: Backend, layers: Sequence[nn.Module]) -> Callable[..., Any]:
    """A chain of n layers recomputed in about √n segments."""
    segments: list[list[nn.Module]] = [[]]
    for layer in layers:
        # A segment starts at a layer with weights, since an activation may work in place on the saved input.
        if len(segments[-1]) >= math.sqrt(len(layers)) and _count(layer):
            segments.append([])
        segments[-1].append(layer)
    return partial(
        chain,
        [
            recomputed(backend, partial(chain, each), each) if _count(each[0]) else partial(chain, each)
            for each in segments
        ],
    )


def is_sequential(model: nn.Module) -> bool:
    return isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward


def checkpoint_activations(backend: Backend, model: nn.Module) -> None:
    """Replace `forward` on the modules themselves, which leaves every parameter's name as it is."""
    blocks = find_blocks(model, by_size=False)
    if not blocks and is_sequential(model):
        model.forward = in_segments(backend, list(model))  # type: ignore[call-overload]
        return
    for block in blocks or [model]:
        block.forward = recomputed(backend, block.forward, [block])
