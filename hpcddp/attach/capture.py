"""Capturing, in someone else's loop, each rank's gradients before their reduction."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from hpcddp.checks.reduction.checksum import ReductionAudit
from hpcddp.launch.job import Job
from hpcddp.tensors.placement import GradientHooks, is_dtensor


class GradientCapture:
    """It keeps gradients by parameter, since backward may run before any optimizer has told it their names."""

    def __init__(self, job: Job) -> None:
        self._store = ReductionAudit(job, {})
        self._store.armed = True
        self._parameters: dict[str, Tensor] = {}
        self._hooks: list[GradientHooks] = []
        self._wanted: dict[str, Callable[[], bool]] = {}

    def attach(self, model: nn.Module, parameters: Iterable[Tensor]) -> None:
        fresh = {
            str(id(each)): each for each in parameters if each.requires_grad and str(id(each)) not in self._parameters
        }
        if fresh:
            self._parameters |= fresh
            self._hooks.append(GradientHooks(model, fresh.items(), self._seen))

    def only_when(self, parameters: Iterable[Tensor], wanted: Callable[[], bool]) -> None:
        self._wanted |= {str(id(each)): wanted for each in parameters}

    def _seen(self, key: str, computing: Tensor, gradient: Tensor) -> None:
        """Mirror what autograd is about to do to `.grad`, since zero_grad() has no hook."""
        if key in self._wanted and not self._wanted[key]():
            return
        store, owner = self._store, self._parameters[key]
        before = owner.grad
        if before is None and computing.grad is None:
            self._drop(key)
        elif before is not None and not is_dtensor(before):
            if not before.to_dense().any():
                self._drop(key)
            elif key not in store.local:  # left from before the last step
                store.capture(key, before)
        store.capture(key, gradient)

    def _drop(self, key: str) -> None:
        self._store.passes.pop(key, None)
        self._store.local.pop(key, None)

    def take(self, parameters: dict[str, Tensor]) -> tuple[dict[str, Tensor], set[str], int, float]:
        """The gradients since the last step, the names that were tapped, the backward passes and the seconds spent."""
        names = {str(id(each)): name for name, each in parameters.items()}
        passes = max((self._store.passes.get(key, 1) for key in names), default=1)
        local = {
            names[key]: each
            for key, each in self._store.local.items()
            if key in names and parameters[names[key]].grad is not None
        }
        for key in names:
            self._drop(key)
        seconds, self._store.seconds = self._store.seconds, 0.0
        return local, {name for key, name in names.items() if key in self._parameters}, passes, seconds

    def remove(self) -> None:
        for hooks in self._hooks:
            hooks.remove()
