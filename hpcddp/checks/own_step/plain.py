"""A user's train_step in plain PyTorch on one CPU. It shares no arithmetic with the engine that it checks."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcddp.checks.reference.plain import Microbatch, Nudge, PlainModel, StepResult
from hpcddp.config.options import Options
from hpcddp.data.batches import seed_generators
from hpcddp.parallel.module_state import ModuleState
from hpcddp.tensors.digests import digests_of
from hpcddp.tensors.nested import batch_rows, call


class CannotFollow(Exception):
    """The train_step does something that has no counterpart here. The text says what."""


@dataclass
class TakenUpdate:
    """One `engine.step` of the run."""

    name: str | None
    loss: float
    norm: float
    gradients: dict[str, Tensor]


def result_of(updates: Sequence[TakenUpdate]) -> StepResult:
    """All updates of a step as one result. Their losses count as one sum."""
    gradients = {
        f"{name} in update {number}{f' ({update.name})' if update.name else ''}": gradient
        for number, update in enumerate(updates, 1)
        for name, gradient in update.gradients.items()
    }
    return StepResult(sum(abs(update.loss) for update in updates), gradients)


class PlainSteps(PlainModel):
    """Each optimizer is given the run's own gradients, which keeps Adam from amplifying rounding into a false alarm."""

    def __init__(
        self, model: nn.Module, optimizers: dict[str, Optimizer], options: Options, start_over: Callable[[], Any]
    ) -> None:
        """`start_over` puts the optimizers and the workload back to the step's start, and gives that workload."""
        clip = options.clip_norm, float(options.clip_norm_type)
        super().__init__(model, _no_loss, next(iter(optimizers.values())), clip, options.precision)
        self.optimizers, self._start_over = optimizers, start_over
        self.taken: list[TakenUpdate] = []
        self.own_step = True  # and not only several optimizers
        self.microbatches = 1
        self.by_microbatch: set[str] | None = None  # what forward() writes, if the run does that several times over
        self.steps = 0  # before the one that is repeated

    def compute(
        self,
        batches: Sequence[Microbatch],
        evaluating: bool = False,
        nudge: Nudge | None = None,
        keep: Collection[str] | None = None,
    ) -> StepResult:
        """The whole step: each update's loss and clipped gradients, and the weights and buffers that have changed."""
        (batch,) = batches
        self.reset(nudge=nudge)
        self.model.zero_grad()
        workload = self._start_over()
        engine = _PlainEngine(self, getattr(workload, "loss", _no_loss), batch_rows(batch.inputs, batch.target))
        seed_generators(batch.seed, "reference")
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16, cache_enabled=False):
            (workload.train_step if self.own_step else _usual_step)(engine, (batch.inputs, batch.target))
        if len(engine.updates) != len(self.taken):
            raise CannotFollow("train_step makes other updates in one process than it did on rank 0")
        result = result_of(engine.updates)
        result.written = self._written() if keep is None else self._copies(keep)
        return result

    @contextmanager
    def noting_writes(self) -> Iterator[None]:
        """The context of a pass that the run takes in microbatches."""
        if self.microbatches == 1:
            yield
            return
        modules, before = ModuleState(self.model.modules()), self._digests()
        yield
        written = {key for key, digest in self._digests().items() if digest != before.get(key)}
        if written or any(modules.changed()):
            self.by_microbatch = written | (self.by_microbatch or set())

    def _digests(self) -> dict[str, bytes]:
        tensors = self.tensors()
        return dict(zip(tensors, digests_of(list(tensors.values()))))

    def clip(self, gradients: list[Tensor]) -> None:
        """By the norm of these alone."""
        self._clip(gradients)


def _usual_step(engine: Any, batch: Any) -> None:
    engine.forward_backward(*batch)
    engine.step()


def _no_loss(output: Any, target: Any) -> Any:
    raise CannotFollow("the workload has no loss()")


class _PlainEngine:
    """What a train_step may ask of an `Engine`."""

    data_rank, data_size = 0, 1

    def __init__(self, plain: PlainSteps, loss: Callable[[Any, Any], Any], rows: int) -> None:
        self.model, self.optimizer, self.optimizers = plain.model, plain.optimizer, plain.optimizers
        self.steps = plain.steps
        self.updates: list[TakenUpdate] = []
        self._plain, self._loss, self._rows = plain, loss, rows
        self._stepped = True
        self._total = self._count = 0.0

    def __getattr__(self, name: str) -> Any:
        raise CannotFollow(f"train_step uses engine.{name}")

    def _add(self, value: Any, rows: int, retain_graph: bool, by_hand: bool) -> None:
        """Losses by hand add up. Batches make one mean, so that the earlier ones' gradients shrink."""
        if self._stepped:
            self.model.zero_grad()
            self._stepped, self._total, self._count = False, 0.0, 0.0
        value = value["loss"] if isinstance(value, Mapping) else value
        total, count = (value[0], float(value[1])) if isinstance(value, tuple | list) else (value * rows, rows)
        both = count if by_hand else self._count + count
        kept = 1.0 if by_hand else self._count / (both or 1)
        for weight in self.model.parameters():
            if weight.grad is not None:
                weight.grad.mul_(kept)
        share = total.double().sum() / (both or 1)
        with torch.autocast("cpu", enabled=False):
            share.backward(retain_graph=retain_graph)
        self._total, self._count = kept * self._total + share.item(), both

    def backward(self, loss: Any, *, retain_graph: bool = False) -> None:
        self._add(loss, self._rows, retain_graph, by_hand=True)

    def forward_backward(self, inputs: Any, target: Any, *, loss: Callable[[Any, Any], Any] | None = None) -> None:
        with self._plain.noting_writes():
            value = (self._loss if loss is None else loss)(call(self.model, inputs), target)
            self._add(value, batch_rows(inputs, target), retain_graph=False, by_hand=False)

    def step(self, name: str | None = None) -> None:
        plain, position = self._plain, len(self.updates)
        if position == len(plain.taken) or plain.taken[position].name != name:
            raise CannotFollow("train_step makes other updates in one process than it did on rank 0")
        chosen = list(self.optimizers.values()) if name is None else [self.optimizers[name]]
        members = {id(weight) for group in chosen[0].param_groups for weight in group["params"]}
        weights = {
            key: weight
            for key, weight in plain.parameters.items()
            if len(chosen) == len(self.optimizers) or id(weight) in members
        }
        own = {key: weight.grad for key, weight in weights.items() if weight.grad is not None}
        own = {key: gradient.coalesce() if gradient.is_sparse else gradient.clone() for key, gradient in own.items()}
        plain.clip(list(own.values()))
        taken = plain.taken[position]
        self.updates.append(TakenUpdate(name, self._total, taken.norm, own))
        for key, weight in weights.items():
            given = taken.gradients.get(key)
            if given is not None and key in own and own[key].is_sparse:
                weight.grad = given.sparse_mask(own[key])
            else:
                weight.grad = None if given is None else torch.empty_like(weight).copy_(given)
        with torch.autocast("cpu", enabled=False):
            for optimizer in chosen:
                optimizer.step()
        self._stepped = True

    def loss(self) -> float:
        """The run's, so that a decision on it falls the same way."""
        return self._plain.taken[max(0, len(self.updates) - 1)].loss

    def grad_norm(self) -> float:
        return self._plain.taken[max(0, len(self.updates) - 1)].norm
