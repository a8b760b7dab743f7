"""Following a step's forward and backward passes, more closely than a `Hook` can."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from hpcddp.engine.batch import StepBatch


class PassObserver:
    """This one does nothing. The replay check puts its own in `Passes.observer`."""

    def passes(self, batch: StepBatch, numbers: range, seed_of: Callable[[int], int]) -> AbstractContextManager[None]:
        """The context in which these microbatches are trained on. Neither a probe nor a repeat enters it."""
        return nullcontext()

    def forward(self, number: int) -> AbstractContextManager[None]:
        """The context of a microbatch's forward pass and loss."""
        return nullcontext()

    def loss(self, total: Tensor) -> None:
        """That microbatch's summed loss, on the stage that computes it."""
