"""Under sequence parallelism a layer keeps only this rank's tokens of its input, and backward gathers them again.

Otherwise the inputs of attention and of the MLP would stay whole on every rank, and outweigh all that is split.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpcddp.backends.group import Group
from hpcddp.compat import version_of
from hpcddp.parallel.tensor import collectives

_SOURCE = "hpcddp_gathered_from"  # the attribute of a tensor that has been gathered


class _Source:
    """The part that a tensor was gathered from. All layers that took it share one more gather."""

    def __init__(self, part: Tensor, group: Group, dim: int, version: int) -> None:
        self._part, self._group, self._dim, self.version = part.detach().clone(), group, dim, version
        self._whole: Tensor | None = None

    def view(self, *place: Any) -> Tensor:
        if self._whole is None:
            self._whole = collectives.all_gather(self._part, self._group, self._dim)
        return self._whole.as_strided(*place)


def note_source(whole: Tensor, part: Tensor, group: Group, dim: int) -> None:
    """Lets `call_layer` do without a tensor that has just been gathered from these parts."""
    if torch.is_grad_enabled():
        vars(whole)[_SOURCE] = _Source(part, group, dim, version_of(whole))


def call_layer(layer: Callable[[Tensor], Tensor], whole: Tensor) -> Tensor:
    """`layer(whole)`, which keeps for backward only this rank's part of an input whose source is noted."""
    source = vars(whole).get(_SOURCE)
    if source is None or source.version != version_of(whole):
        return layer(whole)
    memory = id(whole.untyped_storage())  # autograd keeps the hooks, which must not keep the tensor

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if tensor.layout == torch.strided and id(tensor.untyped_storage()) == memory:
            return partial(source.view, tensor.shape, tensor.stride(), tensor.storage_offset())
        return tensor.detach().detach

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
        return layer(whole)
