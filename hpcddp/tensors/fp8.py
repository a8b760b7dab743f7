"""A linear layer's three products with operands of 8 bits: e4m3 for inputs and weights, and e5m2 for gradients.

Each operand is divided by one scale, from its largest value. That scale is a power of two, which changes no digit. So
a value rounds alike in any microbatch and any slice of a weight, unless it is tiny beside the largest.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hpcddp.compat import scaled_mm

MULTIPLE = 16  # of which a GPU needs the sizes to be


class Scaled(NamedTuple):
    """A matrix that is `values * scale`."""

    values: Tensor
    scale: Tensor

    @classmethod
    def of(cls, matrix: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> "Scaled":
        matrix = matrix.bfloat16()  # as fsdp would gather a weight
        if scale is None:
            scale = (matrix.abs().amax().float().clamp(min=1e-30) / torch.finfo(dtype).max).log2().ceil().exp2()
        return cls((matrix.float() * scale.reciprocal()).to(dtype), scale)

    def t(self) -> "Scaled":
        return Scaled(self.values.t(), self.scale)


Multiply = Callable[[Scaled, Scaled, bool], Tensor]  # the flag says that it is the forward pass's product


def on_device(left: Scaled, right: Scaled, forward: bool) -> Tensor:
    """The product by the device's own 8-bit kernel, in bfloat16. Only forward's sums are short enough to do fast."""
    rows, columns = left.values.contiguous(), right.values.t().contiguous().t()
    return scaled_mm(rows, columns, left.scale, right.scale, fast=forward)


def plainly(left: Scaled, right: Scaled, forward: bool) -> Tensor:
    """The same product by ordinary arithmetic, for the checks to compare with."""
    return (left.values.float() * left.scale) @ (right.values.float() * right.scale)


class _Product(torch.autograd.Function):
    """It keeps the weight itself for backward, since fsdp could not free a copy."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, multiply: Multiply) -> Tensor:
        left, right = Scaled.of(rows, torch.float8_e4m3fn), Scaled.of(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(left.values if weight.requires_grad else None, left.scale, weight, right.scale)
        ctx.multiply = multiply
        return multiply(left, right.t(), True)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        rows, rows_scale, weight, weight_scale = ctx.saved_tensors
        upstream, of_rows, of_weight = Scaled.of(gradients[0], torch.float8_e5m2), None, None
        if ctx.needs_input_grad[0]:
            of_rows = ctx.multiply(upstream, Scaled.of(weight, torch.float8_e4m3fn, weight_scale), False)
        if ctx.needs_input_grad[1]:
            of_weight = ctx.multiply(upstream.t(), Scaled(rows, rows_scale), False)
        return of_rows, of_weight, None


def linear(multiply: Multiply, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in fp8. The sizes may be any, since zeros are added where a GPU needs them."""
    rows, (outputs, inputs) = input.reshape(-1, input.shape[-1]), weight.shape
    count = rows.shape[0]
    if outputs % MULTIPLE or inputs % MULTIPLE:
        rows = F.pad(rows, (0, -inputs % MULTIPLE))
        weight = F.pad(weight, (0, -inputs % MULTIPLE, 0, -outputs % MULTIPLE))
    # Only the weight's gradient is a sum over rows. A compiled block must not depend on whether their number divides.
    if weight.requires_grad and (torch.compiler.is_compiling() or count % MULTIPLE):
        rows = F.pad(rows, (0, 0, 0, -count % MULTIPLE))
    result: Tensor = _Product.apply(rows, weight, multiply)[:count, :outputs].reshape(*input.shape[:-1], outputs)
    return result if bias is None else result + bias.to(result.dtype)
