"""Rank 0's side of the reference check: it repeats each step that the run took, and says what differs."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcddp.checks.reference import diagnosis
from hpcddp.checks.reference.comparison import Comparison, Mismatch
from hpcddp.checks.reference.plain import Attributes, Microbatch, PlainModel, StepResult, Traits
from hpcddp.compat import plain_name
from hpcddp.config.options import Options
from hpcddp.data.batches import Batch, IndexedDataset, StepLoader
from hpcddp.engine.learning_rates import find_schedulers
from hpcddp.parallel.optimizer import is_torch_class
from hpcddp.parallel.sync_batch_norm import synchronise
from hpcddp.tensors.host import to_host
from hpcddp.tensors.nested import map_leaves
from hpcddp.tensors.objects import from_bytes

_SPLIT_SAMPLES = 8


@dataclass(frozen=True)
class TrainingSpec:
    """What one process would need to train as the run does."""

    options: Options
    build_model: Callable[[], nn.Module]
    build_optimizer: Callable[[nn.Module], Optimizer]
    loss: Callable[[Any, Any], Any]
    lr_factor: Callable[[int], float] | None  # None leaves the learning rate to the optimizer's own scheduler
    samples: IndexedDataset
    global_batch_size: int
    data_size: int
    microbatches: int

    def load(self, step: int, data_rank: int) -> list[Batch]:
        """A data rank's microbatches."""
        seed, size = self.options.seed, self.global_batch_size
        return StepLoader(self.samples, seed, size, data_rank, self.data_size, self.microbatches).load(step)

    def load_as_one(self, step: int, size: int, parts: int = 1) -> list[Microbatch]:
        """The step's batch as one process with this batch size would get it."""
        batches = StepLoader(self.samples, self.options.seed, size, 0, 1, parts).load(step)
        return [Microbatch(inputs, target) for inputs, target in batches]


@dataclass
class ObservedStep:
    """What the run did, as whole tensors by key."""

    step: int
    before: dict[str, Tensor]  # weights and buffers
    seed_of: Callable[[int, int], int]  # of a data rank's microbatch
    optimizer_seed: int
    probe: StepResult | None = None  # an extra pass in eval mode, where the real one cannot be repeated
    taken: StepResult = field(default_factory=lambda: StepResult(0.0, {}))
    after: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Verdict:
    mismatches: Sequence[Mismatch] = ()
    cause: diagnosis.Cause | None = None
    not_compared: list[str] = field(default_factory=list)  # keys of tensors that forward writes at random


