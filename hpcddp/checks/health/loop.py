"""What the health check must know of a training loop, beyond its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.optim import Optimizer

from hpcddp.checks.health.batches import Passes
from hpcddp.checks.health.mistakes import Mistake
from hpcddp.checks.health.peaks import Peaks


@dataclass(kw_only=True)
class Loop(ABC):
    """No method communicates."""

    cohort: int = 0  # ranks with the same number train one model on different data
    peaks: Peaks | None = None  # of this rank's own gradients, where they are followed
    not_compared: tuple[str, ...] = ()  # what cannot be seen here, and why
    observers: list[Callable[[], list[Mistake]]] = field(default_factory=list)  # each gives what it has seen so far

    @abstractmethod
    def models(self) -> list[tuple[str, nn.Module]]:
        """Each with the prefix of its tensors' names."""

    @abstractmethod
    def parameters(self) -> Mapping[str, Tensor]:
        """Those that this rank holds, by name."""

    @abstractmethod
    def optimizers(self) -> list[Optimizer]:
        """Those whose steps are being checked."""

    @abstractmethod
    def passes(self) -> list[Passes]:
        """The first forward passes of each model."""

    def note_batch(self) -> None:  # noqa: B027
        """A step is being checked, so its batch may be read."""

    def other_weights(self) -> Mapping[str, Tensor]:
        """This rank's part of parameters that the loss reaches outside the models."""
        return {}

    def optimized_elsewhere(self, names: Collection[str]) -> set[str]:
        """Those of these parameters that some other optimizer holds."""
        return set()
