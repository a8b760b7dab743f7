"""The host channel over gloo, for jobs that MPI did not launch."""

from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hpcddp.launch.channel import Channel

# Waiting is the stall watchdog's business: it knows who is being waited for.
FOREVER = timedelta(days=20)


class GlooChannel(Channel):
    """A gloo group of its own, so that the default process group stays free for the backend or the user's script."""

    name = "gloo"

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        # torch's type stubs leave out this class's collectives.
        self._group: Any = dist.ProcessGroupGloo(dist.PrefixStore("channel", store), rank, size, FOREVER)

    def sum(self, array: np.ndarray) -> np.ndarray:
        total = array.copy()
        self._group.allreduce([torch.from_numpy(total)]).wait()
        return total

    def barrier(self) -> None:
        self.sum(np.zeros(1, np.int64))

    def close(self) -> None:
        """Join gloo's threads. One that lets go of a tensor while Python is shutting down can abort the process."""
        del self._group

    def _gather(self, raw: np.ndarray, everywhere: bool) -> np.ndarray:
        rows = torch.empty((self.size if everywhere or self.rank == 0 else 0, raw.size), dtype=torch.uint8)
        if everywhere:
            self._group.allgather([list(rows)], [torch.from_numpy(raw)]).wait()
        else:
            options = dist.GatherOptions()
            options.rootRank = 0
            self._group.gather([list(rows)] if self.rank == 0 else [], [torch.from_numpy(raw)], options).wait()
        return rows.numpy()

    def _broadcast(self, raw: np.ndarray, root: int) -> None:
        self._group.broadcast(torch.from_numpy(raw), root).wait()

    def _send(self, raw: np.ndarray, to: int) -> None:
        self._group.send([torch.from_numpy(raw)], to, 0).wait()

    def _receive(self, raw: np.ndarray, source: int) -> None:
        self._group.recv([torch.from_numpy(raw)], source, 0).wait()
