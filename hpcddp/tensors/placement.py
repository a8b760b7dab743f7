"""The tensors that a rank holds, each under its logical name and with its layout."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hpcddp.compat import is_dtensor, is_strided_shard
from hpcddp.mesh import as_peers
from hpcddp.tensors.host import to_host, write_into
from hpcddp.tensors.layout import Box, Layout


@dataclass(slots=True)
class LocalTensor:
    """What one rank holds of one logical tensor."""

    kind: str  # weights, grads, buffers, optimizer, settings, local_grads or extra_state
    name: str
    tensor: Tensor
    layout: Layout
    local: bool = False  # peers rightly differ

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.name}"

    @property
    def peers(self) -> Sequence[int]:
        return self.layout.peers

    @property
    def is_shard(self) -> bool:
        return self.layout.shape is not None

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape) if self.layout.shape is None else self.layout.shape

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape without padding."""
        return self.layout.sizes if self.is_shard else tuple(self.tensor.shape)

    @property
    def offset(self) -> tuple[int, ...]:
        """Where a shard's first box starts in the whole tensor."""
        return self.layout.boxes[0].offset if self.is_shard else ()

    @property
    def boxes(self) -> Sequence[Box]:
        """Where its blocks lie in the whole tensor. Only a shard of a fused weight has more than one."""
        if self.is_shard:
            return self.layout.boxes
        everything = tuple(slice(0, size) for size in self.tensor.shape)
        return [Box(everything, everything)]

    def like(self, kind: str, name: str, tensor: Tensor) -> "LocalTensor":
        """A tensor that is laid out as this one is."""
        return LocalTensor(kind, name, tensor, self.layout)

    def host(self) -> Tensor:
        """Its values in host memory, without padding."""
        values = to_host(self.tensor)
        return values[tuple(map(slice, self.sizes))].contiguous() if self.is_shard else values

    def cut(self, whole: Any, dtype: torch.dtype | None = None) -> Tensor:
        """This rank's part of the whole tensor, or of anything that gives tensors when it is sliced."""
        if len(self.boxes) == 1:
            return torch.as_tensor(whole[self.boxes[0].whole], dtype=dtype)
        part = torch.empty(self.sizes, dtype=dtype or whole.dtype)
        for box in self.boxes:
            part[box.local] = whole[box.whole]
        return part

    def assign(self, values: Tensor) -> None:
        """Overwrite it with values shaped as `host()` gives them."""
        if values.shape != self.tensor.shape:
            padded = values.new_zeros(self.tensor.shape)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        with torch.no_grad():
            layout = self.tensor.layout
            write_into(self.tensor, values if layout == torch.strided else values.to_sparse(layout=layout))


def local_part(tensor: Tensor) -> Tensor:
    """A DTensor's shard on this rank, or a plain tensor itself."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()  # type: ignore[attr-defined]


def place(kind: str, name: str, tensor: Any, peers: Sequence[int]) -> LocalTensor:
    """A DTensor says where it lives; a plain tensor is replicated on `peers`."""
    if not is_dtensor(tensor):
        return LocalTensor(kind, name, tensor, Layout(peers))
    mesh, at = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    sizes, offset = list(tensor.shape), [0] * tensor.dim()
    # FSDP over tensor parallelism cuts what the inner mesh dimension has cut already.
    for axis, how in sorted(enumerate(tensor.placements), key=lambda item: is_strided_shard(item[1])):
        if hasattr(how, "dim"):
            chunk = -(-sizes[how.dim] // mesh.size(axis))
            start = min(sizes[how.dim], chunk * at[axis])
            offset[how.dim] += start
            sizes[how.dim] = min(chunk, sizes[how.dim] - start)
    same = tuple(slice(None) if how.is_replicate() else at[axis] for axis, how in enumerate(tensor.placements))
    ranks = as_peers(mesh.mesh[same].flatten().tolist())
    return LocalTensor(kind, name, local_part(tensor), Layout.block(ranks, tensor.shape, offset, sizes))


def state_tensors(
    weights: LocalTensor, state: Mapping[str, Any], peers: Sequence[int] | None = None
) -> Iterator[LocalTensor]:
    """A parameter's optimizer state. `peers` is for state that is not replicated as the parameter is."""
    whole = Layout(weights.peers if peers is None else peers)
    like_weights = Layout(whole.peers, weights.layout.shape, weights.layout.spans) if peers else weights.layout
    for key, value in state.items():
        if isinstance(value, Tensor):
            tensor = local_part(value)
            layout = like_weights if tensor.shape == weights.tensor.shape else whole
            yield LocalTensor("optimizer", f"{weights.name}:{key}", tensor, layout)


def group_settings(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Each parameter group's settings, as far as JSON can hold them."""

    def simple(value: object) -> bool:
        if isinstance(value, tuple | list):
            return all(isinstance(item, int | float) for item in value)
        return value is None or isinstance(value, int | float | str)

    return [
        {
            key: value.item() if isinstance(value, Tensor) else value
            for key, value in group.items()
            if key != "params" and (simple(value) or (isinstance(value, Tensor) and value.numel() == 1))
        }
        for group in optimizer.param_groups
    ]


def settings_tensor(optimizer: torch.optim.Optimizer, peers: Sequence[int]) -> LocalTensor:
    """The groups' settings as bytes, so that they are compared like any tensor."""
    text = bytearray(json.dumps(group_settings(optimizer)).encode())
    return LocalTensor("settings", "param_groups", torch.frombuffer(text, dtype=torch.uint8), Layout(peers))
