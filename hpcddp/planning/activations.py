"""The activations of a rank, from a rehearsal of training's own forward and backward pass on fake tensors.

The model is split, given its forward pass and recomputed by the code that trains, so a plan follows whatever that does.
"""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hpcddp.backends.choice import BackendChoice
from hpcddp.config.settings import EngineConfig
from hpcddp.engine.batch import loss_sum_and_count
from hpcddp.engine.router_loss import judge
from hpcddp.errors import UsageError
from hpcddp.launch.logs import log
from hpcddp.mesh import Mesh
from hpcddp.parallel.apply import Recipe, outline_split
from hpcddp.parallel.copying import copy_model
from hpcddp.parallel.data_ranks import alone
from hpcddp.parallel.model import ParallelModel
from hpcddp.patches import replaced
from hpcddp.planning.abridged import Abridged, abridge
from hpcddp.planning.fakes import Fakes, Operators
from hpcddp.planning.memory import gathers_rounded
from hpcddp.planning.outline import Outline, describe
from hpcddp.planning.stand_ins import planned_world
from hpcddp.planning.trace import Owner, Recorder, Trace
from hpcddp.runs.result import Kernels
from hpcddp.tensors.nested import call, map_leaves, tensors_in
from hpcddp.workloads.methods import method


class Uncounted(Exception):
    """A pass cannot be rehearsed, for the reason that this gives."""


class _Rehearsal(NamedTuple):
    trace: Trace
    stands_for: dict[str, list[nn.Module]]
    kernels: Kernels | None


class Activations:
    """Counts them for any layout of one workload on one kind of device. Each way of computing is rehearsed once."""

    def __init__(self, outline: Outline, choice: BackendChoice) -> None:
        self._outline, self._choice = outline, choice
        self._operators = Operators()
        self._modules = dict(outline.model.named_modules())
        self._abridged: Abridged | None = None  # once it is known whether the model runs with fewer blocks
        self._rehearsals: dict[tuple[EngineConfig, int], _Rehearsal | Uncounted] = {}

    def count(self, config: EngineConfig, modules: Collection[nn.Module], rows: int, in_flight: int) -> int:
        """The peak in the stage that has these modules, where `in_flight` microbatches of `rows` wait for backward."""

        def peak(traced_rows: int) -> int:
            trace, stands_for, _ = self._rehearsal(config, traced_rows)

            def copies(owner: Owner) -> int:
                same = stands_for[owner.path] if owner.inside_block else [self._modules.get(owner.path)]
                return sum(module is None or module in modules for module in same)

            kept, most = trace.held(copies, gathers_rounded(config, self._choice.name))
            return most + (in_flight - 1) * kept

        few, many = self._outline.traced_rows
        least = peak(few)
        return least if rows == few else round(least + (peak(many) - least) * (rows - few) / (many - few))

    def kernels(self, config: EngineConfig) -> Kernels | None:
        """What would compute attention and the loss, where the workload chooses that."""
        return self._rehearsal(config, self._outline.traced_rows[0]).kernels

    def _rehearsal(self, config: EngineConfig, rows: int) -> _Rehearsal:
        # Data ranks and stages change no pass, except that fsdp on XLA takes a plainer one.
        strategy = "fsdp" if config.strategy == "fsdp" and self._choice.name == "xla" else "ddp"
        whole: Any = dict.fromkeys(("microbatches", "stages", "balance", "shard_size"))
        key = replace(config, strategy=strategy, pipeline_schedule="auto", **whole), rows
        if key not in self._rehearsals:
            # This is the user's code on tensors without values, where it may fail in any way and yet train.
            try:
                with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), replaced(log, "disabled", True):
                    warnings.simplefilter("ignore")
                    self._rehearsals[key] = self._rehearse(*key)
            except Exception as error:
                self._rehearsals[key] = Uncounted(describe(error))
        if isinstance(found := self._rehearsals[key], Uncounted):
            raise found
        return found

    def _rehearse(self, config: EngineConfig, rows: int) -> _Rehearsal:
        if method(self._outline.workload, "train_step"):
            raise UsageError("the workload has a train_step of its own")
        batch = self._outline.batch_of(rows)
        if self._abridged is not None:
            return self._run(self._abridged, config, batch)
        self._abridged = short = abridge(self._outline.model, every_block=False)
        try:
            return self._run(short, config, batch)
        except Exception:
            if all(len(same) == 1 for same in short.stands_for.values()):
                raise
        # Its blocks may pass more than hidden states. If that was not the reason, fewer blocks fail sooner.
        rehearsal = self._run(whole := abridge(self._outline.model, every_block=True), config, batch)
        self._abridged = whole
        return rehearsal

    def _run(self, abridged: Abridged, config: EngineConfig, batch: Any) -> _Rehearsal:
        workload, degree = self._outline.workload, config.tensor_parallel
        mesh = Mesh(tensor=degree, rank=degree - 1)  # rank 0 would also copy the model, to verify its split
        model = ParallelModel(planned_world(self._choice, mesh), copy_model(abridged.model), config, mesh)
        plan, forward_pass = method(workload, "tensor_plan"), method(workload, "hpcddp_forward_pass")
        outline_split(model, Recipe(model.module, lambda _: {}, tensor_plan=plan, forward_pass=forward_pass))
        fakes = Fakes(model.module)
        most_real = self._outline.most_real * sum(tensor.numel() for tensor in tensors_in(batch))
        batch = map_leaves(torch.clone, batch)  # which a model may write to
        roundable = [fakes.tensors[f"model.{name}"] for name in self._outline.roundable & {*model.parameters}]
        recorder = Recorder(model.module, partial(self._operators.call, fakes.mode, most_real), roundable)
        with _as_on_device(model), alone(), torch.enable_grad():
            fakes.run(partial(_both_passes, model, workload.loss, batch, recorder))
        gradients = [weight.grad for weight in fakes.tensors.values() if weight.grad is not None]
        return _Rehearsal(recorder.trace(gradients), abridged.stands_for, model.forward_pass.kernels)


@contextmanager
def _as_on_device(model: ParallelModel) -> Iterator[None]:
    with ExitStack() as stack:
        if model.backend.name in ("xla", "neuron"):  # without a kernel, their compiler gets attention as products
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if model.backend.lazy:  # XLA's autocast keeps no copies of the weights
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
        yield


def _both_passes(model: ParallelModel, loss: Callable[[Any, Any], Any], batch: Any, recorder: Recorder) -> None:
    (inputs, target), gives_loss = batch, model.forward_pass.gives_loss
    with recorder.recording():
        with model.precision.autocast("cpu"):
            output = call(model.root, model.forward_pass.arguments(inputs, target if gives_loss else None))
            total, _ = loss_sum_and_count(judge(None if gives_loss else loss, output, target), 1)
            recorder.end_forward()
        del output
        total.backward()
