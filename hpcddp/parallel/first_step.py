"""When to watch a model for what it does: some guards cost too much for every step."""

from collections.abc import Sequence

from torch import nn


class FirstStep:
    """A step in eval mode, as the reference check takes, does not show what the first in training mode will do."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._seen: set[bool] = set()

    def _training(self) -> bool:
        return any(child.training for module in self._modules for child in module.modules())

    @property
    def pending(self) -> bool:
        """Whether the step that is under way, or the next, is to be watched."""
        return True not in self._seen and self._training() not in self._seen

    def seen(self) -> None:
        """That step has been watched."""
        self._seen.add(self._training())
