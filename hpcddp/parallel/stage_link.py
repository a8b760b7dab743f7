"""What passes between two pipeline stages: any Python value, with its tensors sent from device to device.

Each message describes itself over the host channel, so shapes, lengths and flags may differ between microbatches, and
a gradient of None stays None.
"""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hpcddp.backends.group import Group
from hpcddp.errors import HpcddpError, UsageError
from hpcddp.parallel.model import ParallelModel

_FIX = "Move the cut with --balance, or use --strategy zero1 without --stages."


@dataclass
class Message:
    """A value as bytes, and apart from those its tensors."""

    outline: bytes
    tensors: list[Tensor]


class StageLink:
    """One rank's connection to its neighbours in a pipeline. A send returns once its receive has begun."""

    def __init__(self, model: ParallelModel, group: Group) -> None:
        self._channel, self._device, self._group = model.channel, model.backend.device, group
        self._modules = list(model.module.modules())
        self._numbers = {id(module): number for number, module in enumerate(self._modules)}

    def pack(self, value: Any) -> Message:
        """Take the tensors out of a value. One that occurs twice is sent once, and stays one tensor."""
        tensors: dict[int, tuple[int, Tensor]] = {}

        def persistent_id(item: object) -> object:
            if isinstance(item, Tensor):
                if item.layout != torch.strided or item.is_nested or item.is_meta:
                    raise UsageError(f"a sparse or nested tensor cannot pass between pipeline stages. {_FIX}")
                return "tensor", tensors.setdefault(id(item), (len(tensors), item))[0]
            return (
                ("module", self._numbers[id(item)])
                if isinstance(item, nn.Module) and id(item) in self._numbers
                else None
            )

        class Pickler(pickle.Pickler):
            def persistent_id(self, item: object) -> object:
                return persistent_id(item)

        outline = io.BytesIO()
        try:
            Pickler(outline, pickle.HIGHEST_PROTOCOL).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(f"a layer's output cannot pass between pipeline stages ({error}). {_FIX}") from None
        return Message(outline.getvalue(), [tensor for _, tensor in tensors.values()])

    def unpack(self, outline: bytes, tensors: list[Tensor]) -> Any:
        """The value, with these tensors in their places."""
        tables: dict[str, list[Any]] = {"tensor": tensors, "module": self._modules}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: Any) -> Any:
                return tables[key[0]][key[1]]

        return Unpickler(io.BytesIO(outline)).load()

    def send(self, message: Message | HpcddpError, stage: int) -> None:
        """An error goes in a message's place, so that no neighbour is left waiting."""
        rank = self._group.ranks[stage]
        if isinstance(message, HpcddpError):
            return self._channel.send(message, rank)
        specs = [(tuple(item.shape), item.dtype, item.requires_grad, item.is_cpu) for item in message.tensors]
        self._channel.send((message.outline, specs), rank)
        for tensor in message.tensors:
            if tensor.numel():
                values = tensor.detach().resolve_conj().resolve_neg().to(self._device).contiguous()
                dist.send(values, rank, self._group.process_group)

    def receive(self, stage: int) -> Message | HpcddpError:
        """The tensors are leaves, which require gradients where the sender's did."""
        rank = self._group.ranks[stage]
        header = self._channel.receive(rank)
        if isinstance(header, HpcddpError):
            return header
        tensors = []
        for shape, dtype, requires_grad, on_host in header[1]:
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
            if tensor.numel():
                dist.recv(tensor, rank, self._group.process_group)
            tensors.append((tensor.cpu() if on_host else tensor).requires_grad_(requires_grad))
        return Message(header[0], tensors)
