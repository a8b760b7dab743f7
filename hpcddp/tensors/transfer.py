"""Bringing tensors to rank 0 over the host channel, one at a time."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hpcddp.launch.job import Job
from hpcddp.tensors.host import as_array
from hpcddp.tensors.placement import LocalTensor

Wanted = tuple[int, str]  # a rank and the key of one of its pieces


def stream(job: Job, pieces: Sequence[LocalTensor], wanted: Sequence[Wanted]) -> Iterator[LocalTensor | None]:
    """Yield on rank 0 the pieces that it wants, in order, and None for one that its rank lacks.

    Every rank must run this to its end. Only rank 0's `wanted` counts, and the others yield nothing.
    """
    channel, own = job.channel, {piece.key: piece for piece in pieces}
    for rank, key in channel.broadcast(list(wanted)):
        if channel.rank not in (0, rank):
            continue
        job.progress.mark("gathering tensors")
        if rank == channel.rank:
            piece = own.get(key)
            held = piece and LocalTensor(piece.kind, piece.name, piece.host(), replace(piece.layout, peers=()))
            if rank == 0:
                yield held
                continue
            channel.send(held and (held.kind, held.name, held.tensor.shape, held.tensor.dtype, held.layout), 0)
            if held:
                channel.send_array(as_array(held.tensor), 0)
        elif header := channel.receive(rank):
            kind, name, sizes, dtype, layout = header
            tensor = torch.empty(sizes, dtype=dtype)
            channel.receive_array(as_array(tensor), rank)
            yield LocalTensor(kind, name, tensor, layout)
        else:
            yield None
    channel.barrier()


def stream_logical(job: Job, pieces: Sequence[LocalTensor], kinds: Collection[str]) -> Iterator[LocalTensor]:
    """Every part of the logical model once, from the first of its peers."""
    firsts = job.channel.gather([each.key for each in pieces if each.kind in kinds and each.peers[0] == job.rank])
    wanted = [(rank, key) for rank, keys in enumerate(firsts) for key in keys]
    return (piece for piece in stream(job, pieces, wanted) if piece is not None)


def gather_whole(job: Job, pieces: Sequence[LocalTensor], kinds: Collection[str]) -> dict[str, Tensor]:
    """Copies of the whole logical tensors on rank 0, by key."""
    whole: dict[str, Tensor] = {}
    for piece in stream_logical(job, pieces, kinds):
        if piece.key not in whole:
            whole[piece.key] = torch.empty(piece.whole_shape, dtype=piece.tensor.dtype)
        for box in piece.boxes:
            whole[piece.key][box.whole] = piece.tensor[box.local]
    return whole
