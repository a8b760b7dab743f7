"""Giving the user's code in the backward pass the gradients that it would get in one process.

Backward runs on a microbatch's summed loss, which is harmless only to code that is linear in the gradient. So hooks on
parameters wait for the reduced gradient, and where there is other such code, the loss is divided beforehand.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpcddp.compat import backward_hooks, gradient_hooks, python_function_of
from hpcddp.errors import UsageError
from hpcddp.parallel.gradient_sync import GradientSync
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.validate import hook_on_shard
from hpcddp.patches import replaced
from hpcddp.tensors.gradient_hooks import InternalHook
from hpcddp.tensors.nested import map_leaves, tensors_in


class _Deferred(InternalHook):
    """Keeps a hook's place in its table, so that its handle still removes it, and does nothing in backward."""

    def __init__(self, hook: Callable[[Tensor], Any]) -> None:
        self.hook = hook

    def __call__(self, value: Tensor | None) -> None:
        return None


class ParameterHooks:
    """Runs each hook on a parameter once a step, on the gradient of the global batch's mean loss."""

    def __init__(self, model: ParallelModel, sync: GradientSync) -> None:
        self._model, self._sync = model, sync
        self.hooked: set[str] = set()

    def defer(self) -> None:
        """Take over the hooks registered so far. Call before each step's first backward pass."""
        for name, parameter in self._model.parameters.items():
            for table in gradient_hooks(parameter):
                for key, hook in table.items() if table else ():
                    if isinstance(hook, InternalHook):
                        continue
                    if self._model.layouts[name].shape is not None:
                        raise hook_on_shard(name).on_every_rank()
                    assert table is not None
                    if self._sync.whole_gradients:
                        table[key] = _Deferred(hook)
                        self.hooked.add(name)
                    else:
                        table[key] = InternalHook(_if_linear, name, hook)

    def run(self) -> None:
        """Call once the gradients are reduced."""
        for name, parameter in self._model.parameters.items() if self.hooked else ():
            if name not in self.hooked or parameter.grad is None:
                continue
            before, after = ([*(table or {}).values()] for table in gradient_hooks(parameter))
            with torch.no_grad():
                for deferred in before:
                    changed = deferred.hook(parameter.grad) if isinstance(deferred, _Deferred) else None
                    if changed is not None:
                        parameter.grad = changed if changed.is_sparse else parameter.grad.copy_(changed.clone())
                for deferred in after:
                    if isinstance(deferred, _Deferred):
                        deferred.hook(parameter)


def _if_linear(name: str, hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
    """Where the reduction leaves only shards, a hook must run before it, and that is right only for a linear one."""
    if not getattr(hook, "hpcddp_linear", False) and not gradient.requires_grad:
        if not is_linear(hook, (torch.ones(gradient.shape).to(gradient.device),)):
            raise hook_on_shard(name)
        vars(hook)["hpcddp_linear"] = True
    return hook(gradient)


def is_linear(hook: Callable[..., Any], gradients: tuple[Any, ...]) -> bool:
    """Whether much larger and much smaller gradients only scale what a hook gives."""
    # Zeros, as from a microbatch that has nothing to count, would pass any hook.
    gradients = map_leaves(lambda values: values if values.is_sparse else values + (values == 0), gradients)

    def at(scale: float) -> list[Tensor]:
        scaled = map_leaves(lambda gradient: gradient * scale, gradients)
        result = hook(*scaled)
        return [tensor.cpu() / scale for tensor in tensors_in(scaled if result is None else result)]

    return all(torch.allclose(one, other, rtol=1e-2, atol=0) for one, other in zip(at(2.0**-10), at(2.0**10)))


def _is_users(code: object) -> bool:
    package = getattr(getattr(code, "func", code), "__module__", None) or ""
    return package.partition(".")[0] not in ("torch", "torch_xla", "hpcddp")


class LossScale:
    """The first forward pass shows whether backward has code of the user's: hooks on activations, or Functions.

    If so, each loss is divided by the first global batch's samples, which for a mean loss is exact. If not, nothing is.
    """

    def __init__(self, model: ParallelModel) -> None:
        self._model = model
        self.divisor = 1
        self._decided_after: int | None = None  # this many observed steps
        self._found = False
        self._nonlinear = False
        self._tried: set[object] = set()

    @property
    def decided(self) -> bool:
        """Whether this step's first forward pass is over, or the step is not one that is observed."""
        first = self._model.first_step
        return self._decided_after is not None and (self._decided_after == len(first.modes) or not first.pending)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The context of the first forward pass."""
        register_hook = Tensor.register_hook

        def noting(tensor: Tensor, hook: Callable[..., Any]) -> Any:
            if _is_users(hook):
                self.note_hook()
                hook = partial(self.try_hook, hook, ())
            return register_hook(tensor, hook)

        with replaced(Tensor, "register_hook", noting):  # under a function mode, blocks would be compiled anew
            yield

    def note_hook(self) -> None:
        self._found = True

    def try_hook(self, hook: Callable[..., Any], leading: tuple[Any, ...], *gradients: Any) -> Any:
        """Call a hook, and the first time learn whether it is linear."""
        result = hook(*leading, *gradients)
        if result is not None and hook not in self._tried:
            self._tried.add(hook)
            self._nonlinear |= not is_linear(partial(hook, *leading), gradients)
        return result

    def inspect(self, output: Any) -> None:
        """Look through the graph behind the first forward pass."""
        nodes = [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn is not None]
        seen = set(nodes)
        while nodes and not self._found:
            node = nodes.pop()
            function = python_function_of(node)
            self._found = function is not None and _is_users(function)
            fresh = {following for following, _ in node.next_functions if following is not None} - seen
            seen |= fresh
            nodes += fresh

    def decide(self, rows: int) -> None:
        """Call on every rank between the first forward pass and its backward, with this data rank's samples."""
        if self.decided:
            return
        model = self._model
        for module in model.root.modules():
            for table in backward_hooks(module):
                for key, hook in table.items():
                    self._found = True
                    if getattr(hook, "func", None) != self._try_module_hook:
                        table[key] = partial(self._try_module_hook, hook)
        everyone = model.channel.allgather((self._found, rows))
        samples = sum(theirs for _, theirs in everyone) // model.mesh.count("stage", "tensor")
        self.divisor = samples if any(found for found, _ in everyone) else 1
        self._found, self._decided_after = False, len(model.first_step.modes)

    def _try_module_hook(self, hook: Callable[..., Any], module: Any, *gradients: Any) -> Any:
        return self.try_hook(hook, (module,), *gradients)

    def check(self, count: Tensor | float) -> None:
        """Call on every rank with the step's true count."""
        if self.divisor != 1 and self._model.channel.any(self._nonlinear) and float(count) != self.divisor:
            raise UsageError(
                "a backward hook in the model is not linear in its gradient, so it needs that of the mean loss. But "
                f"this step's loss is a mean over {float(count):g}, which was not known in advance. Return the "
                "batch's mean from loss() and give each step one batch of one size, or clip with --clip-norm."
            ).on_every_rank()
