"""Giving each rank its part of the initial weights, on its device."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hpcddp.compat import attach_gradient_hooks, own_buffers, plain_name, swap_tensors
from hpcddp.launch.channel import Channel
from hpcddp.parallel.loading.deferral import Pending
from hpcddp.parallel.model import ParallelModel
from hpcddp.storage.safetensors import read_slice
from hpcddp.tensors.host import as_array, to_host
from hpcddp.tensors.placement import LocalTensor


class InitialWeights:
    """Each rank reads its slices of what a file has. Rank 0 sends the rest, a tensor at a time.

    Making it moves the model's parameters to the meta device.
    """

    def __init__(self, model: ParallelModel, pending: dict[str, Pending]) -> None:
        self._job, self._sources, self._pending = model.job, model.sources, pending
        self._values = {name: to_meta(parameter) for name, parameter in model.parameters.items()}

    def read_into(self, pieces: Sequence[LocalTensor]) -> None:
        held = {piece.name: piece for piece in pieces}
        for name in [name for name in self._values if name not in self._sources]:
            self._job.progress.mark("sending each rank its weights")
            values = self.take(name)
            if name in held:
                held[name].assign(held[name].cut(values))
        self._job.channel.together(lambda: self._read_stored(pieces))

    def take(self, name: str) -> Tensor:
        """One whole parameter, once. Every rank must call it."""
        values, pending = self._values.pop(name), self._pending.pop(name, None)
        if name in self._sources:
            return read_slice(self._sources[name], dtype=values.dtype)
        if pending is not None and self._job.rank == 0:
            values = pending.values(values.dtype)
        return from_first(self._job.channel, values)

    def _read_stored(self, pieces: Sequence[LocalTensor]) -> None:
        for piece in pieces:
            if piece.name in self._sources:
                self._job.progress.mark("reading the model's weights")
                piece.assign(piece.cut(self._sources[piece.name]))


def to_meta(parameter: Tensor) -> Tensor:
    """Move a parameter to the meta device, keeping its identity and so its ties. Returns the values that it had.

    It becomes row-major, the only layout that FSDP shards.
    """
    return replace_values(parameter, torch.empty_like(parameter, device="meta", memory_format=torch.contiguous_format))


def replace_values(parameter: Tensor, values: Tensor) -> Tensor:
    """Give a parameter other values, of any shape and device, and return its old ones."""
    other = nn.Parameter(values, parameter.requires_grad)
    vars(other).update(vars(parameter))
    swap_tensors(parameter, other)
    attach_gradient_hooks(parameter, parameter)  # autograd's side of them left with the old values
    return other.detach()


def from_first(channel: Channel, tensor: Tensor) -> Tensor:
    """Rank 0's values of a tensor, on the host. They go over the host channel, which keeps every bit."""
    values = to_host(tensor) if channel.rank == 0 else torch.empty(tensor.shape, dtype=tensor.dtype)
    channel.broadcast_array(as_array(values))
    return values


def copy_from_first(channel: Channel, pieces: Sequence[LocalTensor]) -> None:
    """Give whole tensors rank 0's values, in place."""
    for piece in pieces:
        values = from_first(channel, piece.tensor)
        if piece.tensor.is_meta:  # a buffer made from a weight on the meta device, such as a pruning mask
            swap_tensors(piece.tensor, values)
        elif channel.rank:
            piece.assign(values)


def place_replica(model: ParallelModel) -> None:
    """Move a whole model to the device. On XLA that makes a new parameter for each name, without ties or hooks."""
    copy_from_first(model.channel, model.weights())
    place_buffers(model)
    model.module.to(model.backend.device)
    for raw, parameter in model.module.named_parameters():
        name = plain_name(raw)
        if name in model.parameters and model.parameters[name] is not parameter:
            attach_gradient_hooks(model.parameters[name], parameter)
            model.parameters[name] = parameter
    model.retie()


def place_buffers(model: ParallelModel) -> None:
    """Move this rank's buffers to the device, keeping their ties."""
    moved = {id(piece.tensor): piece.tensor.to(model.backend.device) for piece in model.buffers()}
    for module in model.module.modules():
        table = own_buffers(module)
        table.update({name: moved[id(buffer)] for name, buffer in table.items() if id(buffer) in moved})


def allocate_weights(model: ParallelModel) -> None:
    """Give memory on the device to the parts that this rank holds, which are on the meta device until now."""
    for parameter in model.parameters.values():
        replace_values(parameter, torch.empty_like(parameter, device=model.backend.device))
