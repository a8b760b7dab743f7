"""What ranks that compute together give each other. One that gets right bits and sends wrong ones is at fault."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor

from hpcddp.backends.group import Group
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.stage_link import Message, StageLink

_OF_GROUPS = ("all_reduce", "all_gather", "reduce_scatter")
_OF_TORCH = [*_OF_GROUPS, "all_gather_into_tensor", "all_gather_single", "all_gather_object", "all_to_all", "broadcast"]
_OF_TORCH += ["all_to_all_single", "gather", "reduce", "reduce_scatter_tensor", "reduce_scatter_single"]
# The collectives of these packages move weights, or serve a `Group` that is watched itself.
_PLUMBING = ("torch.distributed.fsdp", "torch_xla", "hpcddp.parallel.fsdp", "hpcddp.backends")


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
        with ExitStack() as stack:
            for group in model.backend.groups() if model.mesh.size > 1 else ():
                for name in _OF_GROUPS if group.size > 1 else ():
                    stack.enter_context(
                        patch.object(group, name, partial(self._collective, group, getattr(group, name)))
                    )
            if model.mesh.stage > 1:
                stack.enter_context(patch.object(StageLink, "send", self._sending(StageLink.send)))
                stack.enter_context(patch.object(StageLink, "receive", self._receiving(StageLink.receive)))
            if model.mesh.data_size > 1 and not model.config.compile:  # the compiler would trace the stand-ins
                for name in filter(partial(hasattr, dist), _OF_TORCH):
                    stack.enter_context(patch.object(dist, name, partial(self._users_call, getattr(dist, name))))
            yield

    def _collective(self, group: Group, method: Callable[..., Any], tensors: Sequence[Tensor], *more: Any) -> Any:
        caller, mesh = _caller(), self._model.mesh
        if caller.startswith(_PLUMBING):
            return method(tensors, *more)
        if self._in_forward() and mesh.at(group.ranks[0]).data_rank != mesh.at(group.ranks[-1]).data_rank:
            self.joined = True
        for tensor in tensors:
            self._add("sent", caller, tensor)
        result = method(tensors, *more)
        for tensor in tensors if result is None else result:
            self._add("received", caller, tensor)
        return result

    def _users_call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.joined |= self._in_forward() and not _caller().startswith(_PLUMBING)
        return function(*args, **kwargs)

    def _sending(self, send: Callable[..., None]) -> Callable[..., None]:
        def watched(link: StageLink, message: object, stage: int) -> None:
            self._add_message("sent", message, stage)
            send(link, message, stage)

        return watched

    def _receiving(self, receive: Callable[..., Any]) -> Callable[..., Any]:
        def watched(link: StageLink, stage: int) -> Any:
            message = receive(link, stage)
            self._add_message("received", message, stage)
            return message

        return watched

    def _add_message(self, kind: str, message: object, stage: int) -> None:
        for tensor in message.tensors if isinstance(message, Message) else ():
            self._add(kind, f"stage {stage}", tensor)


def _caller() -> str:
    """The module that called the function that calls this one."""
    frame: Any = inspect.currentframe()
    return str(frame.f_back.f_back.f_globals.get("__name__", ""))
