"""Making torch.distributed act as in a job of one process, so that a loss that gathers can run on rank 0 alone."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FunctionType
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from hpcddp.compat import collectives_run, functional_collectives


class OneProcess:
    """Every rank must make it together; only rank 0 may use it."""

    def __init__(self) -> None:
        self._group: Any = None
        if dist.is_initialized() and dist.get_world_size() > 1:
            group = dist.new_group([0], backend="gloo")
            self._group = group if dist.get_rank() == 0 else None

    @property
    def communicated(self) -> bool:
        """Whether the user's code has called a collective."""
        return self._group is not None and collectives_run(self._group) > 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Inside, the default group and any group that is given to or made by torch.distributed have one rank."""
        if self._group is None:
            yield
            return
        with ExitStack() as stack:
            # Code may hold the real group: torch.distributed.nn does, in its default arguments.
            for module in filter(None, (dist, functional_collectives())):
                for name, value in list(vars(module).items()):
                    if type(value) is FunctionType and _takes_group(value):
                        stack.enter_context(patch.object(module, name, self._redirected(value)))
            stack.enter_context(patch.object(dist, "new_group", lambda *args, **kwargs: self._group))
            stack.callback(setattr, dist.GroupMember, "WORLD", dist.group.WORLD)
            dist.GroupMember.WORLD = self._group
            yield

    def _redirected(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def own(argument: object) -> object:
            return self._group if isinstance(argument, dist.ProcessGroup) else argument

        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*map(own, args), **{name: own(value) for name, value in kwargs.items()})

        return call


@cache
def _takes_group(function: FunctionType) -> bool:
    return "group" in inspect.signature(function).parameters
