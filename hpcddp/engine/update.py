"""From each rank's summed gradients to updated weights."""

import difflib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor

from hpcddp.compat import is_dtensor, step_hooks
from hpcddp.engine.batch import StepBatch
from hpcddp.engine.clipping import global_norm
from hpcddp.engine.learning_rates import LearningRates
from hpcddp.engine.modes import OptimizerMode
from hpcddp.engine.user_hooks import LossScale, ParameterHooks
from hpcddp.engine.written_weights import WrittenWeights
from hpcddp.errors import UsageError
from hpcddp.mesh import DATA
from hpcddp.parallel.apply import Split
from hpcddp.parallel.optimizer import RankOptimizer, is_torch_class
from hpcddp.parallel.optimizer_scope import OptimizerScope
from hpcddp.parallel.owner_sum import OwnerSum
from hpcddp.parallel.sparse import SparseGradients
from hpcddp.tensors.many import scale_all
from hpcddp.tensors.placement import LocalTensor


class Stepper:
    """One optimizer, with its learning rates and its guards."""

    def __init__(self, optimizer: RankOptimizer, schedule: Callable[[int], float] | None) -> None:
        self.optimizer, self.name = optimizer, optimizer.name
        self.rates = LearningRates(optimizer.optimizer, optimizer.built, schedule)
        self.mode = OptimizerMode(optimizer)
        self._scope = OptimizerScope(optimizer)

    def members(self) -> set[str]:
        """The names of its parameters on this rank."""
        return {name for names in self.optimizer.group_members() for name in names}

    def has_user_code(self) -> bool:
        return not is_torch_class(self.optimizer.built) or any(step_hooks(self.optimizer.optimizer))

    def step(self, step: int, seed: int) -> None:
        """`seed` is the same on every rank, so that an optimizer that adds noise keeps the replicas equal."""
        self.rates.before_update(step)
        with self._scope.step(), self.optimizer.model.backend.seeded(seed) if self.has_user_code() else nullcontext():
            self.optimizer.step()


