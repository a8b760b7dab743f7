"""A copy of a model on the meta device, in which one block stands for all others of its kind."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpcddp.parallel.blocks import find_blocks
from hpcddp.parallel.copying import copy_model
from hpcddp.parallel.module_state import attributes

_SETTINGS = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Abridged:
    """`stands_for` has the original's modules, by their path in the copy, that each of its blocks does the work of."""

    model: nn.Module
    stands_for: dict[str, list[nn.Module]]


def abridge(model: nn.Module, every_block: bool) -> Abridged:
    """Only a Hugging Face model loses blocks, since each of those is known to give what it takes."""
    blocks, paths = find_blocks(model, by_size=False), {module: path for path, module in model.named_modules()}
    shortened = not every_block and hasattr(getattr(model, "config", None), "model_type")
    kinds: dict[Hashable, list[nn.Module]] = {}
    for number, block in enumerate(blocks):
        # The first block may need no gradient for its input, and it is where a sequence is split.
        key = (paths[block].rpartition(".")[0], _kind(block)) if shortened and number else number
        kinds.setdefault(key, []).append(block)
    groups = list(kinds.values())
    classes = Counter(type(group[0]) for group in groups)
    for group in groups[:]:
        if classes[type(group[0])] == 1 and len(group) > 1:  # a module is a block only beside another of its class
            groups.append([group.pop(0)])
    skip = _Skip()
    copies: dict[int, Any] = {id(block): skip.in_place_of(block) for group in groups for block in group[:-1]}
    for module in model.modules():
        copies |= {id(value): value for value in vars(module).values() if isinstance(value, Tensor) and value.grad_fn}
    copies |= {id(buffer): _on_meta(buffer) for buffer in model.buffers()}
    for weight in model.parameters():
        copies[id(weight)] = nn.Parameter(_on_meta(weight), weight.requires_grad)
    short = copy_model(model, copies)
    if len(groups) < len(blocks):
        first = short.get_submodule(paths[blocks[0]])
        first.forward = partial(skip.imitating, first.forward)
    return Abridged(short, {paths[group[-1]]: group for group in groups})


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _kind(block: nn.Module) -> Hashable:
    """What is the same in blocks that do the same work: classes, shapes and settings, but for their own number."""
    settings = [
        (type(module), *(item for item in _settings(module).items() if not item[0].endswith(("idx", "index", "_id"))))
        for module in block.modules()
    ]
    return *settings, *((weight.shape, weight.dtype, weight.requires_grad) for weight in block.parameters())


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in attributes(module).items() if isinstance(value, _SETTINGS)}


class _Skip:
    """The forward() of the blocks that are left out. It passes hidden states on in the form that the first one does."""

    others: int | None = None  # the further results in a block's tuple; None if it returns a tensor

    def in_place_of(self, block: nn.Module) -> nn.Module:
        skipped = nn.Identity()
        vars(skipped).update(_settings(block), forward=self)  # a model may ask a block for its type of attention
        return skipped

    def imitating(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self.others = None if isinstance(output, Tensor) else len(output) - 1
        return output

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        return hidden if self.others is None else (hidden, *[None] * self.others)