class Judge:
    """It keeps an optimizer of its own from step to step, which checks the run's state, hooks and scheduler."""

    def __init__(self, spec: TrainingSpec, epsilon: float) -> None:
        self._spec, self._epsilon = spec, epsilon
        options = spec.options
        with torch.random.fork_rng([]):
            model = spec.build_model()
            optimizer = spec.build_optimizer(model)
        synchronise(model)
        if callable(getattr(optimizer, "train", None)):  # as schedule-free optimizers ask
            optimizer.train()  # type: ignore[attr-defined]
        self._peak_lrs = [float(group["lr"]) for group in optimizer.param_groups]
        clip = options.clip_norm, float(options.clip_norm_type)
        self.plain = PlainModel(model, spec.loss, optimizer, clip, options.precision)
        self.by_rank = False  # follow the run's split and seeds
        self.communicates = False  # the model or the loss joins the ranks' batches itself

    def traits(self) -> Traits:
        """Try the model on two samples."""
        size = min(2, self._spec.global_batch_size)
        return self.plain.traits(self._spec.load_as_one(1, size)[0], size)

    def adopt_model_state(self, extra_state: dict[str, Tensor], frozen: set[str]) -> None:
        """Take over what the run's state_dict() holds beside tensors, and which of its parameters are frozen."""
        model = self.plain.model
        if extra_state:
            state = model.state_dict()
            keys = {plain_name(key): key for key in state}
            for stored_key, stored in extra_state.items():
                name = stored_key.removeprefix("extra_state/")
                state[keys.get(plain_name(name), name)] = from_bytes(stored, f"the model's state {name}")
            model.load_state_dict(state, strict=False)
        for name, parameter in self.plain.parameters.items():
            parameter.requires_grad_(name not in frozen)

    def adopt_own_state(self, theirs: Optimizer) -> None:
        """Take over what an optimizer of the user's keeps for all its parameters together."""
        own = self.plain.optimizer
        if is_torch_class(own):
            return
        further = {key: value for key, value in theirs.state_dict().items() if key not in ("state", "param_groups")}
        shared = {key: value for key, value in theirs.state.items() if not isinstance(key, Tensor)}
        further, shared = copy.deepcopy(map_leaves(Tensor.cpu, (further, shared)))
        if further:
            own.load_state_dict(own.state_dict() | further)
        own.state.update(shared)

    def adopt_state(self, tensors: dict[str, Tensor], scalars: dict[str, dict[str, Any]]) -> None:
        """Take over the run's optimizer state, where the run has not come straight from the last compared step."""
        state, parameters = self.plain.optimizer.state, self.plain.parameters
        for name, values in scalars.items():
            state[parameters[name]].update(values)
        for key, tensor in tensors.items():
            name, _, slot = key.removeprefix("optimizer/").rpartition(":")
            state[parameters[name]][slot] = tensor

    def adopt_settings(self, groups: list[dict[str, Any]], schedulers: list[Any]) -> None:
        """Take over the run's learning rates and the like, and how far its schedulers have come."""
        for own, theirs in zip(find_schedulers(self.plain.optimizer), schedulers):
            own.load_state_dict(copy.deepcopy(theirs.state_dict()))
        for group, settings in zip(self.plain.optimizer.param_groups, groups):
            group.update(settings)

    def adopt_rates(self, groups: list[dict[str, Any]], peaks: list[float]) -> None:
        """Take over the settings that a workload's scheduler() or on_step() has made between steps."""
        self.adopt_settings(groups, [])
        self._peak_lrs = peaks

    def _batches(self, run: ObservedStep, by_rank: bool, data_ranks: int | None = None) -> list[Microbatch]:
        spec = self._spec
        if not by_rank:
            return [replace(spec.load_as_one(run.step, spec.global_batch_size)[0], seed=run.seed_of(0, 0))]
        return [
            Microbatch(inputs, target, run.seed_of(data_rank, index), new_rank=index == 0)
            for data_rank in range(data_ranks or spec.data_size)
            for index, (inputs, target) in enumerate(spec.load(run.step, data_rank))
        ]

    def verdict(self, run: ObservedStep) -> Verdict:
        """Compare the loss and gradients, and then every weight and buffer after the update."""
        probing, computed = run.probe is not None, run.probe or run.taken
        self.plain.load(run.before)
        comparison = Comparison(self.plain, self._batches(run, self.by_rank), self._epsilon, probing)
        mismatches = comparison.gradients(computed)
        if mismatches:
            split_matches = not self.by_rank and not self.communicates
            if split_matches:
                split = Comparison(self.plain, self._batches(run, by_rank=True), self._epsilon, probing)
                split_matches = not split.gradients(computed)
        else:
            mismatches, split_matches = self._split_mismatches(run.step), True
        if not mismatches:
            return self._judge_update(run, comparison)
        spec, tensors = self._spec, len(computed.gradients)
        clipping = spec.options.clip_norm is not None
        return Verdict(
            mismatches, diagnosis.gradient_cause(mismatches, tensors, split_matches, spec.data_size, clipping)
        )

    def _split_mismatches(self, step: int) -> list[Mismatch]:
        """Following the run's split hides a loss that depends on it, so try a few samples whole and in two parts,
        with random layers and batch statistics off."""
        spec = self._spec
        if not self.by_rank or spec.data_size * spec.microbatches == 1 or spec.samples.collate_is_random:
            return []
        size = min(spec.global_batch_size, _SPLIT_SAMPLES)
        whole, halves = spec.load_as_one(step, size), spec.load_as_one(step, size, parts=2)
        traits = self.plain.traits(whole[0], size, evaluating=True)
        if traits.batch_statistics or traits.torch_random or traits.other_random:  # eval mode left them on
            return []
        in_halves = self.plain.compute(halves, evaluating=True)
        return Comparison(self.plain, whole, self._epsilon, evaluating=True).gradients(in_halves)

    def _judge_update(self, run: ObservedStep, comparison: Comparison) -> Verdict:
        """The optimizer gets the run's own gradients, which keeps Adam from amplifying rounding into a false alarm."""
        plain, unrepeatable = self.plain, []
        if run.probe is not None:  # what forward writes shows only in training mode
            batches = self._batches(run, self.by_rank, data_ranks=1)
            comparison = Comparison(plain, batches, self._epsilon)
            unrepeatable = self._written_at_random(batches, comparison.exact)
        gradients = dict(run.taken.gradients)
        for name, own in comparison.exact.gradients.items():
            if own.is_sparse and name in gradients:
                # A sparse optimizer updates the rows that were looked up, even those whose gradient is zero.
                rows = own if run.probe is None else _as_sparse(gradients[name], own.sparse_dim())
                gradients[name] = gradients[name].to_dense().sparse_mask(rows)
        if self._spec.lr_factor is not None:
            for group, peak in zip(plain.optimizer.param_groups, self._peak_lrs):
                group["lr"] = peak * self._spec.lr_factor(run.step)
        plain.update(comparison.exact, gradients, run.optimizer_seed)
        updated = {key: to_host(tensor).clone() for key, tensor in plain.tensors().items()}
        next_start = Attributes(plain.model)

        keys = [key for key in updated if key in run.after and key not in unrepeatable]
        mismatches = comparison.state(run.after, updated, keys)
        buffers = [wrong.key for wrong in mismatches if wrong.key.startswith("buffers/")]
        if buffers and not self.by_rank and not self.communicates:
            # Buffers may follow each rank's own data, and those of the first data rank are the model's.
            first = Comparison(plain, self._batches(run, by_rank=True, data_ranks=1), self._epsilon)
            still_wrong = {wrong.key for wrong in first.state(run.after, updated | first.exact.written, buffers)}
            mismatches = [wrong for wrong in mismatches if wrong.key in still_wrong or wrong.key not in buffers]
        next_start.restore()
        if not mismatches:
            return Verdict(not_compared=unrepeatable)
        stepped = {f"weights/{name}" for name in gradients} - comparison.exact.written.keys()
        by_optimizer = any(wrong.key in stepped for wrong in mismatches)
        return Verdict(mismatches, diagnosis.WRONG_UPDATE if by_optimizer else diagnosis.WRONG_STATE)

    def _written_at_random(self, batches: list[Microbatch], first: StepResult) -> list[str]:
        if not first.written:
            return []
        reseeded = [replace(batch, seed=batch.seed + 1) for batch in batches]
        second = self.plain.compute(reseeded, keep=first.written).written
        return [key for key, values in first.written.items() if not torch.equal(values, second.get(key, values))]


def _as_sparse(gradient: Tensor, sparse_dim: int) -> Tensor:
    return gradient.coalesce() if gradient.is_sparse else gradient.to_sparse(sparse_dim)
