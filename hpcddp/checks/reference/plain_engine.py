"""A stand-in for `Engine` that takes a step in plain PyTorch on one CPU. It shares no arithmetic with the real one.

The usual step is a `train_step` like any other here. Where one process has to follow the run's split, it takes the step
once for each data rank, and their gradients add up in a `Step`. That works for a step with several updates too, because
the optimizers are given the run's own gradients, which also keeps Adam from amplifying rounding into a false alarm.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcddp.compat import gradient_hooks, plain_name
from hpcddp.config.options import Options
from hpcddp.data.batches import Batch, seed_generators
from hpcddp.engine.batch import Loss, cut_batch
from hpcddp.engine.passes import derive_seed
from hpcddp.errors import UsageError
from hpcddp.parallel.module_state import ModuleState
from hpcddp.tensors.generators import SavedGenerators, global_generators
from hpcddp.tensors.gradient_hooks import InternalHook
from hpcddp.tensors.nested import batch_rows, call, map_leaves

OTHER_UPDATES = "train_step makes other updates in one process than it did on rank 0"


class CannotFollow(UsageError):
    """One process cannot repeat this step. The text says why."""


@dataclass
class Update:
    """One `engine.step`, with its clipped gradients. A parameter that got none has no entry."""

    name: str | None
    loss: float
    norm: float
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class Share:
    """One data rank's part of a step, which is the whole step if there is one rank."""

    batches: Sequence[Batch]  # a train_step gets one, which `forward_backward` cuts into `microbatches`
    step: int
    seed: int
    rank: int = 0
    ranks: int = 1
    microbatches: int = 1


@dataclass
class _Reduction:
    """The passes between two updates, summed over the data ranks so far."""

    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    loss: float = 0.0
    count: float = 0.0
    divisor: float = 0.0  # that stands in for the count until that is known; none for a loss by hand


@dataclass
class Step:
    """What the data ranks' engines share. The first rank goes last, and so it sees the sums."""

    shares: Sequence[Share]
    taken: Sequence[Update] | None  # the run's; without them no optimizer steps
    evaluating: bool = False
    expected_counts: dict[int, float] = field(default_factory=dict)  # of the losses by hand, from an earlier try
    counts: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    reductions: dict[int, _Reduction] = field(default_factory=lambda: defaultdict(_Reduction))
    updates: list[Update] = field(default_factory=list)
    random: bool = False  # the passes have drawn random numbers
    random_update: bool = False  # an optimizer has

    @property
    def rows(self) -> int:
        return sum(batch_rows(*batch) for share in self.shares for batch in share.batches)


