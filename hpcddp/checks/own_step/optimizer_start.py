"""One of the run's optimizers before a step, from which each of the reference's repeats begins."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hpcddp.engine.learning_rates import find_schedulers
from hpcddp.engine.update import Stepper
from hpcddp.parallel.optimizer import is_torch_class
from hpcddp.tensors.nested import map_leaves
from hpcddp.tensors.placement import group_settings
from hpcddp.tensors.transfer import gather_whole


@dataclass
class OptimizerStart:
    state: dict[str, dict[str, Any]]  # by parameter
    groups: list[dict[str, Any]]
    schedulers: list[Any]
    shared: dict[Any, Any]
    further: dict[str, Any]

    @classmethod
    def of(cls, stepper: Stepper, lr_factor: float | None) -> "OptimizerStart":
        """Whole on rank 0. Every rank must call it."""
        optimizer, state = stepper.optimizer, stepper.optimizer.gather_scalars()
        for key, tensor in gather_whole(optimizer.model.job, list(optimizer.state_tensors()), ["optimizer"]).items():
            name, _, slot = key.removeprefix("optimizer/").removesuffix(optimizer.suffix).rpartition(":")
            state.setdefault(name, {})[slot] = tensor
        groups, local = group_settings(optimizer.optimizer), optimizer.local
        if lr_factor is not None:
            for group, peak in zip(groups, stepper.rates.peaks()):
                group["lr"] = peak * lr_factor
        further = {} if is_torch_class(local) else local.state_dict()
        rest = (
            [scheduler.state_dict() for scheduler in stepper.rates.schedulers],
            {key: value for key, value in local.state.items() if not isinstance(key, Tensor)},
            {key: value for key, value in further.items() if key not in ("state", "param_groups")},
        )
        return cls(state, groups, *copy.deepcopy(map_leaves(Tensor.cpu, rest)))

    def load(self, optimizer: Optimizer, parameters: dict[str, nn.Parameter]) -> None:
        """Give a plain optimizer a copy."""
        start = copy.deepcopy(self)
        optimizer.state.clear()
        if start.further:
            optimizer.load_state_dict(optimizer.state_dict() | start.further)
        optimizer.state.update(start.shared | {parameters[name]: state for name, state in start.state.items()})
        for group, settings in zip(optimizer.param_groups, start.groups):
            group.update(settings)
        for scheduler, state in zip(find_schedulers(optimizer), start.schedulers):
            scheduler.load_state_dict(state)
