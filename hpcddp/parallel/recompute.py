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
from hpcddp.compat import forward_hooks, is_dtensor, version_of
from hpcddp.errors import UsageError
from hpcddp.parallel.blocks import chain, count_parameters, find_blocks, is_sequential
from hpcddp.parallel.module_state import ModuleState, attributes
from hpcddp.parallel.selective import KeptResults, compilers_contexts, width_of
from hpcddp.tensors.nested import tensors_in
from hpcddp.tensors.placement import local_part

_LIBRARIES = ("builtins", "torch", "torch_xla", "transformers", "peft", "hpcddp")


def checkpoint_activations(
    backend: Backend, model: nn.Module, keep: str | None = None, blocks: Sequence[nn.Module] = ()
) -> list["Recomputed"]:
    """Replace `forward` on the modules themselves, which leaves every parameter's name as it is.

    `keep` is the value of `--keep-activations`. Without `blocks` it looks for them.
    """
    blocks = blocks or find_blocks(model, by_size=False)
    if not blocks and is_sequential(model):
        parts = _in_segments(backend, list(model), keep)  # type: ignore[call-overload]
        model.forward = partial(chain, parts)
        return [part for part in parts if isinstance(part, Recomputed)]
    recomputed = {block: Recomputed(backend, block.forward, [block], keep) for block in blocks or [model]}
    for block, forward in recomputed.items():
        block.forward = forward
    return list(recomputed.values())


def _in_segments(backend: Backend, layers: Sequence[nn.Module], keep: str | None) -> list[Callable[..., Any]]:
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
        parts.append(Recomputed(backend, run, segment, keep) if count_parameters(segment[0]) else run)
    return parts


class Recomputed:
    """A function of some modules. Its second run starts from the state that its first did, and leaves no trace.

    State outside the modules, such as a global, cannot be put back. So the two runs' results are compared: at every
    call if the user's own code takes part, and otherwise at the first.

    It is an object and no closure, so that a deep copy of the model computes with the copy's weights.
    """

    def __init__(
        self, backend: Backend, function: Callable[..., Any], owners: Sequence[nn.Module], keep: str | None = None
    ) -> None:
        self._backend, self.function, self._owners, self._keep = backend, function, owners, keep
        # The weights that it writes to, in training and in eval mode. Its first call shows, which may be at any step.
        self._written: dict[bool, list[Tensor]] = {}
        self._always_compared = backend.has_values and _has_users_code(function, owners)
        self._differed = torch.tensor(False).to(backend.device)

    def traced(self, *args: Any, **kwargs: Any) -> Any:
        """The call for a compiler, which recomputes from its graph and so runs no Python twice."""
        keeping = {"context_fn": compilers_contexts(self._keep, width_of(args, kwargs))} if self._keep else {}
        return self._backend.recompute(self.function, *args, **kwargs, **keeping)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.function(*args, **kwargs)
        if torch.compiler.is_compiling() and not any(True for owner in self._owners for _ in owner.buffers()):
            return self.traced(*args, **kwargs)  # the compiler refuses any side effect
        return self._keeping_state(args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _keeping_state(self, args: Any, kwargs: Any) -> Any:
        modules = [module for owner in self._owners for module in owner.modules()]
        weights = [weight for owner in self._owners for weight in owner.parameters() if not is_dtensor(weight)]
        weights = [weight for weight in weights if not weight.is_meta]
        training = any(module.training for module in modules)
        readable = self._backend.has_values and not self._backend.lazy  # comparing values would cut XLA's graph
        first = training not in self._written and readable
        compared = first or self._always_compared
        modules = modules if self._backend.has_values else []  # whose state is put back
        before = ModuleState(modules, weights if first else self._written.get(training, ()))
        versions, runs = list(map(version_of, weights)), 0
        inputs = {value: version_of(value) for value in args if isinstance(value, Tensor) and not value.is_inference()}
        norms: list[Tensor] = []
        kept = KeptResults(self._keep, width_of(args, kwargs)) if self._keep else nullcontext()

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal runs
            runs += 1
            if runs == 1:
                with kept:
                    return self.function(*args, **kwargs)
            latest = ModuleState(modules, before.weights)
            before.restore()
            # Or XLA keeps the first run's bf16 copies of the weights. With the inputs, the casts also wait their turn.
            self._backend.hide_origin([*weights, *tensors_in((args, kwargs))])
            try:
                with kept:
                    again = self.function(*(_aliases(args) if compared else args), **kwargs)
            finally:
                latest.restore()
            if compared:
                self._compare(norms, _norms(again), at_once=first or self._backend.on_host)
            return again

        with set_checkpoint_early_stop(False) if compared else nullcontext():
            output = self._backend.recompute(run, *args, **kwargs)
        moved = [weight for weight, version in zip(weights, versions) if version_of(weight) != version]
        if any(weight not in before.weights for weight in moved):
            raise self._done_twice("writes to one of its weights")
        runs_again = any(tensor.requires_grad for tensor in tensors_in(output))
        if runs_again and any(version_of(value) != version for value, version in inputs.items()):
            raise self._done_twice("changes its input in place")
        norms += _norms(output) if compared else []
        if first:
            before.weights = {weight: before.weights[weight] for weight in [*moved, *before.written_weights()]}
            self._written[training] = list(before.weights)
        return output

    def _done_twice(self, action: str) -> UsageError:
        return UsageError(
            f"the forward() of a {type(self._owners[0]).__name__} {action}, which running it again would do twice; "
            "drop --activation-checkpointing."
        )

    def _compare(self, first: list[Tensor], second: list[Tensor], at_once: bool) -> None:
        tolerance = 1e-5 if self._backend.on_host else 1e-2  # an accelerator's kernels need not repeat their bits
        for one, other in zip(first, second):
            self._differed = self._differed | ((one - other).abs() > tolerance * other)
        if at_once:
            self._refuse_if_differed()

    def check_runs_agreed(self) -> None:
        """Refuse a difference at any call so far. This waits for the device, so call it where the host does anyway."""
        if self._always_compared:
            self._refuse_if_differed()

    def _refuse_if_differed(self) -> None:
        if self._differed.cpu():
            raise UsageError(
                f"the forward() of a {type(self._owners[0]).__name__} gives another result when it is run again in "
                "backward, so it reads state outside itself that has changed since. Pass that value as an argument, "
                "or drop --activation-checkpointing."
            )


def _has_users_code(function: Callable[..., Any], owners: Sequence[nn.Module]) -> bool:
    """Whether a layer, a hook or a function that a layer holds comes from outside the well-known libraries."""
    code: list[object] = [function]
    for module in (module for owner in owners for module in owner.modules()):
        code += [type(module).forward, *forward_hooks(module), *filter(callable, attributes(module).values())]
    packages = (getattr(getattr(each, "func", each), "__module__", None) or "torch" for each in code)
    return any(package.partition(".")[0] not in _LIBRARIES for package in packages)


def _aliases(args: Sequence[Any]) -> list[Any]:
    """Views in place of the tensors, so that a block which differentiates by its input calls its hooks only once."""
    plain = (each for each in args if type(each) is Tensor and each.requires_grad and each.layout == torch.strided)
    views = {id(each): each.view_as(each) for each in plain if not vars(each) and not each.is_nested}
    return [views.get(id(each), each) for each in args]


def _norms(output: Any) -> list[Tensor]:
    """Of the results that gradients flow through."""
    results = [each.detach() for each in tensors_in(output) if each.requires_grad and each.layout == torch.strided]
    return [torch.linalg.vector_norm(local_part(each)) for each in results]
