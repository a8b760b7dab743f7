"""Finding, for someone else's optimizer, its model, its tensors' names and where they live."""

import gc
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hpcddp.launch.job import Job
from hpcddp.tensors.placement import (
    LocalTensor,
    ModelIndex,
    as_peers,
    is_dtensor,
    local_part,
    place,
    plain_name,
    settings_tensor,
    state_tensors,
)

T = TypeVar("T")


def living(kind: type[T]) -> list[T]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]  # isinstance would wake lazy proxies


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def outermost_modules() -> list[nn.Module]:
    modules = [each for each in living(nn.Module) if "_modules" in vars(each)]
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]


def models_of(optimizer: Optimizer) -> list[nn.Module]:
    """The fewest outermost modules that hold the optimizer's parameters, in an order that all ranks share."""
    position = {id(parameter): index for index, parameter in enumerate(parameters_of(optimizer))}
    candidates = []
    for module in outermost_modules():
        if held := {position[id(each)] for each in module.parameters() if id(each) in position}:
            candidates.append((held, module))
    candidates.sort(
        key=lambda pair: (-len(pair[0]), min(pair[0]), -len(list(pair[1].modules())), type(pair[1]).__name__)
    )
    covered: set[int] = set()
    chosen = []
    for held, module in candidates:
        if held - covered:
            chosen.append(module)
            covered |= held
    return chosen


def unwrapped(model: nn.Module) -> nn.Module:
    while True:
        inner = (
            model.module
            if isinstance(model, DistributedDataParallel | nn.DataParallel)
            else vars(model)["_modules"].get("_orig_mod")
        )
        if inner is None:
            return model
        model = inner


def stray_gradients(optimizer: Optimizer) -> str | None:
    """The class of a model that has gradients and no optimizer, if there is one."""
    gc.collect()  # a model that was dropped may linger in a cycle
    owned = {id(each) for other in living(Optimizer) if hasattr(other, "param_groups") for each in parameters_of(other)}
    for module in outermost_modules():
        gradients = [each for each in module.parameters() if each.is_leaf and each.grad is not None]
        if gradients and not any(id(each) in owned for each in gradients):
            return type(unwrapped(module)).__name__
    return None


class ScriptTensors:
    """The tensors of some models and their optimizer. Every rank must make it together."""

    def __init__(self, job: Job, models: Sequence[nn.Module], optimizer: Optimizer | None) -> None:
        self.models, self.optimizer = models, optimizer
        self._alone = range(job.rank, job.rank + 1)
        self.names = ModelIndex({}, {}, set(), set(), set())
        self.parameters: dict[str, Tensor] = {}
        self._prefixed: list[tuple[str, nn.Module]] = []
        groups: dict[int, Sequence[int]] = {}
        for number, model in enumerate(models):
            inner = unwrapped(model)
            prefix = f"{type(inner).__name__}{number}" if number else ""
            self._prefixed.append((prefix, inner))
            self.names.absorb(ModelIndex.of(inner, prefix))
            self.parameters |= {plain_name(name): each for name, each in inner.named_parameters(prefix)}
            for module in model.modules():
                if (ranks := self._replicas(module)) is not None:
                    groups |= dict.fromkeys(map(id, module.parameters()), ranks)
        known = {id(each) for each in self.parameters.values()}
        self._optimized = known if optimizer is None else set(map(id, parameters_of(optimizer)))
        for number, group in enumerate(optimizer.param_groups if optimizer else []):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) not in known:
                    self.parameters[f"param_groups.{number}.{index}"] = parameter
                    self.names.shapes[f"param_groups.{number}.{index}"] = tuple(parameter.shape)
        # Ranks whose optimizers hold other parameters are other stages, or other shards of a hand-made ZeRO.
        signature = repr(
            [(name, self.names.shapes[name], id(each) in self._optimized) for name, each in self.parameters.items()]
        )
        signatures = job.channel.allgather(xxhash.xxh3_128_digest(signature.encode()))
        self.peers = as_peers(rank for rank, each in enumerate(signatures) if each == signatures[job.rank])
        if len(distinct := set(groups.values())) == 1 and set(self.peers) >= set(only := distinct.pop()):
            self.peers = only
        self._layouts = {name: place("weights", name, each, self.peers) for name, each in self.parameters.items()}
        self.data_parallel = not job.channel.any(len(self.peers) < job.size)  # every gradient is a mean over all ranks
        zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
        self._zero: Any = optimizer if zero and isinstance(optimizer, zero.ZeroRedundancyOptimizer) else None

    def _replicas(self, module: nn.Module) -> Sequence[int] | None:
        if isinstance(module, DistributedDataParallel):
            return as_peers(dist.get_process_group_ranks(module.process_group))
        # The first FSDP keeps flat shards, which nothing here can place.
        return self._alone if type(module).__name__.endswith("FullyShardedDataParallel") else None

    @property
    def strategy(self) -> str:
        return (
            "fsdp" if any(map(is_dtensor, self.parameters.values())) else "zero1" if self._zero is not None else "ddp"
        )

    def trained(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.parameters.items() if id(each) in self._optimized}

    def gradient_pieces(self) -> list[LocalTensor]:
        # Another optimizer's gradients may rightly be stale or unreduced just now, as in a GAN.
        return [
            self._layouts[name].like("grads", name, local_part(each.grad))
            for name, each in self.trained().items()
            if each.grad is not None
        ]

    def pieces(self) -> list[LocalTensor]:
        weights = {
            name: self._layouts[name].like("weights", name, local_part(each)) for name, each in self.parameters.items()
        }
        found = [*weights.values(), *self.gradient_pieces()]
        for prefix, model in self._prefixed:
            found += [
                place("buffers", plain_name(name), each, self.peers) for name, each in model.named_buffers(prefix)
            ]
        if self.optimizer is None:
            return found
        states = self.optimizer.state if self._zero is None else self._zero.optim.state
        for name, parameter in self.trained().items():
            found += state_tensors(
                weights[name], states.get(parameter, {}), None if self._zero is None else self._alone
            )
        return [*found, settings_tensor(self.optimizer, self.peers)]
