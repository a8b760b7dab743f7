"""Collectives on flat host tensors over one MPI communicator.

Large reductions are a ring of sends with torch doing the arithmetic. That takes about 0.4 of MPI_Allreduce's time,
covers bfloat16, and fixes the order of summation whatever the MPI library.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcddp.launch.mpi import load_library, wait_until
from hpcddp.tensors.host import as_array
from hpcddp.tensors.nested import share

Combine = Callable[..., Tensor]

OPERATIONS: dict[str, tuple[Combine, str]] = {
    "SUM": (torch.add, "SUM"),
    "AVG": (torch.add, "SUM"),
    "PRODUCT": (torch.mul, "PROD"),
    "MAX": (torch.maximum, "MAX"),
    "MIN": (torch.minimum, "MIN"),
    "BAND": (torch.bitwise_and, "BAND"),
    "BOR": (torch.bitwise_or, "BOR"),
    "BXOR": (torch.bitwise_xor, "BXOR"),
}
_RING_BYTES_PER_RANK = 1 << 15  # below this, latency matters more, and the library's tree wins
_SLICE_BYTES = 1 << 21  # a slice that is received is still in cache when it is added
_MESSAGE_BYTES = 1 << 30  # MPI counts are 32-bit


def raw(tensor: Tensor) -> np.ndarray:
    """The bytes of a flat tensor."""
    return as_array(tensor).view(np.uint8)


class Collectives:
    def __init__(self, comm: Any, crowded: bool) -> None:
        self.mpi = load_library()
        self._comm, self._crowded = comm, crowded
        self._direct = comm.Dup()  # keeps the user's tags apart from the ring's messages
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._scratch = torch.empty(2, _SLICE_BYTES, dtype=torch.uint8)

    def wait(self, requests: list[Any]) -> None:
        wait_until(lambda: self.mpi.Request.Testall(requests), self._crowded)

    def post(self, tensor: Tensor, peer: int, send: bool, tag: int | None = None) -> list[Any]:
        """Start a send or a receive. Those with a tag are the user's."""
        comm, data = self._comm if tag is None else self._direct, raw(tensor)
        start = comm.Isend if send else comm.Irecv
        return [start(data[at : at + _MESSAGE_BYTES], peer, tag or 0) for at in range(0, data.size, _MESSAGE_BYTES)]

    def next_sender(self, tag: int) -> int:
        status = self.mpi.Status()
        wait_until(lambda: self._direct.Iprobe(self.mpi.ANY_SOURCE, tag, status), self._crowded)
        return int(status.Get_source())

    def _pass_on(self, outgoing: Tensor, incoming: Tensor) -> None:
        before, after = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        self.wait(self.post(incoming, before, False) + self.post(outgoing, after, True))

    def barrier(self) -> None:
        self.wait([self._comm.Ibarrier()])

    def broadcast(self, tensor: Tensor, root: int) -> None:
        data = raw(tensor)
        for at in range(0, data.size, _MESSAGE_BYTES):
            self.wait([self._comm.Ibcast(data[at : at + _MESSAGE_BYTES], root)])

    def all_reduce(self, tensor: Tensor, operation: str, scale: float = 1.0) -> None:
        """Reduce in place and multiply by `scale`."""
        if self.size > 1 and tensor.nbytes >= _RING_BYTES_PER_RANK * self.size:
            for block in tensor.split(_SLICE_BYTES // tensor.element_size() * self.size):
                spans = (share(len(block), self.size, rank) for rank in range(self.size))
                parts = [block[span.start : span.stop] for span in spans]
                self.reduce_scatter(parts[self.rank], parts, operation, scale)
                self.all_gather(parts)
            return
        if self.size > 1:
            wide = {torch.bfloat16: torch.float32, torch.float16: torch.float32, torch.bool: torch.int32}
            values = tensor.to(wide.get(tensor.dtype, tensor.dtype))
            how = getattr(self.mpi, OPERATIONS[operation][1])
            self.wait([self._comm.Iallreduce(self.mpi.IN_PLACE, as_array(values), how)])
            if values is not tensor:
                tensor.copy_(values)
        if scale != 1:
            tensor.mul_(scale)

    def reduce_scatter(self, output: Tensor, parts: Sequence[Tensor], operation: str, scale: float = 1.0) -> None:
        """`output` becomes the reduction of every rank's `parts[rank]`, times `scale`. It may be that same memory."""
        combine, scratch = OPERATIONS[operation][0], self._scratch.view(output.dtype)
        for at in range(0, max(map(len, parts)), scratch.shape[1]):
            cut = slice(at, at + scratch.shape[1])
            carried = parts[(self.rank - 1) % self.size][cut]
            for hop in range(2, self.size + 1):
                own = parts[(self.rank - hop) % self.size][cut]
                received = scratch[hop % 2, : len(own)]
                self._pass_on(carried, received)
                carried = combine(received, own, out=output[cut] if hop == self.size else received)
            if self.size == 1:
                output[cut] = carried
            if scale != 1:
                output[cut].mul_(scale)

    def all_gather(self, parts: Sequence[Tensor]) -> None:
        """Fill every part from the rank of that number."""
        for hop in range(self.size - 1):
            self._pass_on(parts[(self.rank - hop) % self.size], parts[(self.rank - hop - 1) % self.size])

    def exchange(self, outgoing: dict[int, Tensor], incoming: dict[int, Tensor]) -> None:
        """Send to and receive from any ranks, this one included."""
        requests = [request for peer, tensor in incoming.items() for request in self.post(tensor, peer, False)]
        self.wait(
            requests + [request for peer, tensor in outgoing.items() for request in self.post(tensor, peer, True)]
        )
