"""Finding the first module that computes something else than on a plain CPU. Every rank must make each call."""

import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hpcddp.backends.base import host_memory
from hpcddp.checks.reference import sizing
from hpcddp.checks.reference.modules import extra_pass
from hpcddp.checks.reference.modules.extra_pass import is_stock, repeat, tied_heads, undone, without_tied_lookups
from hpcddp.checks.reference.modules.observed import Observed
from hpcddp.checks.reference.modules.plain_copy import Call, PlainCopy, Verdict
from hpcddp.checks.reference.modules.recording import WHOLE, Recorder, Recording, settings_of, without_dropout
from hpcddp.checks.reference.one_process import OneProcess
from hpcddp.engine.engine import Engine
from hpcddp.errors import format_bytes
from hpcddp.parallel.build import build_here
from hpcddp.parallel.fp8_layers import imitate_fp8
from hpcddp.parallel.sync_batch_norm import synchronise
from hpcddp.parallel.weights import to_meta
from hpcddp.tensors.generators import SavedGenerators
from hpcddp.tensors.transfer import gather_whole

_WHOLE_BYTES = 1 << 28  # of weights, up to which a model runs in one piece, which also compares the code between blocks
_RECORDING_BYTES = 1 << 30
_COPIES = 6  # of a unit's weights: the run's and the copy's, the gradients of both, and room to compare them


@dataclass
class Findings:
    """What the comparison came to, the same on every rank."""

    verdict: Verdict = field(default_factory=Verdict)
    ranks: Sequence[int] = ()  # that computed the wrong module
    data_ranks: int = 1  # whose batches were compared


@dataclass(frozen=True)
class _Units:
    weights: dict[str, list[str]]  # of each unit that fits, in the model's order
    rare: set[str]  # the first of each kind
    left_out: dict[str, str]  # and why
    large: bool  # the model

    def wanted(self, thorough: bool) -> list[str]:
        """Blocks of one kind share their kernels, so a large model's first of each kind stands for the others."""
        return [unit for unit in self.weights if unit != WHOLE and (thorough or not self.large or unit in self.rare)]


def _kind_of(unit: nn.Module) -> str:
    """Its layers and their settings, such as whether attention has a window, but for numbers such as its own place."""
    settings = [(name, int if type(value) is int else value) for (_, name), value in settings_of(unit).items()]
    return f"{unit!r}{settings}"


def _shares_keys(module: nn.Module) -> bool:
    """Whether it is one of Gemma's attention layers that give or take those beside their arguments and results."""
    return any(getattr(module, name, False) for name in ("is_kv_shared_layer", "store_full_length_kv"))


