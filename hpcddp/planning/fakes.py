"""Running a model on fake tensors, which have shapes and no values, and so take no memory."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpcddp.compat import fake_tensor, fake_tensor_mode, written_arguments
from hpcddp.tensors.nested import map_leaves, tensors_in


class Fakes(nn.Module):
    """Lends a model fake weights. What its code makes from nothing stays real, as that may go into a cache."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.mode = model, fake_tensor_mode()
        self.tensors: dict[str, Tensor] = {name: self.like(buffer) for name, buffer in self.named_buffers()}
        for name, weight in self.named_parameters():
            self.tensors[name] = nn.Parameter(self.like(weight), weight.requires_grad)

    def like(self, tensor: Tensor) -> Tensor:
        """A fake tensor of this one's shape and type."""
        return fake_tensor(self.mode, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))

    def run(self, work: Callable[[], Any]) -> Any:
        """Calls `work` while the model has the fake weights."""
        return torch.func.functional_call(self, self.tensors, (work,))

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Operators:
    """Calls operators on fake and real tensors, so that code which reads positions or routes tokens finds values.

    Real operands give a real result, unless it would be as large as a mask. The choices of `topk` are real too, and
    fall evenly on all candidates. torch takes a millisecond to find a fake result's shape, so each is remembered.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def call(self, mode: Any, most_real: float, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`mode` is that of the fake tensors, and `most_real` the most elements that a real result may have."""
        operands = list(tensors_in(args)) + list(tensors_in(kwargs) if kwargs else ())
        real = not any(hasattr(each, "fake_mode") for each in operands)
        if real and (most_real == math.inf or operator.is_view or written_arguments(operator, args, kwargs)):
            return operator(*args, **kwargs)
        if operator.name() == "aten::_grouped_mm":  # whose shape torch knows only in bfloat16
            left, right, ends = args[:3]
            return left.new_empty(*([len(ends)] if right.dim() == 2 else []), left.shape[-2], right.shape[-1])
        if torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        key = operator, real, _signature(args), _signature(list(kwargs.items()))
        if key not in self._results:
            try:
                with mode:
                    self._results[key] = map_leaves(partial(_Result.of, operands), operator(*args, **kwargs))
            except RuntimeError:
                if not real:
                    raise
                self._results[key] = None  # its size depends on the values
        results = self._results[key]
        described = list(results) if isinstance(results, tuple | list) else [results]
        usable = all(isinstance(each, _Result) for each in described)
        if not usable or (real and all(math.prod(each.shape) <= most_real for each in described)):
            return operator(*args, **kwargs)
        output = map_leaves(lambda result: result.make(mode, operands), results, _Result)
        if operator is torch.ops.aten.topk.default:
            candidates = args[0].shape[args[2] if len(args) > 2 else -1]
            return output[0], torch.arange(output[1].numel()).remainder_(candidates).view(output[1].shape)
        return output


@dataclass(frozen=True)
class _Result:
    """One tensor that an operator gives."""

    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    source: int | None  # the number of the operand whose memory it has
    in_place: bool = False  # it is that operand

    @classmethod
    def of(cls, operands: list[Tensor], tensor: Tensor) -> "_Result | None":
        """None for a tensor that these fields do not describe."""
        if any(each.layout != torch.strided or each.is_complex() for each in (tensor, *operands)):
            return None
        sharing = (number for number, each in enumerate(operands) if each.untyped_storage() is tensor.untyped_storage())
        source = next(sharing, None)
        in_place = source is not None and operands[source] is tensor
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype, source, in_place)

    def make(self, mode: Any, operands: list[Tensor]) -> Tensor:
        """The result for these operands."""
        if self.source is None:
            return fake_tensor(mode, torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta"))
        if self.in_place:
            return operands[self.source]
        view, memory = torch.empty(0, dtype=self.dtype, device="meta"), operands[self.source].untyped_storage()
        return fake_tensor(mode, view.set_(memory, self.offset, self.shape, self.stride))


def _signature(value: Any) -> Any:
    """All of an operator's arguments that its result's shape and type may depend on."""
    if isinstance(value, Tensor):
        place = (value.stride(), value.storage_offset()) if value.layout == torch.strided else value.layout
        return type(value), value.shape, value.dtype, place
    return tuple(map(_signature, value)) if isinstance(value, tuple | list) else (type(value), value)
