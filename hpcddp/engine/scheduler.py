"""A torch scheduler that the engine steps."""

import copy
import inspect
from typing import Any

from torch.optim import Optimizer

from hpcddp.compat import mark_stepped
from hpcddp.errors import UsageError

_SCHEDULED = ("lr", "momentum", "betas")


class Scheduler:
    """It moves on after each training step or, if its `step` wants a metric, after each evaluation."""

    def __init__(self, built: Any, optimizer: Optimizer, steps: int) -> None:
        """`steps` is the length of the run that it was built for."""
        self.built, self.steps, self._optimizer = built, steps, optimizer
        if not all(callable(getattr(built, name, None)) for name in ("step", "state_dict", "load_state_dict")):
            raise UsageError(
                f"scheduler() gave a {type(built).__name__}; return one of torch.optim.lr_scheduler. SequentialLR and "
                "ChainedScheduler join several, and LambdaLR takes a function."
            )
        if getattr(built, "optimizer", optimizer) is not optimizer:
            raise UsageError("scheduler() gave a scheduler of another optimizer; build it from the one that is given.")
        needed = [
            argument.name
            for argument in inspect.signature(built.step).parameters.values()
            if argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD
        ]
        self.wants_metric = needed in (["metrics"], ["metric"])
        if needed and not self.wants_metric:
            raise UsageError(
                f"{type(built).__name__}.step() needs `{needed[0]}`, and hpcddp calls step() or step(metrics); wrap it "
                "in a LambdaLR, or step it in on_step()."
            )
        mark_stepped(optimizer)  # the schedule also moves on at a step that leaves this optimizer out
        settings = [{key: group[key] for key in _SCHEDULED if key in group} for group in optimizer.param_groups]
        self._start = copy.deepcopy((built.state_dict(), settings))

    def after_step(self) -> None:
        """A training step has been taken or skipped."""
        if not self.wants_metric:
            self.built.step()

    def after_evaluation(self, metric: float) -> None:
        """`metric` is the same on every rank."""
        if self.wants_metric:
            self.built.step(metric)

    def go_to(self, step: int) -> None:
        """Start over and move on to this step, where the saved state is that of a run of another length."""
        state, settings = copy.deepcopy(self._start)
        self.built.load_state_dict(state)
        for group, start in zip(self._optimizer.param_groups, settings):
            group.update(start)
        for _ in range(step):
            self.built.step()
