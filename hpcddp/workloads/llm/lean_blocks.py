"""Blocks that keep only the results of their products and attention for backward, which is about half as much.

Norms, rotations and activation functions run again. The bits are the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from hpcddp.parallel.blocks import find_blocks

LEAST_ELEMENTS = 1 << 18  # of a block's input; with fewer, following each operator costs more than the memory is worth


def _keep_products(context: object, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    kept = operator.name() in ("aten::mm", "aten::addmm") or "scaled_dot_product" in operator.name()
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE


class LeanForward:
    """The forward() of a block, which is lean whenever `wanted()` says so."""

    def __init__(self, forward: Callable[..., Any], wanted: Callable[[], bool]) -> None:
        self._forward, self._wanted = forward, wanted

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() and self._wanted()):
            return self._forward(*args, **kwargs)
        contexts = partial(create_selective_checkpoint_contexts, _keep_products)
        return checkpoint(partial(self._forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)


def make_lean(model: nn.Module, wanted: Callable[[], bool]) -> None:
    """A block whose forward() has been replaced already, as by activation checkpointing, is left alone."""
    for block in find_blocks(model, by_size=False):
        if "forward" not in vars(block):
            block.forward = LeanForward(block.forward, wanted)


def is_exact_when_lean(model: Any, inputs: dict[str, Any]) -> bool:
    """Tried on a small model, which stays lean. It fails in a family that changes a product in place."""

    def gradients() -> list[torch.Tensor]:
        with torch.enable_grad():
            total = model.requires_grad_()(**inputs).logits.square().sum()
            return list(torch.autograd.grad(total, list(model.parameters()), materialize_grads=True))

    try:
        expected = gradients()
        make_lean(model, lambda: True)
        return all(map(torch.equal, gradients(), expected))
    except Exception:
        return False
