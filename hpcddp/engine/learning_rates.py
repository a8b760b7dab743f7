"""Each parameter group's learning rate: under a schedule, under the user's own scheduler, and across a resume."""

import gc
import inspect
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hpcddp.compat import step_hooks
from hpcddp.engine.scheduler import Scheduler
from hpcddp.errors import UsageError

_SEARCH_DEPTH = 4  # a hook, the workload that it closes over, a list in that, and a scheduler in the list


class LearningRates:
    """A schedule gives shares of each group's peak rate. A rate that is set between steps is a new peak."""

    def __init__(self, optimizer: Optimizer, built: Optimizer, schedule: Callable[[int], float] | None) -> None:
        self._optimizer, self._schedule = optimizer, schedule
        self.initial = self._rates()  # as the optimizer was built
        self._peaks, self._written = self._rates(), self._rates()
        self.used: Tensor | float = self.initial[0]  # the first group's, at the last update
        self.scheduler: Scheduler | None = None  # the one that the engine steps
        self.schedulers = find_schedulers(built)  # all whose state a checkpoint holds
        if schedule is not None and any(getattr(found, "optimizer", None) is built for found in self.schedulers):
            raise UsageError(
                f"the optimizer comes with a scheduler, {type(self.schedulers[0]).__name__}, and --warmup-steps or "
                "--schedule would overwrite its rates; drop one of them."
            ).on_every_rank()

    def add_scheduler(self, scheduler: Scheduler) -> None:
        """Call before the first step, and before a checkpoint is loaded."""
        self.scheduler = scheduler
        self.schedulers.append(scheduler.built)

    def _rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self._optimizer.param_groups]

    def peaks(self) -> list[float]:
        """Each group's rate before the schedule's factor."""
        rates = self._rates()
        if self._schedule is None:
            return rates
        kept = [peak if rate == written else rate for rate, written, peak in zip(rates, self._written, self._peaks)]
        return kept + rates[len(kept) :]

    def set_peaks(self, peaks: list[float]) -> None:
        """Take the groups' present rates as coming from these peaks."""
        self._peaks, self._written = peaks, self._rates()

    def before_update(self, step: int) -> None:
        """Set the rates that this step uses."""
        if self._schedule is not None:
            peaks, factor = self.peaks(), self._schedule(step)
            for group, peak in zip(self._optimizer.param_groups, peaks):
                group["lr"] = peak * factor
            self.set_peaks(peaks)
        rate = self._optimizer.param_groups[0].get("lr") or 0
        self.used = rate.clone() if isinstance(rate, Tensor) else rate  # reading it would wait for the device


def find_schedulers(optimizer: Optimizer) -> list[Any]:
    """The objects with a state_dict that the optimizer's hooks and attributes lead to, in one order on every rank."""
    level = [hook for table in step_hooks(optimizer) for hook in table.values()]
    level += [value for name, value in vars(optimizer).items() if name not in ("state", "param_groups", "step")]
    found: dict[int, Any] = {}
    for _ in range(_SEARCH_DEPTH):
        candidates = [item for item in level if not isinstance(item, Optimizer | nn.Module | Tensor | type)]
        stateful = [item for item in candidates if _has_state(item)]
        found |= {id(item): item for item in stateful}
        level = [reached for item in candidates if id(item) not in found for reached in _referents(item)]
    return list(found.values())


def _has_state(item: object) -> bool:
    return hasattr(type(item), "state_dict") and hasattr(type(item), "load_state_dict")


def _referents(item: Any) -> Iterator[Any]:
    if inspect.ismethod(item):
        yield item.__self__
    elif inspect.isfunction(item):
        yield from (item.__globals__[name] for name in item.__code__.co_names if name in item.__globals__)
        yield from (value for cell in item.__closure__ or () for value in gc.get_referents(cell))  # it may be empty
        yield from item.__defaults__ or ()
    elif isinstance(item, partial):
        yield from (item.func, *item.args, *item.keywords.values())
    elif isinstance(item, list | tuple | dict):
        yield from itertools.islice(item.values() if isinstance(item, dict) else item, 100)  # not a whole data set
    elif not inspect.ismodule(item):
        yield from getattr(item, "__dict__", {}).values()
