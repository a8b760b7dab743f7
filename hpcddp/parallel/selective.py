"""Selective recomputation: a block that backward runs again keeps the results that cost the most to compute.

`keeps` is the one rule. Uncompiled, a dispatch mode follows it, and otherwise the compiler does.
"""

from collections import deque
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from hpcddp.compat import dispatch_mode, named_argument, written_arguments
from hpcddp.tensors.nested import map_leaves, tensors_in

# Each with the place of the operand whose last dimension is the result's.
_PRODUCTS = {"aten::mm": 1, "aten::addmm": 2, "aten::_grouped_mm": 1, "aten::_scaled_mm": 1}
_ATTENTION = ("aten::_scaled_dot_product", "aten::_flash_attention_f", "torch_attn::_varlen_attn", "flex_attention")


def keeps(level: str, width: int, operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether `--keep-activations` keeps this call's result, in a block whose input has this last dimension."""
    name = operator.name()
    if name in _PRODUCTS:
        return level == "products" or (level == "narrow" and args[_PRODUCTS[name]].shape[-1] <= width)
    if name == "aten::convolution":
        return level == "products"
    # Without the numbers that attention's dropout draws, all later dropout would draw others than it first did.
    attends = name.startswith(_ATTENTION) and "backward" not in name
    return attends and not named_argument(operator, args, kwargs, "dropout_p")


def width_of(args: Any, kwargs: Any) -> int:
    """The last dimension of a block's input."""
    first = next(tensors_in((args, kwargs)), None)
    return first.shape[-1] if first is not None and first.dim() else 0


def compilers_contexts(level: str, width: int) -> Any:
    """The `context_fn` of torch's `checkpoint`, inside a compiled function."""
    return partial(create_selective_checkpoint_contexts, partial(_policy, level, width))


def _policy(level: str, width: int, context: object, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    summed = operator.name() == "hpcddp::collective" and args[1] != "all_gather"  # which need not be sent again then
    kept = summed or keeps(level, width, operator, args, kwargs)
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE


class KeptResults(dispatch_mode()):  # type: ignore[misc]
    """The context of an uncompiled block's first run, and then of its second, which is handed the first's results.

    torch's own contexts raise if a kept result is changed in place, as by ReLU(inplace=True). This computes it again.
    """

    supports_higher_order_operators = True

    def __init__(self, level: str, width: int) -> None:
        super().__init__()
        self._keeps, self._first = partial(keeps, level, width), True
        self._results: deque[Any] = deque()

    def __exit__(self, *error: object) -> Any:
        if not self._first:
            self._results.clear()  # a second run may stop early, and a third computes everything
        self._first = False
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kept = self._keeps(operator, args, kwargs)
        if not self._first:
            result = self._results.popleft() if kept and self._results else None
            return operator(*args, **kwargs) if result is None else result
        for written in tensors_in(written_arguments(operator, args, kwargs)):
            self._results = deque(None if _shares_memory(result, written) else result for result in self._results)
        result = operator(*args, **kwargs)
        if kept:
            self._results.append(map_leaves(Tensor.detach, result))
        return result


def _shares_memory(result: Any, tensor: Tensor) -> bool:
    dense = (each for each in tensors_in(result) if each.layout == tensor.layout == torch.strided)
    return any(each.untyped_storage() is tensor.untyped_storage() for each in dense)
