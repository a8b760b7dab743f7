"""An embedding, an output layer and a cross-entropy that are split by vocabulary, so that no rank has all logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpcddp.backends.group import Group
from hpcddp.parallel.tensor import collectives
from hpcddp.tensors.nested import map_leaves, tensors_in

# What logits answer from their own slice, and what they compute slice by slice.
_ASKED_OF_SLICE = set(
    "dtype device layout requires_grad grad_fn is_leaf is_cpu is_cuda is_meta is_sparse is_nested ndim dim "
    "is_floating_point is_complex is_contiguous element_size register_hook _base".split()
)
_ELEMENTWISE = set(
    "float double bfloat16 half to contiguous clone detach tanh neg add sub mul div __add__ __radd__ __sub__ __mul__ "
    "__rmul__ __truediv__".split()
)
_RESHAPING = {"view", "reshape", "flatten"}


class Softmax(NamedTuple):
    """One rank's columns of a softmax over the whole vocabulary, with a row for each token."""

    exponentials: Tensor  # of the logits, less each row's largest
    largest: Tensor
    sums: Tensor  # of all ranks' exponentials
    columns: Tensor  # of the targets, as `Vocabulary.locate` gives them
    here: Tensor

    def gradient(self, of_normaliser: Tensor, of_target: Tensor, in_place: bool = False) -> Tensor:
        """The logits' gradient of `of_normaliser * logsumexp(logits) - of_target * logits[target]`.

        Equal factors give that of the cross-entropy. `in_place` writes it over the exponentials.
        """
        factor = of_normaliser / self.sums
        spread = self.exponentials.mul_(factor) if in_place else self.exponentials * factor
        if torch.compiler.is_compiling():  # which fuses this, and for a scatter would write all of `spread` to memory
            chosen = torch.arange(spread.shape[1], device=spread.device) == self.columns
            return spread.sub_(chosen * (of_target * self.here))
        return spread.scatter_add_(1, self.columns, -of_target * self.here)


