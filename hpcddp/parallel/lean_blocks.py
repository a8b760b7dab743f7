"""A light kind of recomputation: a block keeps only the results of its products and its attention for backward.

That is about half of what it would keep. Norms, rotations and activation functions run again, and give the same bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hpcddp.parallel.blocks import find_blocks
from hpcddp.parallel.selective import KeptResults
from hpcddp.tensors.nested import tensors_in

LEAST_ELEMENTS = 1 << 18  # of a block's input; with fewer, following each operator costs more than the memory is worth


def make_lean(model: nn.Module, least_elements: int | None = None) -> None:
    """Makes each block lean, in those calls whose input is large enough for it to pay."""
    for block in find_blocks(model, by_size=False):
        block.forward = _Lean(block.forward, LEAST_ELEMENTS if least_elements is None else least_elements)


class _Lean:
    def __init__(self, forward: Callable[..., Any], least_elements: int) -> None:
        self._forward, self._least_elements = forward, least_elements

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or next(tensors_in((args, kwargs))).numel() < self._least_elements:
            return self._forward(*args, **kwargs)
        kept = KeptResults("products", 0)
        return checkpoint(partial(self._forward, **kwargs), *args, use_reentrant=False, context_fn=lambda: (kept, kept))