class Update:
    """Every rank must make each call."""

    def __init__(self, split: Split, schedule: Callable[[int], float] | None) -> None:
        model = self._model = split.model
        self._pipeline, self.sync, self._tensor = split.pipeline, split.sync, split.tensor
        self.steppers = [Stepper(optimizer, schedule) for optimizer in split.optimizers]
        self.optimizer, self.rates = self.steppers[0].optimizer, self.steppers[0].rates
        self.written = WrittenWeights(model)
        self.norm: Tensor | None = None  # of the last reduced gradients, once it has been asked for
        self.members: set[str] | None = None  # the parameters that the last update was about, if it was not all
        self._hooks = ParameterHooks(model, split.sync)
        built = [optimizer.built for optimizer in split.optimizers]
        sparse = [each for each in built if isinstance(each, torch.optim.SparseAdam) or not is_torch_class(each)]
        self._sparse = SparseGradients(model, (sparse or built)[0])
        self._losses = model.backend.group(model.mesh, *DATA, "stage")  # tensor ranks all have the same loss
        counts_all = split.sync.whole_gradients and not isinstance(split.sync, OwnerSum)
        self._replicated = counts_all and model.mesh.data_size == model.mesh.size

    def named(self, name: str | None) -> list[Stepper]:
        """The optimizer of this name, or without one all of them."""
        chosen = [stepper for stepper in self.steppers if name is None or stepper.name == name]
        if chosen:
            return chosen
        names = [stepper.name for stepper in self.steppers if stepper.name]
        close = difflib.get_close_matches(str(name), names, 1)
        fix = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(names)}."
        raise UsageError(
            f"step({name!r}) names no optimizer; {fix if names else 'call step(), or give the optimizers as a dict.'}"
        )

    def clear_gradients(self) -> None:
        self.sync.discard()
        for parameter in self._model.parameters.values():
            parameter.grad = None

    def begin(self) -> None:
        """Call before a step's first forward pass."""
        for stepper in self.steppers:
            stepper.mode.start_training()
        if self._tensor is not None:
            self._tensor.begin_step()
        self._hooks.defer()
        self._sparse.begin()
        if self._model.first_step.pending:
            self._model.first_step.begin(self._writable(), with_attributes=self._pipeline is not None)

    def _writable(self) -> dict[str, Tensor]:
        """The tensors to which a write in forward() would matter. fsdp has its own guard, on its gathered copies."""
        model = self._model
        if model.mesh.size == 1 or model.backend.lazy:
            return {}
        tensors = {name: weight for name, weight in model.parameters.items() if not is_dtensor(weight)}
        for buffer in model.buffers() if self._pipeline is not None else ():
            inexact = buffer.tensor.is_floating_point() or buffer.tensor.is_complex()
            if inexact and buffer.name not in model.index.statistics:  # backward may read it
                tensors[buffer.name] = buffer.tensor
        return tensors

    def move_schedulers(self) -> None:
        """Call after each step, also one that is skipped."""
        for stepper in self.steppers:
            if stepper.rates.scheduler is not None:
                stepper.rates.scheduler.after_step()

    @contextmanager
    def evaluating(self, has_state: bool) -> Iterator[None]:
        """Schedule-free optimizers show the weights to evaluate and to keep."""
        with ExitStack() as stack:
            for stepper in self.steppers:
                stack.enter_context(stepper.mode.evaluating(has_state))
            yield

    def reduce(self, batch: StepBatch, scale: LossScale) -> None:
        """Leave the gradients of the global batch's mean loss, as one process's backward pass would."""
        if self._model.own_step:  # it may have run the model with no backward pass to follow
            self.sync.after_evaluation()
        self.written.merge_rows()
        if (changes := self._model.first_step.end()) is not None:
            self.written.check(changes)
            if self._pipeline is not None:
                self._pipeline.after_first_step(changes)
        batch.totals = batch.local_totals.clone()
        self._losses.all_reduce([batch.totals])
        count, divisor = batch.count(), 1 if batch.by_hand else scale.divisor
        if not batch.by_hand:
            scale.check(count)
        user_code = any(stepper.has_user_code() for stepper in self.steppers)
        self.sync.user_sees_gradients = user_code or self._model.edits_weights or bool(self._hooks.hooked)
        if self._tensor is not None:
            self._tensor.complete_gradients()
        self.sync.reduce(count if divisor == 1 else count / divisor)
        self._sparse.restore()
        self._hooks.run()
        batch.hooked, batch.reduced = self._hooks.hooked, True

    def clip(self, batch: StepBatch, chosen: list[Stepper]) -> None:
        """Clip the gradients that these optimizers are about to apply, by their own norm."""
        limit, backend = self._model.config.clip_norm, self._model.backend
        self.norm, self.members = None, None if len(chosen) == len(self.steppers) else chosen[0].members()
        # Later, the user's code may have changed the gradients, and XLA would need a second graph.
        own_code = self._model.own_step or chosen[0].name or chosen[0].has_user_code()
        if limit is not None or backend.lazy or own_code:
            self.gradient_norm()
        if limit is not None:
            batch.clip_factor = (limit / (self.gradient_norm() + 1e-6)).clamp(max=1.0)
            if not backend.on_host or batch.clip_factor.item() != 1:
                scale_all([gradient.tensor for gradient in self.gradients()], batch.clip_factor)

    def gradients(self) -> list[LocalTensor]:
        """This rank's parts of the last update's gradients."""
        return self._of_members(self.sync.gradients())

    def _of_members(self, gradients: list[LocalTensor]) -> list[LocalTensor]:
        return [piece for piece in gradients if self.members is None or piece.name in self.members]

    def gradient_norm(self) -> Tensor:
        """The norm of the reduced gradients, before clipping."""
        if self.norm is None:
            self.norm = global_norm(self._model, self._of_members(self.sync.counted_gradients()), self._replicated)
        return self.norm
