"""Where each tensor lives: the part of it that this rank holds, and the ranks that should hold the same bits."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hpcddp.config.options import MAX_TENSORS
from hpcddp.errors import UsageError
from hpcddp.tensors.host import to_host

_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.", "_fpw_module.")


@dataclass(slots=True)
class LocalTensor:
    """What one rank holds of one logical tensor."""

    kind: str  # weights, grads, buffers, optimizer, settings or local_grads
    name: str
    tensor: Tensor
    peers: Sequence[int]  # from `as_peers`: the ranks that hold this same part, this one among them
    shape: tuple[int, ...] | None = None  # for a shard, the whole tensor's
    offset: tuple[int, ...] = ()
    local: bool = False  # peers rightly differ

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.name}"

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape) if self.shape is None else self.shape

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape without the padding that XLA's shards have."""
        if self.shape is None:
            return tuple(self.tensor.shape)
        return tuple(max(0, min(n, end - at)) for n, end, at in zip(self.tensor.shape, self.shape, self.offset))

    @property
    def box(self) -> tuple[slice, ...]:
        """Where this part lies in the whole tensor."""
        return tuple(slice(at, at + size) for at, size in zip(self.offset, self.sizes))

    def like(self, kind: str, name: str, tensor: Tensor) -> "LocalTensor":
        """A tensor that is laid out as this one is."""
        return LocalTensor(kind, name, tensor, self.peers, self.shape, self.offset)

    def host(self) -> Tensor:
        whole = to_host(self.tensor)
        return whole if self.shape is None else whole[tuple(map(slice, self.sizes))].contiguous()

    def assign(self, values: Tensor) -> None:
        if values.shape != self.tensor.shape:
            padded = values.new_zeros(self.tensor.shape)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        with torch.no_grad():
            self.tensor.copy_(values)


@dataclass
class ModelIndex:
    """The logical model, which is the same on every rank however it is split."""

    shapes: dict[str, tuple[int, ...]]  # of each parameter, under its first name
    aliases: dict[str, list[str]]  # the further names of a tied tensor
    frozen: set[str]
    transient: set[str]  # buffers that state_dict() leaves out
    statistics: set[str]  # buffers that follow each rank's own batches

    @classmethod
    def of(cls, model: nn.Module, prefix: str = "") -> "ModelIndex":
        first: dict[int, str] = {}
        names = cls({}, {}, set(), set(), set())
        for raw, tensor in [*model.named_parameters(prefix, True, False), *model.named_buffers(prefix, True, False)]:
            name = plain_name(raw)
            if first.setdefault(id(tensor), name) != name:
                names.aliases.setdefault(first[id(tensor)], []).append(name)
            elif isinstance(tensor, nn.Parameter):
                names.shapes[name] = tuple(tensor.shape)
                if not tensor.requires_grad:
                    names.frozen.add(name)
        if len(first) > MAX_TENSORS:
            raise UsageError(
                f"the model has {len(first):,} tensors, over the limit of {MAX_TENSORS:,}; stack small ones together."
            ).on_every_rank()
        for path, module in model.named_modules(prefix=prefix):
            own = {plain_name(name): name.rpartition(".")[2] for name, _ in module.named_buffers(path, False)}
            names.transient |= {name for name, last in own.items() if last in module._non_persistent_buffers_set}
            if getattr(module, "track_running_stats", False) and not isinstance(module, nn.SyncBatchNorm):
                names.statistics |= set(own)
        return names

    def absorb(self, other: "ModelIndex") -> None:
        for field in fields(self):
            getattr(self, field.name).update(getattr(other, field.name))


def as_peers(ranks: Iterable[int]) -> Sequence[int]:
    """One spelling for each set of ranks, which is cheap to hash where it can be a range."""
    ordered = tuple(sorted(ranks))
    span = range(ordered[0], ordered[-1] + 1, ordered[1] - ordered[0] if len(ordered) > 1 else 1)
    return span if tuple(span) == ordered else ordered


