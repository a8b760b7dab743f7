"""`--ema`: an exponential moving average of the weights. Each rank averages the parts that it holds."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from hpcddp.checks.snapshot.writer import write_model
from hpcddp.checks.subject import Subject
from hpcddp.engine.engine import Engine
from hpcddp.engine.further_state import FurtherState, SavedValues
from hpcddp.errors import UsageError
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.module_state import ModuleState
from hpcddp.tensors.placement import LocalTensor
from hpcddp.training.base_model import is_llm
from hpcddp.training.run_plan import RunPlan


class Average(FurtherState):
    """As torch's `AveragedModel`: the first update copies the weights, and buffers are the model's own.

    `constant` names weights that never change, and so need no copy. Every rank must make each call.
    """

    def __init__(self, model: ParallelModel, decay: float, constant: Collection[str]) -> None:
        self._model, self._move = model, get_ema_multi_avg_fn(decay)
        floating = [name for name, value in model.parameters.items() if value.is_floating_point() or value.is_complex()]
        self._names = [name for name in floating if name not in constant]
        self._constant = [name for name in floating if name in constant]
        self._values = {name: weight.clone() for name, weight in self._weights().items()}
        self._updates = 0
        model.backend.end_step()

    def _weights(self) -> dict[str, Tensor]:
        return {name: self._model.weight(name).tensor.detach() for name in self._names}

    def update(self) -> None:
        """Call after each step."""
        if unfrozen := [name for name in self._constant if self._model.parameters[name].requires_grad]:
            raise UsageError(
                f"{unfrozen[0]} was unfrozen during the run, and --ema keeps no copy of a base model's frozen weights; "
                "unfreeze it in model(), or drop --ema."
            )
        if self._updates:
            by_type: defaultdict[torch.dtype, dict[str, Tensor]] = defaultdict(dict)
            for name, weight in self._weights().items():
                by_type[weight.dtype][name] = weight
            for weights in by_type.values():
                self._move([self._values[name] for name in weights], list(weights.values()), None)
        else:
            for name, weight in self._weights().items():
                self._values[name].copy_(weight)
        self._updates += 1
        self._model.backend.end_step()  # on XLA a graph of its own, so that the steps' graph is always the same

    def tensors(self) -> list[LocalTensor]:
        """This rank's part of the average, laid out as the weights are."""
        return [self._model.weight(name).like("ema", name, values) for name, values in self._values.items()]

    def value(self) -> int:
        return self._updates

    def restore(self, saved: SavedValues | None) -> None:
        if saved is None:
            raise UsageError("the checkpoint has no averaged weights to go on from; drop --ema, or use --init-from.")
        self._updates = saved.of_rank(0)
        self._model.backend.end_step()

    def write(self, path: Path, subject: Subject, header: dict[str, Any]) -> None:
        """A file like model.h5."""
        weights = [replace(each, tensor=self._values.get(each.name, each.tensor)) for each in self._model.weights()]
        pieces = weights + subject.tensors("buffers", "extra_state")
        write_model(self._model.job, path, pieces, subject.names, header, subject.base_model())

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the averaged weights in the block, and training sees nothing of what happens there."""
        self._swap(self._names)
        state = ModuleState(self._model.module.modules())  # only now, since an attribute may view a weight
        yield
        state.restore()
        self._swap(self._names[::-1])  # which also undoes it for weights that overlap in memory

    def _swap(self, names: list[str]) -> None:
        for name in names:
            weight, averaged = self._model.weight(name).tensor.detach(), self._values[name]
            own = weight.clone()
            weight.copy_(averaged)
            averaged.copy_(own)
        self._model.backend.end_step()


def start_average(engine: Engine, run_plan: RunPlan) -> Average | None:
    """The run's average, if it keeps one, as a part of the engine's checkpoints."""
    model, decay = engine.parallel, run_plan.options.ema
    if decay is None:
        return None
    # Any other workload may change a frozen weight by hand, as it does a momentum encoder's.
    average = Average(model, decay, model.index.frozen if is_llm(run_plan.workload) else ())
    engine.further_state["ema"] = average
    return average
