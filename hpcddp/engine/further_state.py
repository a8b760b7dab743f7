"""State beside the model's and the optimizer's, which checkpoints are to hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hpcddp.tensors.placement import LocalTensor


@dataclass(frozen=True)
class SavedValues:
    """What `FurtherState.value` gave on each of the ranks that wrote a checkpoint. Tensors come back on the host."""

    of_rank: Callable[[int], Any]
    writers: list[int]  # by rank, the first rank that had the same value
    data_ranks: list[int]  # by rank
    same_layout: bool  # the ranks correspond to those of this run

    @property
    def data_size(self) -> int:
        return max(self.data_ranks) + 1

    def of_data_rank(self, data_rank: int) -> Any:
        """The value of the first rank that took this data rank's batches."""
        return self.of_rank(self.data_ranks.index(data_rank))


class FurtherState:
    """Put one in `engine.further_state`, under a lasting name, on every rank and before a checkpoint is loaded."""

    def tensors(self) -> list[LocalTensor]:
        """Parts of whole tensors, of a kind of their own. A resume fills them in place, under any layout."""
        return []

    def value(self) -> Any:
        """This rank's tensors, numbers, lists and dicts. It must not talk to other ranks."""
        return None

    def restore(self, saved: SavedValues | None) -> None:
        """Called once the engine and `tensors` are loaded, with None if the checkpoint has nothing of this name.

        It must not talk to other ranks. A `UsageError` on any rank is raised on all.
        """
