"""Gradients that a script does not clear between steps."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from hpcddp.checks.health.mistakes import Mistake
from hpcddp.compat import is_dtensor, shard_of, version_of
from hpcddp.tensors.gradient_hooks import GradientHooks, InternalHook

_STEPS = 8  # that are followed, after the first
_FEWEST = 2


def _identity(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), version_of(gradient))


def _holds_values(gradient: Tensor | None) -> bool:
    if gradient is None:
        return False
    values = shard_of(gradient).detach()
    return bool((values if values.layout is torch.strided else values.to_sparse_coo().coalesce().values()).any())


class Clearing:
    """Make it just after the first step. A step is stale if none of its backward passes began from nothing."""

    def __init__(self, models: nn.Module, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = {name: each for name, each in parameters.items() if each.requires_grad and each.is_leaf}
        self._arriving: dict[str, bool] = {}  # torch.autograd.grad calls the first hook too, and adds to nothing
        self._stale: dict[str, bool] = {}
        self._counts: Counter[str] = Counter()
        self._steps = 0
        self._left = {name: _identity(each.grad) for name, each in self._parameters.items()}
        sharded = [(name, each) for name, each in self._parameters.items() if is_dtensor(each)]
        self._removals = [GradientHooks(models, sharded, self._before_adding).remove]
        for name, parameter in self._parameters.items():
            self._removals += [
                parameter.register_hook(InternalHook(self._before_adding, name)).remove,
                parameter.register_post_accumulate_grad_hook(partial(self._after_adding, name)).remove,
            ]

    def _before_adding(self, name: str, *_: Tensor) -> None:
        gradient = self._parameters[name].grad
        # In a GAN another loss may add to what was left, before zero_grad() and the passes that count.
        suspect = self._stale[name] if name in self._stale else _identity(gradient) == self._left[name]
        self._arriving[name] = suspect and _holds_values(gradient)

    def _after_adding(self, name: str, _: Tensor) -> None:
        if name in self._arriving:
            self._stale[name] = self._arriving.pop(name)

    def count_step(self) -> None:
        """The optimizer has stepped."""
        if not self._parameters:
            return
        self._counts.update(name for name, stale in self._stale.items() if stale)
        self._steps, self._stale, self._arriving = self._steps + 1, {}, {}
        self._left = {name: _identity(each.grad) for name, each in self._parameters.items()}
        if self._steps == _STEPS:
            self.close()

    def close(self) -> None:
        """Take the hooks off, and let go of the parameters."""
        while self._removals:
            self._removals.pop()()
        self._parameters = {}

    def mistakes(self) -> list[Mistake]:
        """What has been seen so far."""
        names = [name for name, count in self._counts.items() if count >= _FEWEST]
        if not names:
            return []
        evidence = (
            f"In {self._counts[names[0]]} of the {self._steps} steps after the first, backward added to the gradient "
            f"of {names[0]} that the step before had used."
        )
        return [Mistake("gradients_not_cleared", evidence, names)]
