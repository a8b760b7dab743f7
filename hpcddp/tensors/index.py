"""The names of a model's tensors, which are the same on every rank however the model is split."""

from dataclasses import dataclass, field, fields

import torch
from torch import Tensor, nn

from hpcddp.compat import non_persistent_buffers, plain_name
from hpcddp.config.options import MAX_TENSORS
from hpcddp.errors import UsageError


@dataclass
class ModelIndex:
    """The logical model."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of each parameter, under its first name
    aliases: dict[str, list[str]] = field(default_factory=dict)  # the further names of a tied tensor
    frozen: set[str] = field(default_factory=set)
    transient: set[str] = field(default_factory=set)  # buffers that state_dict() leaves out
    statistics: set[str] = field(default_factory=set)  # buffers that follow each rank's own batches
    sparse: dict[str, str] = field(default_factory=dict)  # the layouts of sparse buffers, which files hold as dense
    # The keys that state_dict() gives a tensor, where they are not its names: as under torch.compile or a hook.
    keys: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module, prefix: str = "") -> "ModelIndex":
        """Read a model that has not been split."""
        first: dict[int, str] = {}
        index = cls()
        for raw, tensor in [*model.named_parameters(prefix, True, False), *model.named_buffers(prefix, True, False)]:
            name = plain_name(raw)
            if first.setdefault(id(tensor), name) != name:
                index.aliases.setdefault(first[id(tensor)], []).append(name)
            elif isinstance(tensor, nn.Parameter):
                index.shapes[name] = tuple(tensor.shape)
                if not tensor.requires_grad:
                    index.frozen.add(name)
            elif tensor.layout != torch.strided:
                index.sparse[name] = str(tensor.layout).removeprefix("torch.")
        if len(first) > MAX_TENSORS:
            raise UsageError(
                f"the model has {len(first):,} tensors, over the limit of {MAX_TENSORS:,}; stack small ones together."
            ).on_every_rank()
        for path, module in model.named_modules(prefix=prefix):
            own = {plain_name(name) for name, _ in module.named_buffers(path, False)}
            index.transient |= {plain_name(f"{path}.{name}".lstrip(".")) for name in non_persistent_buffers(module)}
            if getattr(module, "track_running_stats", False) and not isinstance(module, nn.SyncBatchNorm):
                index.statistics |= own
        return index

    def state_dict_keys(self, model: nn.Module) -> dict[str, list[str]]:
        """What `keys` should be, by the model's own `state_dict()`."""
        tensors = {plain_name(name): tensor for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
        by_name = {alias: name for name in tensors for alias in [name, *self.aliases.get(name, [])]}
        by_memory = {_memory(tensor): name for name, tensor in tensors.items() if _memory(tensor)}
        found: dict[str | None, list[str]] = {}
        for key, value in model.state_dict().items():
            found.setdefault(by_name.get(plain_name(key)) or by_memory.get(_memory(value)), []).append(key)
        usual = {name: [] if name in self.transient else [name, *self.aliases.get(name, [])] for name in tensors}
        return {name: found.get(name, []) for name in tensors if sorted(found.get(name, [])) != sorted(usual[name])}

    def absorb(self, other: "ModelIndex") -> None:
        """Add another model's names, which have a prefix of their own."""
        for spec in fields(self):
            getattr(self, spec.name).update(getattr(other, spec.name))


def _memory(value: object) -> tuple[object, ...] | None:
    if not isinstance(value, Tensor) or value.layout != torch.strided or not value.is_cpu or not value.numel():
        return None
    return value.data_ptr(), value.shape, value.stride(), value.dtype
