"""What ranks that compute together give each other. One that gets right bits and sends wrong ones is at fault."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from hpcddp.backends.group import Group
from hpcddp.parallel.model import ParallelModel
from hpcddp.patches import wrapped
from hpcddp.tensors.nested import tensors_in

_GATHER_INTO = ("all_gather_into_tensor", "all_gather_single")
_OF_TORCH = [*_GATHER_INTO, "all_gather", "all_gather_object", "all_reduce", "all_to_all", "all_to_all_single"]
_OF_TORCH += ["broadcast", "gather", "reduce", "reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"]


class Exchanges:
    """Calls `add(kind, name, tensor)` with each tensor that is "sent" or "received" while it is `watching`."""

    def __init__(
        self, model: ParallelModel, add: Callable[[str, str, Tensor], None], in_forward: Callable[[], bool]
    ) -> None:
        self._model, self._add, self._in_forward = model, add, in_forward
        self.joined = False  # a forward pass or a loss has talked to another data rank

    @contextmanager
    def watching(self) -> Iterator[None]:
        model = self._model
        groups = [group for group in model.backend.groups() if group.size > 1]
        users = model.mesh.data_size > 1 and not model.compiled_whole  # the compiler would trace the stand-ins
        for group in groups:
            group.observer = self._observe
        try:
            with wrapped(dist, _OF_TORCH if users else (), self._torch_collective):
                yield
        finally:
            for group in groups:
                group.observer = None

    def _observe(self, group: Group, kind: str, name: str, tensors: Sequence[Tensor]) -> None:
        mesh = self._model.mesh
        if self._in_forward() and mesh.at(group.ranks[0]).data_rank != mesh.at(group.ranks[-1]).data_rank:
            self.joined = True
        for tensor in tensors:
            self._add(kind, name, tensor)

    def _torch_collective(self, name: str, collective: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._in_forward() and not self._gathers_weights(name, list(tensors_in((args, kwargs)))):
            self.joined = True
        return collective(*args, **kwargs)

    def _gathers_weights(self, name: str, tensors: list[Tensor]) -> bool:
        """Whether the call is FSDP's own, which gathers in place: its input is a slice of its output."""
        if self._model.config.strategy != "fsdp" or name not in _GATHER_INTO:
            return False
        return tensors[0].untyped_storage() is tensors[1].untyped_storage()
