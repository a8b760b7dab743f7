"""`mpi4py`, a torch.distributed backend for CPU tensors that works with the stock PyTorch wheel.

Collectives finish before they return, even with `async_op=True`; sends and receives are asynchronous.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hpcddp.backends.mpi_collectives import OPERATIONS, Collectives
from hpcddp.launch.mpi import load_library

NAME = "mpi4py"


def register(crowded: bool) -> None:
    """Make the backend known to torch.distributed."""

    def create(options: Any, _: Any) -> MpiGroup:
        world = load_library().COMM_WORLD
        ranks = list(options.global_ranks_in_group) or list(range(options.group_size))
        # Only a group's members are asked to create it.
        comm = world.Create_group(world.Get_group().Incl(ranks))
        return MpiGroup(Collectives(comm, crowded), options.group_id)

    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu"])


class _Work(dist.Work):
    def __init__(self, result: Any, finish: Callable[[], None] | None = None, source: int = -1) -> None:
        super().__init__()
        self._result, self._finish, self._source = result, finish, source

    def wait(self, timeout: Any = None) -> bool:
        if self._finish is not None:
            self._finish()
            self._finish = None
        return True

    def is_completed(self) -> bool:
        return self.wait()

    def result(self) -> Any:
        return self._result

    def _source_rank(self) -> int:
        return self._source

    def get_future(self) -> torch.futures.Future[Any]:
        self.wait()
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._result)
        return future


def _flat(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or tensor.layout != torch.strided:
        raise RuntimeError(f"the {NAME} backend carries only dense CPU tensors; use --transport gloo for sparse ones")
    return tensor.detach().contiguous().view(-1)


@contextmanager
def _filling(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Flat tensors to write into, which are the originals' own memory unless those are strided."""
    flats = [_flat(tensor) for tensor in tensors]
    yield flats
    for tensor, flat in zip(tensors, flats):
        if not tensor.is_contiguous():
            tensor.detach().copy_(flat.view(tensor.shape))


class MpiGroup(dist.ProcessGroup):
    supports_coalescing = supports_splitting = False

    def __init__(self, collectives: Collectives, name: str) -> None:
        super().__init__(collectives.rank, collectives.size)  # type: ignore[call-arg]
        self.collectives, self._name = collectives, name
        # MPI reads a send's memory until it completes, whether or not the caller keeps its handle.
        self._sending: list[list[Any]] = []

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> Any:
        return self._name

    def _get_backend(self, device: torch.device) -> Any:
        """The group is its own backend, which `batch_isend_irecv` asks for from torch 2.14 on."""
        return self if torch.device(device).type == "cpu" else super()._get_backend(device)

    def _operation(self, options: Any) -> tuple[str, float]:
        for name in OPERATIONS:
            if getattr(options, "reduceOp", dist.ReduceOp.SUM) == getattr(dist.ReduceOp, name):
                return name, 1 / self.size() if name == "AVG" else 1.0
        raise RuntimeError(f"the {NAME} backend has no such reduction; use one of {', '.join(OPERATIONS)}")

    def allreduce(self, tensors: Any, opts: Any = None) -> _Work:  # type: ignore[override]
        with _filling(*([tensors] if isinstance(tensors, Tensor) else tensors)) as flats:
            for flat in flats:
                operation, scale = self._operation(opts)
                inexact = flat.is_floating_point() or flat.is_complex()
                self.collectives.all_reduce(flat, operation, scale if inexact else 1.0)
                if scale != 1 and not inexact:  # as NCCL averages integers, which Lightning's logging asks for
                    flat.div_(self.size(), rounding_mode="trunc")
        return _Work(tensors)

    def reduce(self, tensors: Any, opts: Any) -> _Work:  # type: ignore[override]
        return self.allreduce(tensors if self.rank() == opts.rootRank else [each.clone() for each in tensors], opts)

    def broadcast(self, tensors: Any, opts: Any) -> _Work:  # type: ignore[override]
        with _filling(*tensors) as flats:
            self.collectives.broadcast(flats, [opts.rootRank] * len(flats))
        return _Work(tensors)

    def barrier(self, opts: Any = None) -> _Work:
        self.collectives.barrier()
        return _Work([])

    def _gather_into(self, parts: Sequence[Tensor], own: Tensor) -> None:
        if parts[self.rank()].data_ptr() != own.data_ptr():
            parts[self.rank()].copy_(_flat(own))
        self.collectives.all_gather(parts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> _Work:
        for parts, own in zip(outputs, inputs):
            with _filling(*parts) as flats:
                self._gather_into(flats, own)
        return _Work(outputs)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> _Work:
        for output, own in zip(outputs, inputs):
            with _filling(output) as (flat,):
                self._gather_into(flat.tensor_split(self.size()), own)
        return _Work(outputs)

    def all_gather_single(self, output: Tensor, own: Tensor, opts: Any = None) -> _Work:
        return self.all_gather_single_coalesced([output], [own])

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> _Work:  # type: ignore[override]
        for output, parts in zip(outputs, inputs):
            with _filling(output) as (flat,):
                self.collectives.reduce_scatter(flat, [_flat(part) for part in parts], *self._operation(opts))
        return _Work(outputs)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> _Work:
        return self.reduce_scatter(outputs, [_flat(whole).tensor_split(self.size()) for whole in inputs], opts)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> _Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def _exchange(self, outgoing: dict[int, Tensor], incoming: dict[int, Tensor]) -> _Work:
        with _filling(*incoming.values()) as flats:
            self.collectives.exchange(
                {peer: _flat(each) for peer, each in outgoing.items()}, dict(zip(incoming, flats))
            )
        return _Work(list(incoming.values()))

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> _Work:  # type: ignore[override]
        return self._exchange({opts.rootRank: inputs[0]}, dict(enumerate(outputs[0])) if outputs else {})

    def gather_single(self, output: Tensor, own: Tensor, opts: Any) -> _Work:
        if self.rank() != opts.rootRank:
            return self.gather([], [own], opts)
        with _filling(output) as (flat,):
            self.gather([flat.tensor_split(self.size())], [own], opts)
        return _Work([output])

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> _Work:  # type: ignore[override]
        return self._exchange(dict(enumerate(inputs[0])) if inputs else {}, {opts.rootRank: outputs[0]})

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> _Work:
        return self._exchange(dict(enumerate(inputs)), dict(enumerate(outputs)))

    def all_to_all_single(
        self, output: Tensor, whole: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> _Work:
        def cut(tensor: Tensor, sizes: list[int]) -> Sequence[Tensor]:
            return tensor.detach().split(sizes) if sizes else tensor.detach().tensor_split(self.size())

        return self.alltoall(cut(output, output_sizes), cut(whole, input_sizes))

    def send(self, tensors: Any, peer: int, tag: int) -> _Work:
        requests = self.collectives.post(_flat(tensors[0]), peer, True, tag)
        self._sending = [each for each in self._sending if not self.collectives.mpi.Request.Testall(each)]
        self._sending.append(requests)
        return _Work(tensors, lambda: self.collectives.wait(requests))

    def recv(self, tensors: Any, peer: int, tag: int) -> _Work:
        flat = _flat(tensors[0])
        requests = self.collectives.post(flat, peer, False, tag)

        def finish() -> None:
            self.collectives.wait(requests)
            if not tensors[0].is_contiguous():
                tensors[0].detach().copy_(flat.view(tensors[0].shape))

        return _Work(tensors, finish, peer)

    def recv_anysource(self, tensors: Any, tag: int) -> _Work:
        return self.recv(tensors, self.collectives.next_sender(tag), tag)

    # The names that torch 2.9 calls.
    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]
