"""The bytes that a rank needs under one layout."""

import heapq
import math
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import astuple, dataclass
from functools import cached_property

from torch import nn

from hpcddp.config.settings import EngineConfig
from hpcddp.parallel.tensor.plan import TensorPlan
from hpcddp.parallel.zero_rows import REDUCED_AT_ONCE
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


def gathers_rounded(config: EngineConfig, backend: str) -> bool:
    """Whether the weights that only products use are gathered in 16 bits, so that autocast makes no copies."""
    return config.strategy == "fsdp" and config.precision != "fp32" and backend != "xla"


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
        self._outline, self._backend = outline, machine.backend
        self._strategy, self._mesh = config.strategy, config.mesh(machine.ranks)
        self._rounded = outline.roundable if gathers_rounded(config, machine.backend) else set()
        self._copies_checkpoints = copies_checkpoints and machine.backend == "cpu"
        self._modules, self._rank_memory = set(modules), machine.rank_memory
        held = {id(weight) for module in self._modules for weight in module.parameters(recurse=False)}
        self._weights = {name: weight for name, weight in outline.weights.items() if id(weight) in held}
        self._trained = [name for name, weight in self._weights.items() if weight.requires_grad]
        self._averaged = [name for name in self._weights if name in averaged]
        self._local_shapes = plan.local_shapes if plan else {}

    def memory(self, activations: int) -> Memory:
        """All that the rank needs, given the peak of its activations."""
        weights, gradients, state, other = self._lasting
        other += max(0, self._in_update - activations)
        return Memory(weights, gradients, state + self._average, activations, other)

    def _elements(self, name: str, parts: int = 1) -> int:
        """Of this tensor rank's slice, or of one of its equal parts by rows."""
        rows, *rest = self._local_shapes.get(name, self._weights[name].shape) or (1,)
        return -(-rows // parts) * math.prod(rest)

    def _bytes(self, name: str, parts: int = 1) -> int:
        only_fp32 = self._backend == "xla" and self._strategy == "fsdp"
        return self._elements(name, parts) * (4 if only_fp32 else self._weights[name].element_size())

    def _state(self, name: str, parts: int = 1) -> int:
        return round(self._bytes(name, parts) * self._outline.state_share.get(name, 0))

    @cached_property
    def _average(self) -> int:
        return sum(self._bytes(name, self._mesh.shard) for name in self._averaged)

    @cached_property
    def _in_update(self) -> int:
        """What the update takes for a moment, when the activations are gone."""
        mesh, gradients = self._mesh, sum(map(self._bytes, self._trained))
        if self._backend == "xla" and self._strategy == "zero1":  # reduced gradients beside the whole ones
            return min(gradients, REDUCED_AT_ONCE) // mesh.data_size
        if self._backend == "cuda" and any(self._outline.state_share.values()) and not self._outline.fused:
            return gradients // (mesh.data_size if self._strategy == "zero1" else mesh.shard)  # torch steps all at once
        return 0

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
            state = self._state_by_rows()
        elif self._strategy == "zero1":
            state = self._largest_state_by_tensors()
        elif self._strategy == "fsdp":
            other += self._gathered()
        if self._copies_checkpoints and self._strategy == "ddp" and mesh.data_size == mesh.size:
            other += min((weights + state) // mesh.size, self._rank_memory // 4)  # as the Saver limits its copy
        elif self._copies_checkpoints:
            other += weights // 8
        return weights, gradients, state, other

    def _state_by_rows(self) -> int:
        """The state, with the fp32 shards of the weights that it belongs to."""
        state = 0
        for name in self._trained:
            shard = 4 * self._elements(name, self._mesh.data_size)
            state += round(shard * (1 + self._outline.state_share.get(name, 0)))
        return state

    def _largest_state_by_tensors(self) -> int:
        """torch gives each group's tensors, largest first, to the rank that has the fewest elements so far."""
        loads = [(0, rank) for rank in range(self._mesh.data_size)]
        states: Counter[int] = Counter()
        for group in self._outline.groups:
            sizes = {name: self._elements(name) for name in group if name in self._weights}
            for name in sorted(sizes, key=lambda name: -sizes[name]):
                load, rank = loads[0]
                heapq.heapreplace(loads, (load + sizes[name], rank))
                states[rank] += self._state(name)
        return max(states.values(), default=0)

    def _gathered(self) -> int:
        """Whatever is in no unit stays whole. Beside it are one unit with its gradients, and the next one's weights."""
        units = [names for unit, names in self._outline.units.items() if unit in self._modules]
        outside = set(self._weights).difference(*units)
        trained = set(self._trained)

        def gathered(name: str) -> int:
            return 2 * self._elements(name) if name in self._rounded else self._bytes(name)

        sizes = sorted((sum(map(gathered, unit)) for unit in units), reverse=True)
        gradients = max((sum(map(self._bytes, trained.intersection(unit))) for unit in units), default=0)
        # FSDP2 copies a unit out of the buffer that it gathers, and its gradients into the one that it reduces, while
        # the previous unit's is still on its way.
        buffers = gradients if self._backend == "xla" else max([3 * gradients, *sizes[:1]])
        return sum(map(self._bytes, outside)) + sum(map(self._bytes, outside & trained)) + sum(sizes[:2]) + buffers