class PlainEngine:
    """It has the members of `Engine` that a train_step may use, for one data rank and one step."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: dict[str, Optimizer],
        loss: Loss | None,
        options: Options,
        step: Step,
        share: Share,
    ) -> None:
        self.model, self.optimizers, self.optimizer = model, optimizers, next(iter(optimizers.values()))
        self.steps, self.data_rank, self.data_size = share.step - 1, share.rank, share.ranks
        self._loss, self._options, self._step, self._share = loss, options, step, share
        self._parameters = {plain_name(name): parameter for name, parameter in model.named_parameters()}
        self._updates = step.updates if share.rank == 0 else []
        self._open: _Reduction | None = None
        self._reduced = self._by_hand = 0  # how many reductions, and losses by hand, there have been
        self._earlier = self._microbatch = 0  # of the reductions before, and of this one
        self._mean_loss = 0.0
        self._generator = torch.get_rng_state()  # as it was last seeded

    def __getattr__(self, name: str) -> Any:
        raise CannotFollow(f"train_step uses engine.{name}")

    def take(self, train_step: Callable[[Any, Batch], Any] | None, before_update: Callable[[], None]) -> None:
        """Take the step with the run's seeds. The usual one calls `before_update` after its passes."""
        share, taken = self._share, self._step.taken
        batches = map_leaves(Tensor.clone, list(share.batches))  # the model may write to them
        seed_generators(share.seed, "step", share.step, share.rank)
        others, self._generator = SavedGenerators(global_generators(with_torch=False)), torch.get_rng_state()
        with torch.autocast(
            "cpu", torch.bfloat16, enabled=self._options.precision in ("bf16", "fp8"), cache_enabled=False
        ):
            if train_step is not None:
                self._reseed(derive_seed(self._seed_of(0), "train_step"))
                train_step(self, *batches)
            else:
                self.forward_backward_parts(batches)
                if share.rank:
                    self._reduce()
                else:
                    before_update()
                    self.step()
        self._reseed(0)
        self._step.random |= bool(others.changed())
        if train_step is not None and taken is not None and len(self._updates) != len(taken):
            raise CannotFollow(OTHER_UPDATES)

    def forward_backward(self, inputs: Any, target: Any, *, loss: Loss | None = None) -> None:
        count = min(batch_rows(inputs, target), self._share.microbatches)
        self.forward_backward_parts(cut_batch((inputs, target), count), loss=loss)

    def forward_backward_parts(self, microbatches: Sequence[Batch], *, loss: Loss | None = None, **_: bool) -> None:
        loss = self._loss if loss is None else loss
        if loss is None:
            raise CannotFollow("the workload has no loss()")
        reduction, alone = self._reduction(), len(microbatches) == len(self._step.shares) == 1
        # What a module caches in eval mode is part of one microbatch's graph.
        uncached = ModuleState(self.model.modules()) if self._step.evaluating else None
        for inputs, target in microbatches:
            if uncached is not None:
                uncached.restore()
            with self._seeded(self._seed_of(self._microbatch)), without_gradient_hooks(self._parameters.values()):
                total, count = _sum_and_count(loss(call(self.model, inputs), target), batch_rows(inputs, target))
                # A hook on an activation is to see the gradient of the global batch's mean.
                reduction.divisor = reduction.divisor or (count if alone else 0) or self._step.rows
                reduction.count += count
                self._backward(reduction, total / reduction.divisor)
            self._microbatch += 1

    def backward(self, loss: Any, *, retain_graph: bool = False) -> None:
        step, reduction = self._step, self._reduction()
        total, count = _sum_and_count(loss, batch_rows(*self._share.batches[0]))
        step.counts[self._by_hand] += count
        divisor = count if len(step.shares) == 1 else step.expected_counts.setdefault(self._by_hand, step.rows)
        self._by_hand, self._microbatch = self._by_hand + 1, 1
        with without_gradient_hooks(self._parameters.values()):
            self._backward(reduction, total / (divisor or 1), retain_graph)

    def step(self, name: str | None = None) -> None:
        taken, position = self._step.taken, len(self._updates)
        if taken is not None and (position == len(taken) or taken[position].name != name):
            raise CannotFollow(OTHER_UPDATES)
        chosen = list(self.optimizers.values()) if name is None else [self.optimizers[name]]
        members = {id(weight) for group in chosen[0].param_groups for weight in group["params"]}
        everything = len(chosen) == len(self.optimizers)
        weights = {key: weight for key, weight in self._parameters.items() if everything or id(weight) in members}
        with torch.autocast("cpu", enabled=False):
            self._reduce()
            own = {key: weight.grad for key, weight in weights.items() if weight.grad is not None}
            own = {key: (each.coalesce() if each.is_sparse else each).clone() for key, each in own.items()}
            self._updates.append(Update(name, self._mean_loss, self._clip(list(own.values())), own))
            if taken is not None:
                for key, weight in weights.items():
                    weight.grad = self._like(weight, own.get(key), taken[position].gradients.get(key))
                seed = derive_seed(self._share.seed, self._share.step, "optimizer", *([position] if position else []))
                for optimizer in chosen:
                    self._step_optimizer(optimizer, seed)
        self._reseed(derive_seed(self._seed_of(0), "after", len(self._updates)))

    def loss(self) -> float:
        """The run's where that is known, so that a decision on it falls the same way."""
        return self._last_update().loss

    def grad_norm(self) -> float:
        return self._last_update().norm

    def _last_update(self) -> Update:
        if not self._updates:
            raise CannotFollow("train_step asks for a result of the step before")
        return (self._step.taken or self._updates)[len(self._updates) - 1]

    def _reduction(self) -> _Reduction:
        """The one that is under way. A new one starts from the other ranks' gradients."""
        if self._open is None:
            self._open = self._step.reductions[self._reduced]
            self._earlier, self._microbatch = self._earlier + self._microbatch, 0
            for name, parameter in self._parameters.items():
                parameter.grad = self._open.gradients.get(name)
        return self._open

    def _backward(self, reduction: _Reduction, loss: Tensor, retain_graph: bool = False) -> None:
        with torch.autocast("cpu", enabled=False):
            loss.backward(retain_graph=retain_graph)
        reduction.loss += loss.item()

    def _reduce(self) -> None:
        """On the last rank, leave the gradients of the global batch's mean. A parameter's hook sees those, once."""
        reduction, self._open = self._open, None
        if reduction is None:  # another optimizer steps on the same gradients
            return
        self._reduced += 1
        scale = reduction.divisor / (reduction.count or 1) or 1.0
        self._mean_loss = reduction.loss * scale
        for name, parameter in self._parameters.items():
            summed, parameter.grad = parameter.grad, None
            if self._share.rank:
                reduction.gradients[name] = summed
            elif summed is not None and parameter.requires_grad:
                parameter.backward(summed * scale)
            elif summed is not None:
                parameter.grad = summed * scale

    def _clip(self, gradients: list[Tensor]) -> float:
        """As clip_grad_norm_ does, which takes no sparse gradient. It gives the norm."""
        values = [gradient.values() if gradient.is_sparse else gradient for gradient in gradients]
        limit, kind = self._options.clip_norm, float(self._options.clip_norm_type)
        norm = nn.utils.get_total_norm([tensor for tensor in values if tensor.numel()], kind)
        if limit is not None:
            for tensor in values:
                tensor.mul_((limit / (norm + 1e-6)).clamp(max=1.0))
        return float(norm)

    def _like(self, weight: Tensor, own: Tensor | None, given: Tensor | None) -> Tensor | None:
        """The run's gradient, laid out as autograd would leave it here."""
        if given is None:
            return None
        if own is None or not own.is_sparse:
            return given.clone() if given.is_sparse else torch.empty_like(weight).copy_(given)
        # A sparse optimizer updates the rows that were looked up, even those whose gradient is zero.
        if len(self._step.shares) == self._share.ranks and not self._step.random:
            return given.to_dense().sparse_mask(own)
        return given.clone() if given.is_sparse else given.to_sparse(own.sparse_dim())

    def _step_optimizer(self, optimizer: Optimizer, seed: int) -> None:
        self._reseed(seed)
        optimizer.step()
        self._step.random_update |= not torch.equal(self._generator, torch.get_rng_state())
        torch.set_rng_state(self._generator)

    def _seed_of(self, microbatch: int) -> int:
        return derive_seed(self._share.seed, self._share.step, self._share.rank, self._earlier + microbatch)

    def _reseed(self, seed: int) -> None:
        """Seed torch's generator, after noting whether it has drawn."""
        self._step.random |= not torch.equal(self._generator, torch.get_rng_state())
        self._generator = torch.default_generator.manual_seed(seed).get_state()

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        outer = torch.get_rng_state()
        self._reseed(seed)
        yield
        self._reseed(seed)
        self._generator = torch.default_generator.set_state(outer).get_state()


def _sum_and_count(value: Any, rows: int) -> tuple[Tensor, float]:
    value = value["loss"] if isinstance(value, Mapping) else value
    if isinstance(value, tuple | list):
        return value[0].double().sum(), float(value[1])
    return value.double().sum() * rows, rows


@contextmanager
def without_gradient_hooks(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside, the user's hooks on parameters do not run. They are meant for the gradient of the global batch."""
    tables = [(table, dict(table)) for parameter in parameters for table in gradient_hooks(parameter) if table]
    for table, hooks in tables:
        for key in (key for key, hook in hooks.items() if not isinstance(hook, InternalHook)):
            del table[key]
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)
