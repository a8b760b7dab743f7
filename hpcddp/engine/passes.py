"""Forward and backward passes over microbatches, on one rank or along a pipeline."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import xxhash
from torch import Tensor

from hpcddp.engine.batch import StepBatch
from hpcddp.engine.user_collectives import checked_collectives
from hpcddp.engine.user_hooks import LossScale
from hpcddp.errors import UsageError
from hpcddp.launch.logs import log
from hpcddp.parallel.apply import Split
from hpcddp.parallel.validate import check_sync_batch_norm
from hpcddp.tensors.nested import batch_rows, call, tensors_in


def derive_seed(*parts: object) -> int:
    """A seed for one purpose. It has 32 bits, which is all that torch's CPU generator reads."""
    return xxhash.xxh32_intdigest(repr(parts).encode())


class Passes:
    """Runs the user's model and loss."""

    def __init__(self, split: Split, loss: Callable[[Any, Any], Any]) -> None:
        self._model, self._sync, self._pipeline, self._loss = split.model, split.sync, split.pipeline, loss
        self._backend, self._precision = split.model.backend, split.model.config.precision
        compiled = split.model.config.compile
        self._train = self._backend.compile(split.sync.wrapper) if compiled else split.sync.wrapper
        self.scale = LossScale(split.model)
        self._unverified = split.tensor
        self.probing = False  # a check is running passes of its own, in eval mode
        self._trained = False

    def train(self, batch: StepBatch, numbers: range, seed_of: Callable[[int], int]) -> None:
        """Add the gradients of these microbatches."""
        self._verify_split(batch.microbatches[0][0])
        first = not (self._trained or self.probing)
        if first:
            self._trained = True
            self._before_first_pass()

        def decide_scale() -> None:
            if not self.scale.decided:
                self.scale.decide(sum(batch_rows(*microbatch) for microbatch in batch.microbatches))

        def forward_stage(number: int, received: Any) -> Any:
            assert self._pipeline is not None
            with self._backend.seeded(derive_seed(seed_of(number), self._pipeline.stage)):
                return self._forward(batch, number, received)

        try:
            if self._pipeline is not None:
                self._pipeline.train(numbers, forward_stage, self._backward, decide_scale)
            for number in numbers if self._pipeline is None else ():
                with self._sync.microbatch(last=number == numbers[-1]), self._backend.seeded(seed_of(number)):
                    total = self._forward(batch, number, None)
                    decide_scale()
                    self._backward(total)
                if len(numbers) > 1:  # or XLA's graph would grow with their number, until it cannot be compiled
                    self._backend.end_step()
        except RuntimeError as error:
            self._explain(error, batch)
            raise
        if first:
            self._backend.check_model_state(self._model.module)

    def predict(self, inputs: Any) -> Any:
        """The model's output, or None on a stage that does not compute it."""
        root = self._model.root
        self._verify_split(inputs)
        try:
            if self._pipeline is None:
                return call(root, inputs)
            return self._pipeline.predict(lambda _, received: self._model.run_stage(root, inputs, received))
        except RuntimeError as error:
            self._sync.explain(error)
            raise
        finally:
            self._sync.after_evaluation()

    def _forward(self, batch: StepBatch, number: int, received: Any) -> Any:
        """The summed loss, or on an earlier stage its output."""
        inputs, target = self._backend.to_device(batch.microbatches[number])
        first = not self.scale.decided
        with self._backend.autocast(self._precision), self._watching() if first else nullcontext():
            output = self._model.run_stage(self._train, inputs, received)
            if self._pipeline is None or self._pipeline.is_last:
                with checked_collectives(self._model) if first else nullcontext():
                    output = batch.add_loss(self._loss(output, target), output, number)
        if first:
            self.scale.inspect(output)
        return output

    def _verify_split(self, inputs: Any) -> None:
        split, self._unverified = self._unverified, None
        if split is not None:
            split.verify(inputs)

    def _watching(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._model.config.compile else self.scale.watching()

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
            check_sync_batch_norm(module)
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
