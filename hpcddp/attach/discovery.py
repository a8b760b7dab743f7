"""Finding, for someone else's optimizer, its model, its tensors' names and where they live."""

import gc
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hpcddp.attach.living import living
from hpcddp.attach.placement import Placement
from hpcddp.compat import is_dtensor, is_initialised, plain_name, uncompiled
from hpcddp.launch.job import Job
from hpcddp.tensors.index import ModelIndex
from hpcddp.tensors.placement import LocalTensor, local_part, settings_tensor, state_tensors


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _outermost_modules() -> list[nn.Module]:
    modules = [module for module in living("torch.nn", "Module") if is_initialised(module)]
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]


def models_of(optimizer: Optimizer) -> list[nn.Module]:
    """The fewest outermost modules that hold the optimizer's parameters, in an order that all ranks share."""
    position = {id(parameter): index for index, parameter in enumerate(_parameters_of(optimizer))}

    def order(candidate: tuple[set[int], nn.Module]) -> tuple[int, int, int, str]:
        held, module = candidate
        return -len(held), min(held), -len(list(module.modules())), type(module).__name__

    candidates = []
    for module in _outermost_modules():
        held = {position[id(parameter)] for parameter in module.parameters() if id(parameter) in position}
        if held:
            candidates.append((held, module))
    covered: set[int] = set()
    chosen = []
    for held, module in sorted(candidates, key=order):
        if held - covered:
            chosen.append(module)
            covered |= held
    return chosen


def unwrapped(model: Any) -> nn.Module:
    """The user's own module."""
    wrappers = ("_FabricModule", "FullyShardedDataParallel")
    if isinstance(model, DistributedDataParallel | nn.DataParallel) or type(model).__name__ in wrappers:
        return unwrapped(model.module)
    original = uncompiled(model)
    return model if original is model else unwrapped(original)


def stepping_optimizer(optimizer: Optimizer) -> Optimizer:
    """The one inside a wrapper that has no hooks of its own, as Accelerate's and local SGD's have none."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    return stepping_optimizer(inner[0]) if inner and "state" not in vars(optimizer) else optimizer


def optimized_parameters() -> set[int]:
    """The ids of the parameters that any optimizer holds."""
    optimizers = [each for each in living("torch.optim", "Optimizer") if hasattr(each, "param_groups")]
    return {id(parameter) for optimizer in optimizers for parameter in _parameters_of(optimizer)}


def stray_gradients() -> str | None:
    """The class of a model that has gradients and no optimizer, if there is one."""
    gc.collect()  # a model that was dropped may linger in a cycle
    owned = optimized_parameters()
    for module in _outermost_modules():
        used = [parameter for parameter in module.parameters() if parameter.is_leaf and parameter.grad is not None]
        if used and not any(id(parameter) in owned for parameter in used):
            return type(unwrapped(module)).__name__
    return None


class ScriptTensors:
    """The tensors of some models and their optimizer. Every rank must make it together."""

    def __init__(self, job: Job, models: Sequence[nn.Module], optimizer: Optimizer | None) -> None:
        self.models, self.optimizer = models, optimizer
        self.names = ModelIndex({}, {}, set(), set(), set())
        self.parameters: dict[str, Tensor] = {}
        self.prefixed: list[tuple[str, nn.Module]] = []
        for number, model in enumerate(models):
            inner = unwrapped(model)
            prefix = f"{type(inner).__name__}{number}" if number else ""
            self.prefixed.append((prefix, inner))
            self.names.absorb(ModelIndex.of(inner, prefix))
            self.parameters |= {plain_name(name): own for name, own in inner.named_parameters(prefix)}
        known = {id(parameter) for parameter in self.parameters.values()}
        self._optimized = known if optimizer is None else set(map(id, _parameters_of(optimizer)))
        for number, group in enumerate(optimizer.param_groups if optimizer else []):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) not in known:
                    self.parameters[f"param_groups.{number}.{index}"] = parameter
                    self.names.shapes[f"param_groups.{number}.{index}"] = tuple(parameter.shape)
        self.placement = Placement(job, models, self.parameters, self._optimized)
        zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
        self._zero: Any = optimizer if zero and isinstance(optimizer, zero.ZeroRedundancyOptimizer) else None

    @property
    def strategy(self) -> str:
        """The nearest of `train`'s strategies."""
        if self.placement.flat or any(map(is_dtensor, self.parameters.values())):
            return "fsdp"
        return "ddp" if self._zero is None else "zero1"

    def trained(self) -> dict[str, Tensor]:
        """The parameters that the optimizer holds, in groups that were added since too."""
        optimized = self._optimized if self.optimizer is None else set(map(id, _parameters_of(self.optimizer)))
        return {name: parameter for name, parameter in self.parameters.items() if id(parameter) in optimized}

    def resting(self, name: str) -> Tensor:
        """A parameter as it is between passes. The first FSDP may leave it whole after one."""
        return self.placement.weights[name].tensor if name in self.placement.flat else self.parameters[name]

    def tensors(self, *kinds: str) -> list[LocalTensor]:
        """This rank's tensors of these kinds, or of all."""
        placement = self.placement
        weights = {
            name: replace(local, tensor=local_part(self.resting(name))) for name, local in placement.weights.items()
        }
        found = list(weights.values())
        # Another optimizer's gradients may rightly be stale or unreduced just now, as in a GAN.
        trained = self.trained()
        for name, parameter in trained.items():
            if parameter.grad is not None and (name not in placement.flat or parameter.shape == weights[name].sizes):
                own = weights[name].like("grads", name, local_part(parameter.grad))
                found.append(self._placed_as(own, parameter.grad, name))
        for prefix, model in self.prefixed:
            for name, buffer in model.named_buffers(prefix):
                found.append(placement.place("buffers", plain_name(name), buffer))
        if self.optimizer is not None and kinds != ("grads",):
            states = self.optimizer.state if self._zero is None else self._zero.optim.state
            peers = None if self._zero is None else placement.alone
            for name, parameter in trained.items():
                state = {key: value for key, value in states.get(parameter, {}).items() if isinstance(value, Tensor)}
                pieces = zip(state_tensors(weights[name], state, peers), state.values())
                found += [self._placed_as(piece, value, name) for piece, value in pieces]
            found.append(settings_tensor(self.optimizer, placement.peers))
        return [local for local in found if local.kind in kinds] if kinds else found

    def _placed_as(self, piece: LocalTensor, value: Any, name: str) -> LocalTensor:
        """What belongs to a parameter lies as that does, unless it is a DTensor that says otherwise."""
        if is_dtensor(value) and value.placements != getattr(self.parameters[name], "placements", None):
            return self.placement.place(piece.kind, piece.name, value)
        piece.local = self.placement.weights[name].local
        return piece
