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

from hpcddp.compat import is_dtensor, is_initialised, plain_name, uncompiled
from hpcddp.launch.job import Job
from hpcddp.mesh import as_peers
from hpcddp.tensors.index import ModelIndex
from hpcddp.tensors.placement import LocalTensor, local_part, place, settings_tensor, state_tensors

T = TypeVar("T")


def _living(kind: type[T]) -> list[T]:
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]  # isinstance would wake lazy proxies


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _outermost_modules() -> list[nn.Module]:
    modules = [module for module in _living(nn.Module) if is_initialised(module)]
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


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    original = uncompiled(model)
    return model if original is model else _unwrapped(original)


def stray_gradients() -> str | None:
    """The class of a model that has gradients and no optimizer, if there is one."""
    gc.collect()  # a model that was dropped may linger in a cycle
    optimizers = [optimizer for optimizer in _living(Optimizer) if hasattr(optimizer, "param_groups")]
    owned = {id(parameter) for optimizer in optimizers for parameter in _parameters_of(optimizer)}
    for module in _outermost_modules():
        used = [parameter for parameter in module.parameters() if parameter.is_leaf and parameter.grad is not None]
        if used and not any(id(parameter) in owned for parameter in used):
            return type(_unwrapped(module)).__name__
    return None


class ScriptTensors:
    """The tensors of some models and their optimizer. Every rank must make it together."""

    def __init__(self, job: Job, models: Sequence[nn.Module], optimizer: Optimizer | None) -> None:
        self.models, self.optimizer = models, optimizer
        self._this_rank = range(job.rank, job.rank + 1)
        self.names = ModelIndex({}, {}, set(), set(), set())
        self.parameters: dict[str, Tensor] = {}
        self._prefixed: list[tuple[str, nn.Module]] = []
        groups: dict[int, Sequence[int]] = {}
        for number, model in enumerate(models):
            inner = _unwrapped(model)
            prefix = f"{type(inner).__name__}{number}" if number else ""
            self._prefixed.append((prefix, inner))
            self.names.absorb(ModelIndex.of(inner, prefix))
            self.parameters |= {plain_name(name): own for name, own in inner.named_parameters(prefix)}
            for module in model.modules():
                ranks = self._replicas(module)
                if ranks is not None:
                    groups |= dict.fromkeys(map(id, module.parameters()), ranks)
        known = {id(parameter) for parameter in self.parameters.values()}
        self._optimized = known if optimizer is None else set(map(id, _parameters_of(optimizer)))
        for number, group in enumerate(optimizer.param_groups if optimizer else []):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) not in known:
                    self.parameters[f"param_groups.{number}.{index}"] = parameter
                    self.names.shapes[f"param_groups.{number}.{index}"] = tuple(parameter.shape)
        # Ranks whose optimizers hold other parameters are other stages, or other shards of a hand-made ZeRO.
        layout = [(name, self.names.shapes[name], id(own) in self._optimized) for name, own in self.parameters.items()]
        signatures = job.channel.allgather(xxhash.xxh3_128_digest(repr(layout).encode()))
        self.peers = as_peers(rank for rank, signature in enumerate(signatures) if signature == signatures[job.rank])
        wrapped = list(set(groups.values()))
        if len(wrapped) == 1 and set(wrapped[0]) <= set(self.peers):
            self.peers = wrapped[0]
        self._placed = {name: place("weights", name, own, self.peers) for name, own in self.parameters.items()}
        # Whether every gradient is a mean over all ranks.
        self.data_parallel = not job.channel.any(len(self.peers) < job.size or self._is_tensor_parallel())
        zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
        self._zero: Any = optimizer if zero and isinstance(optimizer, zero.ZeroRedundancyOptimizer) else None

    def _replicas(self, module: nn.Module) -> Sequence[int] | None:
        if isinstance(module, DistributedDataParallel):
            return as_peers(dist.get_process_group_ranks(module.process_group))
        # The first FSDP keeps flat shards, which nothing here can place.
        return self._this_rank if type(module).__name__.endswith("FullyShardedDataParallel") else None

    def _is_tensor_parallel(self) -> bool:
        """FSDP alone cuts a parameter along one axis of its mesh, and only inside its own modules."""
        sharded: list[Any] = [parameter for parameter in self.parameters.values() if is_dtensor(parameter)]
        if not sharded:
            return False
        from torch.distributed.fsdp import FSDPModule

        if not any(isinstance(module, FSDPModule) for model in self.models for module in model.modules()):
            return True
        return any(sum(not axis.is_replicate() for axis in parameter.placements) > 1 for parameter in sharded)

    @property
    def strategy(self) -> str:
        """The nearest of `train`'s strategies."""
        if any(map(is_dtensor, self.parameters.values())):
            return "fsdp"
        return "ddp" if self._zero is None else "zero1"

    def trained(self) -> dict[str, Tensor]:
        """The parameters that the optimizer holds."""
        return {name: parameter for name, parameter in self.parameters.items() if id(parameter) in self._optimized}

    def tensors(self, *kinds: str) -> list[LocalTensor]:
        """This rank's tensors of these kinds, or of all."""
        found = [self._placed[name].like("weights", name, local_part(own)) for name, own in self.parameters.items()]
        weights = dict(zip(self.parameters, found))
        # Another optimizer's gradients may rightly be stale or unreduced just now, as in a GAN.
        trained = self.trained()
        for name, parameter in trained.items():
            if parameter.grad is not None:
                found.append(weights[name].like("grads", name, local_part(parameter.grad)))
        for prefix, model in self._prefixed:
            for name, buffer in model.named_buffers(prefix):
                found.append(place("buffers", plain_name(name), buffer, self.peers))
        if self.optimizer is not None and kinds != ("grads",):
            states = self.optimizer.state if self._zero is None else self._zero.optim.state
            peers = None if self._zero is None else self._this_rank
            for name, parameter in trained.items():
                found += state_tensors(weights[name], states.get(parameter, {}), peers)
            found.append(settings_tensor(self.optimizer, self.peers))
        return [local for local in found if local.kind in kinds] if kinds else found
