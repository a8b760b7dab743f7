"""Weights, gradients and optimizer state sharded with FSDP2."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor.experimental import implicit_replication

from hpcddp.errors import UsageError
from hpcddp.parallel.base import Batch, Strategy
from hpcddp.parallel.blocks import checkpoint_activations, sharding_units
from hpcddp.parallel.buckets import FlatReducer
from hpcddp.parallel.build import copy_from_first, from_first, to_meta
from hpcddp.tensors.nested import map_leaves
from hpcddp.tensors.placement import LocalTensor, place


def _own_memory(module: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP starts a unit's backward from a hook on its output, which an in-place operation on a view would drop."""
    return map_leaves(lambda tensor: tensor if tensor._base is None else tensor.clone(), output)


def _unshardable(model: nn.Module, units: list[nn.Module]) -> dict[str, nn.Parameter]:
    """What stays replicated. FSDP shards no scalar, empty or integer tensor, and trains one type in each unit."""
    owners = {id(each): unit for unit in units for each in unit.parameters()}
    whole, trained = {}, {}
    sizes: defaultdict[nn.Module, Counter[torch.dtype]] = defaultdict(Counter)
    for name, each in model.named_parameters():
        if not (each.dim() and each.numel() and each.is_floating_point()):
            whole[name] = each
        elif each.requires_grad:
            trained[name] = each
            sizes[owners.get(id(each), model)][each.dtype] += each.nbytes
    main = {unit: types.most_common(1)[0][0] for unit, types in sizes.items()}
    return whole | {name: each for name, each in trained.items() if each.dtype != main[owners.get(id(each), model)]}


class Sharded(Strategy):
    sharded_gradients = True

    def split(self) -> None:
        model, device, group = self.model, self.backend.device, self.plan.split.shard_size
        if self.plan.activation_checkpointing:
            checkpoint_activations(self.backend, model)
        copy_from_first(self.channel, list(model.buffers()))
        buffers = {name: each.to(device) for name, each in model.named_buffers(remove_duplicate=False)}
        units = sharding_units(model)
        whole = _unshardable(model, units)
        initial = {name: to_meta(parameter) for name, parameter in model.named_parameters()}
        if group == self.job.size:
            mesh = init_device_mesh(device.type, (group,))
        else:
            mesh = init_device_mesh(device.type, (self.job.size // group, group), mesh_dim_names=("replica", "shard"))
        for unit in units:
            unit.register_forward_hook(_own_memory)
            fully_shard(unit, mesh=mesh, ignored_params=set(whole.values()))
        fully_shard(model, mesh=mesh, ignored_params=set(whole.values()))
        model.to_empty(device=device)
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)
        self.parameters = dict(model.named_parameters())
        self._weights = {name: place("weights", name, each, self.everyone) for name, each in self.parameters.items()}
        for name, piece in self._weights.items():
            self.job.progress.mark("sending each rank its shard")
            values = from_first(self.channel, initial.pop(name))
            piece.assign(values[piece.box])
        self._reducer = FlatReducer({name: self.parameters[name] for name in whole}, dist.group.WORLD)
        self._mixed = bool(whole)
        self._units = [unit for unit in model.modules() if isinstance(unit, FSDPModule)]
        for unit in self._units:
            # Gloo has no averaging reduction, and Neuron's integer ones are inexact.
            unit.set_force_sum_reduction_for_comms(True)
            if hasattr(unit, "set_reduce_scatter_unused_params"):
                unit.set_reduce_scatter_unused_params(True, recurse=False)
        self._used: set[str] = set()
        self.hook_gradients(lambda name, *_: self._used.add(name))
        self.run_model = self.compiled(model)
        self.optimizer = self.build_optimizer()

    def weights(self, name: str) -> LocalTensor:
        # FSDP pads an uneven shard into new memory at the first forward pass, so only the layout can be kept.
        layout = self._weights[name]
        with torch.no_grad():
            parameter: Any = self.parameters[name]
            return layout.like("weights", name, parameter if layout.shape is None else parameter.to_local())

    def explain(self, error: RuntimeError, batches: Sequence[Batch]) -> None:
        if "mixed torch.Tensor and DTensor" in str(error):
            raise UsageError(
                "the model or its loss uses a block's weight outside that block's forward(), where fsdp holds only a "
                "shard of it. Make it an attribute of the module that uses it too (self.weight = block.weight), or "
                "use --strategy zero1."
            ) from error
        super().explain(error, batches)

    def predict(self, inputs: Any) -> Any:
        output = super().predict(inputs)
        self.model.reshard()  # type: ignore[operator]  # the root stays gathered for a backward that is not coming
        return output

    def reduce(self, totals: Tensor) -> None:
        self.backend.all_reduce([totals])
        trainable = [name for name in self.parameters if name not in self.names.frozen]
        used = self.used_anywhere([name for name in trainable if name not in self._used])
        self._used.clear()
        for name in trainable:
            if name not in used:
                self.parameters[name].grad = None
        self._reducer.reduce(1 / self.data_size, used)
        self.scale_gradients(self.scale(totals, self.data_size))  # both left the mean

    def update(self) -> None:
        try:
            with implicit_replication() if self._mixed else nullcontext():
                super().update()
        except RuntimeError as error:
            if not re.search("[Ss]harding (propagation|strategy)", str(error)):
                raise
            reason = re.split(r"\.\s|\.$|\n", str(error))[0]
            raise UsageError(
                f"{self.optimizer_class.__name__}, as it is set up, uses an operation that torch cannot run on sharded "
                f"weights ({reason}). Use --strategy zero1, which keeps each weight whole, or another optimizer, such "
                "as AdamW."
            ).on_every_rank() from error
