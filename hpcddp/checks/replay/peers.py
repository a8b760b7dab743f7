"""Which data rank repeats whose work."""

from collections import Counter
from typing import Any

from hpcddp.launch.job import Job
from hpcddp.mesh import Mesh


class Ring:
    """The data ranks in a circle. Each is all the stages and tensor ranks that share one batch."""

    def __init__(self, job: Job, mesh: Mesh) -> None:
        self._channel, self._mesh = job.channel, mesh
        self.size, self.width = mesh.data_size, mesh.size // mesh.data_size
        nodes = {rank: node for node, ranks in enumerate(job.topology.nodes) for rank in ranks}
        self.shifts = choose_shifts([nodes[data_rank * self.width] for data_rank in range(self.size)])

    def counterpart(self, rank: int, shift: int) -> int:
        """The rank that has the same part of the model, so many data ranks further on."""
        return (rank + shift * self.width) % self._mesh.size

    def pass_on(self, value: Any, shift: int) -> Any:
        """Send a value so many data ranks on, and return the one that arrives. Every rank must call it."""
        rank, shift = self._mesh.rank, shift % self.size
        if not shift:
            return value
        if self._mesh.data_rank // shift % 2:  # a send waits for its receive, so not all may begin with one
            arrived = self._channel.receive(self.counterpart(rank, -shift))
            self._channel.send(value, self.counterpart(rank, shift))
            return arrived
        self._channel.send(value, self.counterpart(rank, shift))
        return self._channel.receive(self.counterpart(rank, -shift))


def choose_shifts(nodes: list[int]) -> list[int]:
    """How far on a data rank's peer is, and its third. `nodes` has each data rank's. Three nodes are best, then two."""
    count, most = len(nodes), max(Counter(nodes).values())
    candidates = sorted({shift % count for shift in (1, 2, most, 2 * most, count // 2)} - {0})
    chosen: list[int] = []
    for _ in range(min(2, len(candidates))):

        def nodes_met(shift: int) -> int:
            return sum(
                len({nodes[(data_rank + by) % count] for by in (0, *chosen, shift)}) for data_rank in range(count)
            )

        chosen.append(max((shift for shift in candidates if shift not in chosen), key=nodes_met))
    return chosen