class ModuleComparison:
    """It takes the modules' inputs in one more pass over the step's first microbatch, of which nothing is kept."""

    def __init__(self, engine: Engine, build: Callable[[], nn.Module], workload: Any, one_process: OneProcess) -> None:
        self._engine, self._model, self._job = engine, engine.parallel, engine.parallel.job
        self._build, self._workload, self._one_process = build, workload, one_process
        self._as_built = settings_of(engine.model)
        self._plain: PlainCopy  # on rank 0

    def run(self, seconds: float, thorough: bool) -> Findings:
        """Call after a step. With `thorough`, all data ranks are compared, in as many passes as memory demands."""
        channel, found = self._job.channel, Findings(data_ranks=self._model.mesh.data_size if thorough else 1)
        free = sizing.free_memory(self._job)
        units = channel.on_root(lambda: self._prepare(free))
        if isinstance(units, str):
            found.verdict.left_out[WHOLE] = units
            return found
        found.verdict.left_out |= units.left_out
        waiting, deadline = units.wanted(thorough), None
        alike = units.weights.keys() - {WHOLE, *waiting}
        found.verdict.left_out |= dict.fromkeys(alike, "one of each kind was compared; --reference 1 compares all")
        while deadline is None or (thorough and waiting):
            recorder = self._record(waiting, units)
            first, deadline = deadline is None, deadline or time.monotonic() + seconds
            if first and WHOLE in units.weights and not channel.any(not recorder.complete):
                whole = Findings(data_ranks=found.data_ranks)
                self._compare(WHOLE, units, recorder.recording, deadline, whole)
                if whole.verdict.tensors or not waiting:
                    return whole
            recorded = {unit for theirs in channel.allgather(list(recorder.recording.starts)) for unit, _ in theirs}
            # Blocks of one kind share their kernels, so one of each kind comes first where time is short.
            for unit in waiting if thorough else sorted(waiting, key=lambda unit: unit not in units.rare):
                if unit in recorded and not channel.broadcast(time.monotonic() > deadline):
                    self._compare(unit, units, recorder.recording, deadline, found)
                    waiting = [other for other in waiting if other != unit]
                if found.verdict.wrong is not None:
                    return found
            if recorded.isdisjoint(units.weights.keys() - {WHOLE}) or channel.broadcast(time.monotonic() > deadline):
                break
        found.verdict.left_out |= dict.fromkeys(waiting, "it did not run, or was past the limits of time and memory")
        found.verdict.left_out[WHOLE] = "the code between its blocks needs the whole model in one process"
        return found

    def trace(self) -> None:
        """Only the extra pass, for a compiler that collects graphs ahead of the run."""
        free = sizing.free_memory(self._job)
        units = self._job.channel.on_root(lambda: self._prepare(free))
        if not isinstance(units, str):
            self._record(units.wanted(thorough=False), units)

    @contextmanager
    def _on_its_own(self) -> Iterator[None]:
        with self._one_process.running(self._job, "the reference modules"), self._model.backend.seeded(0):
            yield

    def _second_copy(self, free: int) -> nn.Module:
        """Without weights. What its constructors draw at random is right only if they have drawn the weights too."""
        built = build_here(self._build, (0, free), whole_here=False)
        size = sum(weight.nbytes for weight in built.module.parameters())
        if built.drew and size <= free // 2 and not (size > extra_pass.LARGE_BYTES and is_stock(built.module)):
            built = build_here(self._build, (free,), whole_here=True)
            for weight in built.module.parameters():
                to_meta(weight)
        return built.module

    def _prepare(self, free: int) -> _Units | str:
        def unrepeatable() -> object:
            return pickle.dumps(SavedGenerators().states), self._one_process.collectives

        with self._on_its_own():
            try:
                model = self._second_copy(free)
                synchronise(model)
                if self._model.precision.fp8:
                    imitate_fp8(model)
            except Exception as error:  # the check must not end the run
                return f"no second copy of it could be built: {str(error).splitlines()[0]}"
        epsilon = self._model.backend.epsilon(self._model.config.precision)
        plain = self._plain = PlainCopy(model, self._model.forward_pass, self._workload.loss, epsilon, unrepeatable)
        weights, left_out = {}, {}
        rare: dict[str, str] = {}
        for unit in [WHOLE, *plain.units()]:
            own = plain.weights_of(unit)
            size = sum(weight.nbytes for weight in own.values())
            if unit != WHOLE and any(map(_shares_keys, plain.modules[unit].modules())):
                left_out[unit] = "it shares keys and values with other blocks"
            elif _COPIES * size <= free and (unit != WHOLE or size <= _WHOLE_BYTES):
                weights[unit] = list(own)
                rare.setdefault(_kind_of(plain.modules[unit]), unit)
            elif unit != WHOLE:
                left_out[unit] = f"rank 0 has only {format_bytes(free)} free"
        large = sum(weight.nbytes for weight in model.parameters()) > extra_pass.LARGE_BYTES
        return _Units(weights, set(rare.values()), left_out, large)

    def _record(self, waiting: Sequence[str], units: _Units) -> Recorder:
        engine, backend = self._engine, self._model.backend
        budget = min(_RECORDING_BYTES, host_memory() // self._job.topology.machine_ranks // 8)
        if backend.lazy:  # where it stays on the device until the pass is over
            budget = min(budget, backend.capacity() // 32)
        recorder = Recorder(self._model, waiting, units.rare, budget, self._as_built)
        self._job.progress.mark("taking the modules' inputs")
        with (
            self._model.forward_pass.brief(*engine.batch.microbatches[0]) as microbatch,
            undone(engine, self._workload),
            without_dropout(engine.model.modules()),
            without_tied_lookups(self._model, self._heads_alone(units)),
            recorder.recording_microbatch(microbatch),
        ):
            repeat(engine, microbatch)
        return recorder

    def _heads_alone(self, units: _Units) -> set[str]:
        """The tied tables that are to get only the output layer's gradient, so that its unit can be judged by it."""
        return set() if WHOLE in units.weights else tied_heads(self._model)

    def _compare(self, unit: str, units: _Units, own: Recording, deadline: float, found: Findings) -> None:
        model, channel, names = self._model, self._job.channel, set(units.weights[unit])
        pieces = [piece for piece in model.weights() if piece.name in names]
        weights = {
            key.removeprefix("weights/"): one for key, one in gather_whole(self._job, pieces, ["weights"]).items()
        }
        frozen_here = [name for name, parameter in model.parameters.items() if not parameter.requires_grad]
        frozen = {name for theirs in channel.gather(frozen_here) for name in theirs}
        tied = model.index.aliases.keys() - self._heads_alone(units)
        for data_rank in range(found.data_ranks):
            ranks = [rank for rank in model.everyone if model.mesh.at(rank).data_rank == data_rank]
            observed = self._collect(own.of(unit, names) if channel.rank in ranks else None, ranks)
            verdict = None
            if observed is not None:
                call = Call(unit, observed, weights, frozen, tied, self._engine.passes.scale.divisor)
                with self._on_its_own():
                    verdict = self._plain.judge(call, deadline)
            verdict, first = channel.broadcast(verdict), found.verdict.wrong
            if first is None:
                found.verdict.add(verdict, count=not data_rank)
            if verdict.wrong is not None and (first is None or first.module == verdict.wrong.module):
                holders = model.holders_of(verdict.wrong.module) if verdict.wrong.module else ranks
                found.ranks = [*found.ranks, *([rank for rank in ranks if rank in holders] or ranks)]

    def _collect(self, own: Recording | None, ranks: Sequence[int]) -> Observed | None:
        """On rank 0, the recordings of the ranks that share a batch."""
        channel, mesh = self._job.channel, self._model.mesh
        if channel.rank:
            if own is not None:
                channel.send(own, 0)
            return None
        stages: list[list[Recording]] = [[] for _ in range(mesh.stage)]
        for rank in ranks:
            stages[mesh.at(rank).index("stage")].append(channel.receive(rank) if rank or own is None else own)
        return Observed(stages, self._model.config.sequence_parallel)