class Vocabulary:
    """How a vocabulary is split over a group. Each rank has as many rows, the last of them perhaps padding."""

    def __init__(self, size: int, group: Group, device: torch.device) -> None:
        self.size, self.group, self.rows = size, group, -(-size // group.size)
        # As tensors on the device, so that all ranks trace the same graph.
        first = group.index * self.rows
        self.first = torch.tensor([first]).to(device)
        self.padding = (torch.arange(first, first + self.rows) >= size).to(device) if size % group.size else None

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row on this rank, or 0; and whether it is on this rank."""
        rows = ids - self.first.reshape(())
        here = (rows >= 0) & (rows < self.rows)
        return rows * here, here

    def check(self, ids: Tensor, ignored: int = 0) -> None:
        """Where reading is free, fail as torch does on an id that no rank has."""
        if ids.is_cpu and (wrong := ids[((ids < 0) | (ids >= self.size)) & (ids != ignored)]).numel():
            raise IndexError(f"token {wrong[0].item()} is out of range for a vocabulary of {self.size}")

    def cross_entropy(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Softmax]:
        """Each row's loss, and what its gradient needs. It overwrites `logits`, which are this rank's columns.

        Targets that another rank has are masked and not left out, so that all shapes stay fixed.
        """
        if self.padding is not None:
            logits.masked_fill_(self.padding, torch.finfo(logits.dtype).min / 2)
        largest = logits.amax(1, keepdim=True)
        self.group.all_reduce([largest], "max")
        columns, here = self.locate(target.unsqueeze(1))
        chosen = logits.sub_(largest).gather(1, columns).masked_fill(~here, 0)
        sums = torch.cat([logits.exp_().sum(1, keepdim=True), chosen], 1)
        self.group.all_reduce([sums])
        return sums[:, 0].log() - sums[:, 1], Softmax(logits, largest, sums[:, :1], columns, here)


class VocabularyEmbedding:
    """The forward() of an embedding that has some of the rows."""

    def __init__(self, module: nn.Embedding, vocabulary: Vocabulary) -> None:
        self._forward, self._vocabulary, self._padding_id = module.forward, vocabulary, module.padding_idx
        module.padding_idx = None

    def __call__(self, input: Tensor) -> Tensor:
        self._vocabulary.check(input)
        rows, here = self._vocabulary.locate(input)
        found = self._forward(rows) * here.unsqueeze(-1)
        if self._padding_id is not None:
            found = torch.where((input == self._padding_id).unsqueeze(-1), found.detach(), found)
        return collectives.all_reduce(found, self._vocabulary.group)


class VocabularyHead:
    """The forward() of an output layer that has some of the rows."""

    def __init__(self, module: nn.Module, vocabulary: Vocabulary) -> None:
        self._forward, self._vocabulary = module.forward, vocabulary

    def __call__(self, input: Tensor) -> Tensor:
        part = self._forward(collectives.copy_to_slices(input, self._vocabulary.group))
        return SplitLogits.of(part, self._vocabulary)


class SplitLogits(Tensor):
    """Behaves as the whole logits. Whatever cannot be done slice by slice gathers them, which costs only memory."""

    part: Tensor
    vocabulary: Vocabulary
    gathered: Tensor | None

    @staticmethod
    def of(part: Tensor, vocabulary: Vocabulary) -> "SplitLogits":
        logits = (torch.empty(0) if hasattr(part, "fake_mode") else part).as_subclass(SplitLogits)  # as in a plan
        vars(logits).update(part=part, vocabulary=vocabulary, gathered=None)
        return logits

    def whole(self) -> Tensor:
        """A plain tensor of all the logits. From now on it stands for these, since it may be changed in place."""
        if self.gathered is None:
            with torch.set_grad_enabled(self.part.requires_grad):
                padded = collectives.all_gather(self.part, self.vocabulary.group, -1)
                self.gathered = padded[..., : self.vocabulary.size].contiguous()
        return self.gathered

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__, kwargs or {}
        if args and isinstance(args[0], cls) and args[0].gathered is None:
            result = _on_slice(args[0], name, function, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        args, kwargs = map_leaves(cls.whole, (args, kwargs), cls)
        return function(*args, **kwargs)


def _on_slice(logits: SplitLogits, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    part, vocabulary = logits.part, logits.vocabulary
    if name in _ASKED_OF_SLICE:
        return function(part, *args, **kwargs)
    if name == "cross_entropy":
        return _cross_entropy(logits, *args, **kwargs)
    if any(True for _ in tensors_in((args, kwargs))):
        return NotImplemented
    outline = torch.empty(*part.shape[:-1], vocabulary.size, device="meta")
    if name in ("shape", "size", "numel", "__len__"):
        return function(outline, *args, **kwargs)
    if name in _ELEMENTWISE and not (name == "to" and function(part, *args, **kwargs).device != part.device):
        return SplitLogits.of(function(part, *args, **kwargs), vocabulary)
    if name in _RESHAPING and not any(isinstance(arg, torch.dtype) for arg in args):
        shape = function(outline, *args, **kwargs).shape
        if shape[-1] == vocabulary.size:
            return SplitLogits.of(part.reshape(*shape[:-1], vocabulary.rows), vocabulary)
    if name == "__getitem__" and _keeps_last_dimension(args[0], part.dim()):
        return SplitLogits.of(part[args[0]], vocabulary)
    return NotImplemented


def _keeps_last_dimension(index: Any, dims: int) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    if not all(item is ... or isinstance(item, int | slice) for item in items):
        return False
    return items[-1] in (..., slice(None)) or (... not in items and len(items) < dims)


def _cross_entropy(
    logits: SplitLogits,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    **others: Any,
) -> Any:
    plain = weight is None and all(value is None or value == 0.0 for value in others.values())
    if not plain or logits.part.dim() != 2 or target.is_floating_point():
        return NotImplemented
    logits.vocabulary.check(target, ignore_index)
    counted = target != ignore_index
    losses = _CrossEntropy.apply(logits.part, target, logits.vocabulary) * counted
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counted.sum()


class _CrossEntropy(torch.autograd.Function):
    """The cross-entropy of split logits. It keeps one tensor of the slice's size for backward."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, target: Tensor, vocabulary: Vocabulary) -> Tensor:
        logits = part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
        losses, softmax = vocabulary.cross_entropy(logits, target)
        ctx.save_for_backward(*softmax)
        return losses

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        factor = gradients[0].unsqueeze(1)
        return Softmax(*ctx.saved_tensors).gradient(factor, factor), None, None


def whole_logits(value: Any) -> Any:
    """A model's output with any split logits gathered. Every tensor rank must call it."""
    return map_leaves(SplitLogits.whole, value, SplitLogits)
