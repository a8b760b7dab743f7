"""Activation checkpointing: running parts of the forward pass again in backward, in place of keeping their results."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from hpcddp.backends.base import Backend
from hpcddp.compat import is_dtensor, version_of
from hpcddp.errors import UsageError
from hpcddp.parallel.blocks import chain, count_parameters, find_blocks, is_sequential
from hpcddp.parallel.first_step import FirstStep
from hpcddp.parallel.module_state import ModuleState
from hpcddp.tensors.nested import tensors_in
from hpcddp.tensors.placement import local_part


def checkpoint_activations(backend: Backend, model: nn.Module) -> None:
    """Replace `forward` on the modules themselves, which leaves every parameter's name as it is."""
    blocks = find_blocks(model, by_size=False)
    if not blocks and is_sequential(model):
        model.forward = _in_segments(backend, list(model))  # type: ignore[call-overload]
        return
    for block in blocks or [model]:
        block.forward = Recomputed(backend, block.forward, [block])


def _in_segments(backend: Backend, layers: Sequence[nn.Module]) -> Callable[..., Any]:
    """A chain of n layers recomputed in about √n segments."""
    segments: list[list[nn.Module]] = [[]]
    for layer in layers:
        # A segment starts at a layer with weights, since an activation may work in place on the saved input.
        if len(segments[-1]) >= math.sqrt(len(layers)) and count_parameters(layer):
            segments.append([])
        segments[-1].append(layer)
    parts: list[Callable[..., Any]] = []
    for segment in segments:
        run = partial(chain, segment)
        parts.append(Recomputed(backend, run, segment) if count_parameters(segment[0]) else run)
    return partial(chain, parts)


class Recomputed:
    """A function of some modules. Its second run starts from the state that its first did, and leaves no trace.

    It is an object and no closure, so that a deep copy of the model computes with the copy's weights.
    """

    def __init__(self, backend: Backend, function: Callable[..., Any], owners: Sequence[nn.Module]) -> None:
        self._backend, self._function, self._owners = backend, function, owners
        self._first = FirstStep(owners)
        self._written: list[Tensor] = []  # the weights that it writes to, which its first call shows

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._function(*args, **kwargs)
        if torch.compiler.is_compiling() and not any(True for owner in self._owners for _ in owner.buffers()):
            return self._backend.recompute(self._function, *args, **kwargs)  # the compiler refuses any side effect
        return self._keeping_state(args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _keeping_state(self, args: Any, kwargs: Any) -> Any:
        modules = [module for owner in self._owners for module in owner.modules()]
        weights = [weight for owner in self._owners for weight in owner.parameters() if not is_dtensor(weight)]
        weights = [weight for weight in weights if not weight.is_meta]
        first = self._first.pending and not self._backend.lazy  # comparing values would cut the graph
        before = ModuleState(modules, weights if first else self._written)
        versions, runs = list(map(version_of, weights)), 0
        inputs = {value: version_of(value) for value in args if isinstance(value, Tensor) and not value.is_inference()}
        norms: list[Tensor] = []

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal runs
            runs += 1
            if runs == 1:
                return self._function(*args, **kwargs)
            latest = ModuleState(modules, before.weights)
            before.restore()
            try:
                again = self._function(*args, **kwargs)
            finally:
                latest.restore()
            if first:
                self._check_same(norms, _norms(again))
            return again

        with set_checkpoint_early_stop(False) if first else nullcontext():
            output = self._backend.recompute(run, *args, **kwargs)
        moved = [weight for weight, version in zip(weights, versions) if version_of(weight) != version]
        if any(weight not in before.weights for weight in moved):
            raise self._done_twice("writes to one of its weights")
        runs_again = any(tensor.requires_grad for tensor in tensors_in(output))
        if runs_again and any(version_of(value) != version for value, version in inputs.items()):
            raise self._done_twice("changes its input in place")
        if first:
            self._first.seen()
            norms += _norms(output)
            before.weights = {weight: before.weights[weight] for weight in [*moved, *before.written_weights()]}
            self._written = list(before.weights)
        return output

    def _done_twice(self, action: str) -> UsageError:
        return UsageError(
            f"the forward() of a {type(self._owners[0]).__name__} {action}, which running it again would do twice; "
            "drop --activation-checkpointing."
        )

    def _check_same(self, first: list[Tensor], second: list[Tensor]) -> None:
        tolerance = 1e-5 if self._backend.on_host else 1e-2  # an accelerator's kernels need not repeat their bits
        if not all(torch.isclose(one, other, tolerance, 0, equal_nan=True) for one, other in zip(first, second)):
            raise UsageError(
                f"the forward() of a {type(self._owners[0]).__name__} gives another result when it is run again in "
                "backward, so it reads state outside itself that has changed since. Pass that value as an argument, "
                "or drop --activation-checkpointing."
            )


def _norms(output: Any) -> list[Tensor]:
    """Of the results that gradients flow through."""
    results = [each.detach() for each in tensors_in(output) if each.requires_grad and each.layout == torch.strided]
    return [torch.linalg.vector_norm(local_part(each)) for each in results]
