"""The bytes that a rank needs under one layout."""

import heapq
import math
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import astuple, dataclass
from functools import cached_property

from torch import Tensor, nn

from hpcddp.config.settings import EngineConfig
from hpcddp.parallel.blocks import sharding_units
from hpcddp.parallel.tensor.plan import TensorPlan
from hpcddp.planning.activations import Activations, count_activations
from hpcddp.planning.machine import Machine
from hpcddp.planning.outline import Outline


@dataclass(frozen=True)
class Memory:
    """One rank's bytes. `optimizer` includes the copy that --ema keeps. `other` is gathered weights, the optimizer's
    temporaries and a checkpoint's copy."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    other: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


class StageMemory:
    """The ranks of one stage, under one strategy and tensor plan."""

    def __init__(
        self,
        outline: Outline,
        machine: Machine,
        config: EngineConfig,
        plan: TensorPlan | None,
        modules: Iterable[nn.Module],
        copies_checkpoints: bool,
        averaged: Container[str] = (),
    ) -> None:
        self._outline, self._backend, self._plan = outline, machine.backend, plan
        self._strategy, self._mesh = config.strategy, config.mesh(machine.ranks)
        self._copies_checkpoints = copies_checkpoints and machine.backend == "cpu"
        self._modules, self._rank_memory = set(modules), machine.rank_memory
        held = {id(weight) for module in self._modules for weight in module.parameters(recurse=False)}
        self._weights = {name: weight for name, weight in outline.model.named_parameters() if id(weight) in held}
        self._trained = [name for name, weight in self._weights.items() if weight.requires_grad]
        self._averaged = [name for name in self._weights if name in averaged]
        self._local_shapes = plan.local_shapes if plan else {}
        self._activations: dict[tuple[bool, bool], Activations] = {}

    def memory(self, config: EngineConfig, rows: int, in_flight: int) -> Memory:
        """With `in_flight` microbatches of `rows` samples each waiting for backward."""
        key = (config.sequence_parallel, config.activation_checkpointing)
        if key not in self._activations:
            self._activations[key] = count_activations(
                self._outline, self._plan, self._modules, *key, caches_casts=self._backend != "xla"
            )
        activations = self._activations[key].bytes(rows, in_flight)
        weights, gradients, state, other = self._lasting
        if self._backend == "cuda" and state:  # torch steps all parameters at once, when the activations are gone
            other += max(0, self._stepped - activations)
        return Memory(weights, gradients, state + self._average, activations, other)

    def _bytes(self, name: str, parts: int = 1) -> int:
        """Of this tensor rank's slice, or of one of its equal parts by rows."""
        weight = self._weights[name]
        rows, *rest = self._local_shapes.get(name, weight.shape) or (1,)
        return -(-rows // parts) * math.prod(rest) * weight.element_size()

    def _state(self, name: str, parts: int = 1) -> int:
        return round(self._bytes(name, parts) * self._outline.state_share.get(name, 0))

    @cached_property
    def _average(self) -> int:
        return sum(self._bytes(name, self._mesh.shard) for name in self._averaged)

    @cached_property
    def _stepped(self) -> int:
        sharers = self._mesh.data_size if self._strategy == "zero1" else self._mesh.shard
        return sum(map(self._bytes, self._trained)) // sharers

    @cached_property
    def _lasting(self) -> tuple[int, int, int, int]:
        mesh = self._mesh
        buffers = {id(buffer): buffer.nbytes for module in self._modules for buffer in module.buffers(recurse=False)}
        weights = sum(self._bytes(name, mesh.shard) for name in self._weights) + sum(buffers.values())
        gradients = sum(self._bytes(name, mesh.shard) for name in self._trained)
        state = sum(self._state(name, mesh.shard) for name in self._trained)
        # A gradient before it is added to the others, or the two temporaries of a step of Adam.
        other = 2 * max((self._bytes(name, mesh.shard) for name in self._trained), default=0)
        if self._strategy == "zero1" and self._backend == "xla":
            state, reduced = self._state_by_rows()
            gradients += reduced
        elif self._strategy == "zero1":
            state = self._largest_state_by_tensors()
        elif self._strategy == "fsdp":
            other += self._gathered()
        if self._copies_checkpoints and self._strategy == "ddp" and mesh.data_size == mesh.size:
            other += min((weights + state) // mesh.size, self._rank_memory // 4)  # as the Saver limits its copy
        elif self._copies_checkpoints:
            other += weights // 8
        return weights, gradients, state, other

    def _state_by_rows(self) -> tuple[int, int]:
        """The state with the fp32 shards of the weights that it belongs to, and those shards' gradients."""
        state = shards = 0
        for name in self._trained:
            shard = self._bytes(name, self._mesh.data_size) // self._weights[name].element_size() * 4
            shards += shard
            state += round(shard * self._outline.state_share.get(name, 0))
        return state + shards, shards

    def _largest_state_by_tensors(self) -> int:
        """torch gives each group's tensors, largest first, to the rank that has the fewest elements so far."""
        loads = [(0, rank) for rank in range(self._mesh.data_size)]
        states: Counter[int] = Counter()
        for group in self._outline.groups:
            sizes = {
                name: self._bytes(name) // self._weights[name].element_size() for name in group if name in self._weights
            }
            for name in sorted(sizes, key=lambda name: -sizes[name]):
                load, rank = loads[0]
                heapq.heapreplace(loads, (load + sizes[name], rank))
                states[rank] += self._state(name)
        return max(states.values(), default=0)

    def _gathered(self) -> int:
        """Whatever is in no unit stays whole. Beside it are one unit with its gradients, and the next one's weights."""
        names: dict[Tensor, str] = {weight: name for name, weight in self._weights.items()}
        units = [
            [names[weight] for weight in unit.parameters()]
            for unit in sharding_units(self._outline.model)
            if unit in self._modules
        ]
        outside = set(self._weights).difference(*units)
        sizes = sorted((sum(map(self._bytes, unit)) for unit in units), reverse=True)
        trained = set(self._trained)
        gradients = max((sum(map(self._bytes, trained.intersection(unit))) for unit in units), default=0)
        return sum(map(self._bytes, outside)) + sum(map(self._bytes, outside & trained)) + sum(sizes[:2]) + gradients
