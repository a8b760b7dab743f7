"""Forward and backward passes over microbatches, on one rank or along a pipeline."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from hpcddp.engine.batch import Loss, StepBatch
from hpcddp.engine.observer import PassObserver
from hpcddp.engine.router_loss import judge
from hpcddp.engine.user_collectives import checked_collectives
from hpcddp.engine.user_hooks import LossScale
from hpcddp.errors import UsageError
from hpcddp.launch.logs import log
from hpcddp.mesh import DATA
from hpcddp.parallel.apply import Split
from hpcddp.parallel.compiler_trial import Trial
from hpcddp.parallel.data_ranks import DataRanks, alone
from hpcddp.parallel.module_state import ModuleState
from hpcddp.parallel.sync_batch_norm import check_own_groups
from hpcddp.patches import replaced
from hpcddp.tensors.nested import batch_rows, call, tensors_in


def derive_seed(*parts: object) -> int:
    """A seed for one purpose. It has 32 bits, which is all that torch's CPU generator reads."""
    return xxhash.xxh32_intdigest(repr(parts).encode())


def _no_loss(output: Any, target: Any) -> Any:
    raise UsageError(
        "there is no loss(output, target), which evaluation needs, as does forward_backward() without loss=; add one."
    )


class Passes:
    """Runs the user's model and loss."""

    def __init__(self, split: Split, loss: Loss | None) -> None:
        self._model, self._sync, self._pipeline = split.model, split.sync, split.pipeline
        self._loss = _no_loss if loss is None else loss
        self._backend, self._precision = split.model.backend, split.model.precision
        self._pass = split.model.forward_pass
        compiled = split.model.compiled_whole
        self._train = self._backend.compile(split.sync.wrapper) if compiled else split.sync.wrapper
        self.scale = LossScale(split.model)
        self._data_group = self._backend.group(split.model.mesh, *DATA)
        self.data_ranks = DataRanks(self._data_group, self._backend.device, fixed_shapes=self._backend.lazy)
        self.data_ranks.make_default()
        self._unverified = split.tensor
        self.probing = False  # a check is running passes of its own, in eval mode
        self.repeating = False  # the replay check is running passes of its own, which nothing may count
        self.observer = PassObserver()
        self._trained = False

    def train(self, batch: StepBatch, numbers: range, seed_of: Callable[[int], int], final: bool = False) -> None:
        """Add the gradients of these microbatches. `final` says that their reduction comes next."""
        self.verify_split(batch.microbatches[0][0])
        first = not (self._trained or self.probing)
        if first:
            self._trained = True
            self._before_first_pass()
            if self._model.compiler.untried:
                self._try_compiler(*batch.microbatches[0])
        observed = nullcontext() if self.probing else self.observer.passes(batch, numbers, seed_of)
        with observed, self.data_ranks.serving(len(numbers)):
            self._run(batch, numbers, seed_of, final)
        if first:
            self._backend.check_model_state(self._model.module)

    def repeat(self, batch: StepBatch, numbers: range, seed_of: Callable[[int], int]) -> None:
        """Run these microbatches as `train` does, but start no reduction. The caller undoes what they change."""
        self.repeating = True
        try:
            with self.data_ranks.serving(len(numbers)):
                self._run(batch, numbers, seed_of)
        finally:
            self.repeating = False

    def _run(self, batch: StepBatch, numbers: range, seed_of: Callable[[int], int], final: bool = False) -> None:
        def decide_scale() -> None:
            if not self.scale.decided:
                self.scale.decide(sum(batch_rows(*microbatch) for microbatch in batch.microbatches))

        def forward_stage(number: int, received: Any) -> Any:
            assert self._pipeline is not None
            guarded = (
                nullcontext() if self._pipeline.is_last else self._pipeline.guard.before_loss(self._loss_of(batch))
            )
            with self._backend.seeded(derive_seed(seed_of(number), self._pipeline.stage)), guarded:
                return self._forward(batch, number, received)

        try:
            if self._pipeline is not None:
                self._pipeline.train(numbers, forward_stage, self._backward, decide_scale)
            for number in numbers if self._pipeline is None else ():
                last = number == numbers[-1] and not self.repeating
                with self._sync.microbatch(last=last), self._backend.seeded(seed_of(number)):
                    total = self._forward(batch, number, None)
                    decide_scale()
                    # The user's own code in backward may read a gradient that is being summed, or run a collective.
                    early = final and last and self.scale.divisor == 1 and not self.data_ranks.used
                    with self._sync.last_backward() if early else nullcontext():
                        self._backward(total)
                if len(numbers) > 1:  # or XLA's graph would grow with their number, until it cannot be compiled
                    self._backend.end_step()
        except RuntimeError as error:
            self._explain(error, batch)
            raise

    def backward_by_hand(self, batch: StepBatch, value: Any, retain_graph: bool) -> None:
        """Add the gradients of a loss that the user's train_step has computed."""
        if not self._trained:
            self._trained = True
            self._before_first_pass()
        batch.add_share(value, self._data_group).backward(retain_graph=retain_graph)

    @contextmanager
    def evaluating(self) -> Iterator[Loss]:
        """Each batch is scored by itself, as in one process. Gives the loss to do that with."""
        ranks, channel, get_rank = self.data_ranks, self._model.channel, dist.get_rank

        def rank(*args: Any, **kwargs: Any) -> int:
            """A loss may look for its own rows among the gathered ones by its rank."""
            return 0 if ranks.gathered or scope.gathered else get_rank(*args, **kwargs)

        def loss(output: Any, target: Any) -> Any:
            with replaced(dist, "get_rank", rank):
                return self._loss(output, target)

        with alone() as scope:
            yield loss
        ranks.gathered = channel.any(ranks.gathered or scope.gathered)

    def predict(self, inputs: Any, target: Any = None) -> Any:
        """The model's output for inputs on the host, or None on a stage that does not compute it.

        A forward pass that gives the loss does so in place of the output, if there is a target.
        """
        self.verify_split(inputs)
        root, inputs = self._model.root, self._pass.arguments(inputs, target)
        try:
            if self._pipeline is None:
                return call(root, inputs)
            return self._pipeline.predict(lambda _, received: self._model.run_stage(root, inputs, received))
        except RuntimeError as error:
            self._sync.explain(error)
            raise
        finally:
            self._sync.after_evaluation()

    def _loss_of(self, batch: StepBatch) -> Loss:
        return self._loss if batch.loss is None else batch.loss

    def _forward(self, batch: StepBatch, number: int, received: Any) -> Any:
        """The summed loss, or on an earlier stage its output."""
        inputs, target = batch.microbatches[number]
        gives_loss = self._pass.gives_loss and batch.loss is None
        inputs = self._pass.arguments(inputs, target if gives_loss else None)
        target = None if gives_loss else self._backend.to_device(target)
        first = not self.scale.decided
        watching = self._watching() if first else nullcontext()
        with self.observer.forward(number), self._precision.autocast(self._backend.device.type), watching:
            output = self._model.run_stage(self._train, inputs, received)
            if self._pipeline is None or self._pipeline.is_last:
                with checked_collectives(self._model) if first else nullcontext():
                    value = judge(None if gives_loss else self._loss_of(batch), output, target)
                    output = batch.add_loss(value, output, number)
        if self._pipeline is None or self._pipeline.is_last:
            self.observer.loss(output)
        if first:
            self.scale.inspect(output)
        return output

    def verify_split(self, inputs: Any) -> None:
        """Compare the tensor plan with the whole model, at the first call."""
        split, self._unverified = self._unverified, None
        if split is not None:
            with alone():
                split.verify(inputs)

    def _try_compiler(self, inputs: Any, target: Any) -> None:
        """A forward pass that leaves no trace, in which each kind of compiled function meets its real arguments."""
        model, backend = self._model, self._backend
        trial = Trial(backend, backend.epsilon(model.config.precision), self.scale.inspect)
        autocast = self._precision.autocast(backend.device.type)
        state, self.repeating = ModuleState(model.root.modules()), True
        try:
            with model.compiler.trying(trial), alone(), backend.seeded(0), self.scale.watching(), autocast:
                torch.no_grad()(self.predict)(inputs, target)
        finally:
            self.repeating = False
            state.restore()

    def _watching(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._model.compiled_whole else self.scale.watching()

    def _backward(self, total: Tensor) -> None:
        (total if self.scale.divisor == 1 else total / self.scale.divisor).backward()

    def _before_first_pass(self) -> None:
        module = self._model.module
        if not any(child.training for child in module.modules()):
            log.warning(
                "the whole model is in eval mode, as from_pretrained leaves it, so it trains without dropout and "
                "without updating its running statistics. If that is not meant, return model.train() from model()."
            )
        if self._backend.on_host:
            check_own_groups(module)
        self._backend.check_model_state(module)

    def _explain(self, error: RuntimeError, batch: StepBatch) -> None:
        """Raise a UsageError if a known mistake is behind this failure."""
        self._sync.explain(error)
        # NumPy's default type is the usual first mistake with a data set of one's own.
        doubles = any(tensor.dtype == torch.float64 for tensor in tensors_in(batch.microbatches))
        if doubles and all(parameter.dtype != torch.float64 for parameter in self._model.module.parameters()):
            raise UsageError(
                f"the model failed ({error}), and the batch holds float64 where the model does not; convert the data "
                "with .float() or .astype('float32')."
            ) from error
