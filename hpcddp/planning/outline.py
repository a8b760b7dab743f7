"""A workload as shapes: its model, its optimizer's state and its batches, with no weights and no device."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcddp.compat import Convolution
from hpcddp.data.batches import Batch
from hpcddp.errors import UsageError
from hpcddp.parallel.blocks import sharding_units
from hpcddp.parallel.build import build_here, hold_as_stored
from hpcddp.parallel.sync_batch_norm import synchronise
from hpcddp.planning.fakes import Fakes
from hpcddp.tensors.nested import tensors_in
from hpcddp.tensors.precision import ROUNDED
from hpcddp.workloads.llm import Llm, planned

_REAL_BYTES = (256 << 20, 1 << 30)  # of weights that get values; the second, if the constructor reads its weights
_LONG = 4096  # tokens; from here on, two rows show how a step's memory grows


@dataclass
class Outline:
    """What a plan needs to know of a workload."""

    workload: Any
    model: nn.Module
    batch_of: Callable[[int], Batch]  # so many samples
    traced_rows: tuple[int, int] = (2, 8)  # other sizes are put on the line through these; BatchNorm refuses one
    most_real: float = math.inf  # a tensor of more than this times a batch's elements gets no values
    roundable: set[str] = field(default_factory=set)  # the weights that only products use
    fused: bool = False  # the optimizer needs no temporaries
    groups: list[list[str]] = field(default_factory=list)  # the optimizer's parameters, by name
    state_share: dict[str, float] = field(default_factory=dict)  # a parameter's state, over its own bytes
    state_problem: str | None = None  # why the optimizer's state is a guess

    @cached_property
    def weights(self) -> dict[str, nn.Parameter]:
        """The model's parameters by name."""
        return dict(self.model.named_parameters())

    @cached_property
    def units(self) -> dict[nn.Module, list[str]]:
        """The names of the weights that fsdp gathers together."""
        names = {weight: name for name, weight in self.weights.items()}
        return {unit: [names[weight] for weight in unit.parameters()] for unit in sharding_units(self.model)}


def outline_workload(
    workload: Any,
    build_optimizer: Callable[[Any, nn.Module], Optimizer],
    load_samples: Callable[[int], Batch],
    as_stored: bool,
) -> Outline:
    """`load_samples(count)` gives a batch. `llm` needs only its model's configuration, and never calls it.

    `as_stored` says that frozen weights keep the type of their files.
    """
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # What the workload's methods note on it here must not reach the training.
        if isinstance(workload, Llm):
            workload = planned.without_files(workload)
            rows = (1, 8 if workload.row_length < _LONG else 2)
            with torch.device("meta"):
                outline = Outline(workload, workload.model(), partial(planned.full_batch, workload), rows, 16)
        else:
            workload = copy.copy(workload)
            model = build_here(workload.model, _REAL_BYTES, whole_here=False).module
            outline = Outline(workload, model, cache(load_samples))
        if not isinstance(outline.model, nn.Module):
            raise UsageError(f"the model is a {type(outline.model).__name__}; return a torch.nn.Module.")
        synchronise(outline.model)
        outline.roundable = _roundable(outline.model)
        if as_stored:
            hold_as_stored(outline.model)
        # This is the user's code on tensors without values, where it may fail in any way and yet train.
        try:
            Fakes(outline.model).run(lambda: _measure_state(outline, build_optimizer(workload, outline.model)))
        except Exception as error:
            outline.state_problem = describe(error)
            trained = [name for name, weight in outline.model.named_parameters() if weight.requires_grad]
            outline.groups, outline.state_share = [trained], dict.fromkeys(trained, 2.0)
    return outline


def _roundable(model: nn.Module) -> set[str]:
    """Those that the workload has marked, and otherwise the matrices of torch's own layers."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | Convolution)]
    matrices = {id(weight) for layer in layers for weight in layer.parameters(recurse=False) if weight.dim() > 1}
    return {name for name, weight in model.named_parameters() if vars(weight).get(ROUNDED, id(weight) in matrices)}


def describe(error: Exception) -> str:
    """An error in a few words, for the middle of a sentence."""
    text = str(error).strip().partition("\n")[0].rstrip(".")
    return text if isinstance(error, UsageError) else f"{type(error).__name__}: {text}"


def _measure_state(outline: Outline, built: Optimizer | Mapping[str, Optimizer]) -> None:
    for optimizer in built.values() if isinstance(built, Mapping) else [built]:
        _measure_optimizer(outline, optimizer)


def _measure_optimizer(outline: Outline, optimizer: Optimizer) -> None:
    """Take one step, in which only one parameter of each group, shape and type has a gradient."""
    names = {weight: name for name, weight in outline.model.named_parameters()}
    outline.fused = bool(optimizer.defaults.get("fused"))
    examples: dict[object, Tensor] = {}
    example_of: dict[str, Tensor] = {}
    for number, group in enumerate(optimizer.param_groups):
        outline.groups.append([names[weight] for weight in group["params"]])
        for weight in group["params"]:
            if weight.requires_grad and weight.numel():
                example_of[names[weight]] = examples.setdefault((number, weight.shape, weight.dtype), weight)
    for weight in examples.values():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    for name, weight in example_of.items():
        state = [tensor for tensor in tensors_in(optimizer.state.get(weight)) if tensor.dim() or not weight.dim()]
        share = sum(tensor.nbytes for tensor in state) / weight.nbytes
        outline.state_share[name] = outline.state_share.get(name, 0) + share
