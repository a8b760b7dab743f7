"""Comparing a compiled function with the uncompiled one, forward and backward, on the arguments of a real call."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hpcddp.backends.base import Backend
from hpcddp.compat import own_parameters
from hpcddp.parallel.module_state import ModuleState
from hpcddp.tensors.nested import map_leaves, tensors_in

_LEAST_EPSILON = 2.0**-14  # devices approximate exp and tanh, and long sums add in other orders
_MARGIN = 2  # times the difference that a nudge makes, which is itself some three times that of an honest compiler


@dataclass(frozen=True)
class Trial:
    """A compiler rounds at other places, and how much that moves a result depends on the weights.

    So the uncompiled function also runs on values that are off by a rounding, and that difference sets the tolerance.
    """

    backend: Backend
    epsilon: float  # of the coarsest arithmetic in a block
    inspect: Callable[[Any], None]  # gets the uncompiled output, in whose graph the user's code can still be seen

    def compare(
        self, plain: Callable[..., Any], compiled: Callable[..., Any], block: nn.Module | None, args: Any, kwargs: Any
    ) -> str | None:
        """What differs, if anything does. It leaves no trace in the arguments, the block or the generators."""
        expected = self._results(plain, block, args, kwargs, inspected=True)
        noise = dict.fromkeys(expected, 0.0)
        if block is not None:
            noise = _distances(self._results(plain, block, args, kwargs, nudge=self.epsilon / 2), expected)
        for name, distance in _distances(self._results(compiled, block, args, kwargs), expected).items():
            size = _norm(expected[name])
            epsilon = max(torch.finfo(expected[name].dtype).eps, self.epsilon * (block is not None), _LEAST_EPSILON)
            # Where the uncompiled result is no number, the compiler is not to blame.
            if size < torch.inf and noise[name] < torch.inf and not distance <= _MARGIN * noise[name] + epsilon * size:
                return f"{name} differs from the uncompiled code's by {100 * distance / (size or 1):.2g}%"
        return None

    def _results(
        self,
        function: Callable[..., Any],
        block: nn.Module | None,
        args: Any,
        kwargs: Any,
        nudge: float = 0.0,
        inspected: bool = False,
    ) -> dict[str, Tensor]:
        """The outputs, and the gradients of a fixed random combination of them."""
        state = ModuleState([] if block is None else block.modules())
        try:
            with self.backend.seeded(0):
                leaves = {} if block is None else _lend_weights(block, nudge)
                first = next(tensors_in((args, kwargs)))
                own = _nudged(first, nudge) if first.is_floating_point() else first  # which may be written to
                if block is not None and own.is_floating_point():
                    leaves["its input"] = own.requires_grad_()
                args, kwargs = map_leaves(lambda tensor: own if tensor is first else tensor, (args, kwargs))
                with _gradients_if(block is not None):
                    output = function(*args, **kwargs)
                if inspected:
                    self.inspect(output)
                outputs = [each for each in tensors_in(output) if each.is_floating_point()]
                results = {f"its output {number}": each.detach() for number, each in enumerate(outputs)}
                return results | self._gradients([each for each in outputs if each.requires_grad], leaves)
        finally:
            state.restore()

    def _gradients(self, outputs: list[Tensor], leaves: dict[str, Tensor]) -> dict[str, Tensor]:
        if not (outputs and leaves):
            return {}
        self.backend.reseed(1)
        upstream = [torch.randn(each.shape, dtype=each.dtype, device=each.device) for each in outputs]
        with torch.autocast(self.backend.device.type, enabled=False):
            found = torch.autograd.grad(outputs, list(leaves.values()), upstream, materialize_grads=True)
        return {f"the gradient of {name}": gradient for name, gradient in zip(leaves, found)}


def _gradients_if(wanted: bool) -> AbstractContextManager[Any]:
    return torch.enable_grad() if wanted else nullcontext()


def _lend_weights(block: nn.Module, nudge: float) -> dict[str, Tensor]:
    """Gives the block copies of its trained weights, on which nothing hooks or accumulates, and returns those."""
    lent: dict[Tensor, Tensor] = {}
    for module in block.modules():
        table = own_parameters(module)
        for name, weight in table.items():
            if weight is not None and weight.requires_grad and weight not in lent:
                # Behind a weight of zeros, such as a new adapter has, a wrong gradient would not show.
                values = torch.where(weight.any(), weight, 0.02 * torch.randn_like(weight))
                lent[weight] = nn.Parameter(_nudged(values, nudge))
            table[name] = lent.get(weight, weight)
    return {name: weight for name, weight in block.named_parameters() if weight.requires_grad}


def _nudged(tensor: Tensor, share: float) -> Tensor:
    """A copy, with each value off by about this share. It draws as many random numbers whatever the share."""
    return torch.randn_like(tensor).mul_(share).mul_(tensor).add_(tensor)


def _distances(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    return {name: _norm(found[name] - plain) for name, plain in expected.items()}


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))