def plain_name(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def is_dtensor(tensor: object) -> bool:
    if type(tensor) in (Tensor, nn.Parameter):
        return False
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and absent unless someone uses it
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Tensor) -> Tensor:
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()  # type: ignore[attr-defined]


def place(kind: str, name: str, tensor: Any, peers: Sequence[int]) -> LocalTensor:
    """A DTensor says where it lives; a plain tensor is replicated on `peers`."""
    if not is_dtensor(tensor):
        return LocalTensor(kind, name, tensor, peers)
    mesh, at = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    sizes, offset = list(tensor.shape), [0] * tensor.dim()
    # FSDP over tensor parallelism cuts what the inner mesh dimension has cut already, and marks that with a stride.
    for axis, how in sorted(enumerate(tensor.placements), key=lambda item: hasattr(item[1], "split_factor")):
        if hasattr(how, "dim"):
            chunk = -(-sizes[how.dim] // mesh.size(axis))
            start = min(sizes[how.dim], chunk * at[axis])
            offset[how.dim] += start
            sizes[how.dim] = min(chunk, sizes[how.dim] - start)
    same = tuple(slice(None) if how.is_replicate() else at[axis] for axis, how in enumerate(tensor.placements))
    ranks = as_peers(mesh.mesh[same].flatten().tolist())
    return LocalTensor(kind, name, local_part(tensor), ranks, tuple(tensor.shape), tuple(offset))


def state_tensors(
    weights: LocalTensor, state: Mapping[str, Any], peers: Sequence[int] | None = None
) -> Iterator[LocalTensor]:
    """A parameter's optimizer state. `peers` is for state that is not replicated as the parameter is."""
    for key, value in state.items():
        if isinstance(value, Tensor):
            tensor = local_part(value)
            piece = weights.like("optimizer", f"{weights.name}:{key}", tensor)
            if tensor.shape != weights.tensor.shape:
                piece.shape, piece.offset = None, ()
            yield piece if peers is None else replace(piece, peers=peers)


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
    text = bytearray(json.dumps(group_settings(optimizer)).encode())
    return LocalTensor("settings", "param_groups", torch.frombuffer(text, dtype=torch.uint8), peers)


class GradientHooks:
    """Calls `seen(name, parameter, gradient)` with each gradient that backward computes, before any reduction."""

    def __init__(
        self, model: nn.Module, parameters: Iterable[tuple[str, Tensor]], seen: Callable[[str, Tensor, Tensor], None]
    ) -> None:
        self._seen = seen
        self._handles: list[RemovableHandle] = []
        self._hooked: dict[str, Tensor] = {}
        sharded = {}
        for name, parameter in parameters:
            if is_dtensor(parameter):
                sharded[id(parameter)] = name
            else:
                self._hook(name, parameter)
        if sharded:
            from torch.distributed.fsdp import FSDPModule

            # FSDP computes with whole copies, which exist only once it has gathered them for a forward pass.
            for unit in model.modules():
                if isinstance(unit, FSDPModule):
                    self._hook_when_gathered(unit, sharded)

    def _hook_when_gathered(self, unit: nn.Module, sharded: dict[int, str]) -> None:
        slots = [
            (sharded[id(parameter)], owner, attribute)
            for owner in unit.modules()
            for attribute, parameter in owner.named_parameters(recurse=False)
            if id(parameter) in sharded
        ]

        @torch.compiler.disable
        def gathered(*_: object) -> None:
            for name, owner, attribute in slots:
                parameter = getattr(owner, attribute)
                if self._hooked.get(name) is not parameter and not is_dtensor(parameter):
                    self._hook(name, parameter)

        self._handles.append(unit.register_forward_hook(gathered, prepend=True))  # before FSDP's own reshards

    def _hook(self, name: str, parameter: Tensor) -> None:
        if parameter.requires_grad:
            self._hooked[name] = parameter
            self._handles.append(parameter.register_hook(lambda gradient: self._seen(name, parameter, gradient)))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
