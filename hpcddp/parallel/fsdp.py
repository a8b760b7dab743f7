"""Weights, gradients and optimizer state sharded by rows, with FSDP2."""

from collections import Counter, defaultdict
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.overrides import TorchFunctionMode

from hpcddp import compat
from hpcddp.errors import UsageError
from hpcddp.mesh import as_peers
from hpcddp.parallel.blocks import sharding_units
from hpcddp.parallel.buckets import make_buckets
from hpcddp.parallel.called_parts import called_parts
from hpcddp.parallel.fsdp_guard import FsdpGuard, refuse
from hpcddp.parallel.fsdp_rounding import RoundedGathers
from hpcddp.parallel.gradient_sync import GradientSync
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.optimizer import RankOptimizer, is_torch_class
from hpcddp.parallel.shard_errors import failed_on_a_shard, used_outside_its_block
from hpcddp.parallel.sparse import sparse_weights
from hpcddp.tensors.gradient_hooks import GradientHooks
from hpcddp.tensors.nested import map_leaves, tensors_in

_TO_PYTHON = ("item", "__float__", "__int__", "__bool__")


def shard(model: ParallelModel) -> None:
    """Shard each unit of a model that is on the meta device. Every rank must call it."""
    mesh, root = model.mesh, model.root
    units = sharding_units(root)
    by_parts = model.own_step and mesh.stage == 1  # a stage's layers are called only by the engine
    within_units = {module for unit in units for module in unit.modules()}
    parts = [part for part in called_parts(model.module) if part not in within_units] if by_parts else []
    sharded = _shardable(model, parts + units)
    units += parts  # FSDP takes the inner ones first
    slots = [
        (sharded[id(parameter)], owner, attribute)
        for owner in root.modules()
        for attribute, parameter in owner.named_parameters(recurse=False)
        if id(parameter) in sharded
    ]
    ignored = {parameter for parameter in root.parameters() if id(parameter) not in sharded}
    device_mesh = _device_mesh(model)
    for unit in units:
        unit.register_forward_hook(_own_memory)
    for unit in [*units, root]:
        unit.register_forward_hook(_copy_returned_weights)
        unit.register_forward_pre_hook(_keep_missing_gradients, with_kwargs=True)
        trained = [weight for weight in unit.parameters() if id(weight) in sharded and weight.requires_grad]
        narrow = any(weight.dtype.itemsize < model.precision.reduce.itemsize for weight in trained)
        policy = MixedPrecisionPolicy(reduce_dtype=model.precision.reduce if narrow else None)
        fully_shard(unit, mesh=device_mesh, ignored_params=ignored, mp_policy=policy)
        if model.precision.mixed and unit is not root:  # whose weights stay gathered, and loss() may read them
            RoundedGathers(model, unit)
    if mesh.index("stage"):
        root.register_forward_pre_hook(_own_inputs)
    for name, owner, attribute in slots:
        whole, model.parameters[name] = model.parameters[name], getattr(owner, attribute)
        for key, value in vars(whole).items():  # optimizer() may read marks such as `weight.no_decay`
            vars(model.parameters[name]).setdefault(key, value)
    for name in sharded.values():
        layout, own = model.layouts[name], mesh.index("shard")
        peers = as_peers(rank for rank in layout.peers if mesh.at(rank).index("shard") == own)
        model.layouts[name] = layout.rows(model.parameters[name].shape, own, mesh.shard, peers)
    model.retie()


def _device_mesh(model: ParallelModel) -> DeviceMesh:
    mesh, backend = model.mesh, model.backend
    axes = ("replica", "shard") if mesh.replica > 1 else ("shard",)
    groups = [backend.group_among(mesh.partition(axis)).process_group for axis in axes]
    ranks = torch.tensor(mesh.ranks(*axes)).view([mesh.count(axis) for axis in axes])
    return DeviceMesh.from_group(groups, backend.device.type, ranks, mesh_dim_names=axes)


def _shardable(model: ParallelModel, units: list[nn.Module]) -> dict[int, str]:
    """FSDP shards no scalar, empty, integer or sparsely trained tensor, and trains one type in each unit."""
    owners = {id(parameter): unit for unit in [model.root, *units] for parameter in unit.parameters()}
    sparse = sparse_weights(model)
    candidates = {
        name: value
        for name, value in model.parameters.items()
        if id(value) in owners and value.dim() and value.numel() and value.is_floating_point() and name not in sparse
    }
    sizes: defaultdict[nn.Module, Counter[torch.dtype]] = defaultdict(Counter)
    for parameter in candidates.values():
        if parameter.requires_grad:
            sizes[owners[id(parameter)]][parameter.dtype] += parameter.nbytes
    main = {unit: types.most_common(1)[0][0] for unit, types in sizes.items()}
    return {
        id(value): name
        for name, value in candidates.items()
        if not value.requires_grad or value.dtype == main[owners[id(value)]]
    }


def _own_memory(module: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP starts a unit's backward from a hook on its output, which an in-place operation on a view would drop."""
    return map_leaves(lambda tensor: tensor.clone() if compat.is_view(tensor) else tensor, output)


def _own_inputs(module: nn.Module, inputs: Any) -> Any:
    """FSDP hands on views that may not be written to, and a stage may begin with an activation that works in place."""
    return map_leaves(lambda tensor: tensor.clone() if tensor.requires_grad else tensor, inputs)


@torch.compiler.disable
def _copy_returned_weights(module: nn.Module, inputs: Any, output: Any) -> Any:
    """A unit's gathered weights are freed after its forward pass, also one that it returns."""
    gathered = {weight.untyped_storage().data_ptr() for weight in module.parameters() if type(weight) is nn.Parameter}

    def own(tensor: Tensor) -> Tensor:
        plain = tensor.layout == torch.strided and type(tensor) in (Tensor, nn.Parameter)
        return tensor.clone() if plain and tensor.untyped_storage().data_ptr() in gathered else tensor

    return map_leaves(own, output)


@torch.compiler.disable
def _keep_missing_gradients(module: nn.Module, args: Any, kwargs: Any) -> None:
    for tensor in tensors_in((args, kwargs)):
        compat.keep_missing_gradients(tensor)


class Fsdp(GradientSync):
    """FSDP reduces what it shards, and buckets the rest."""

    whole_gradients = False

    def __init__(self, model: ParallelModel) -> None:
        super().__init__(model)
        self._sharded = {name: value for name, value in model.parameters.items() if compat.is_dtensor(value)}
        self._buckets = make_buckets(model, model.parameters.keys() - self._sharded.keys())
        self._units = [unit for unit in model.root.modules() if isinstance(unit, FSDPModule)]
        self._used: set[str] = set()
        self._hooks = GradientHooks(model.root, model.parameters.items(), self._note_gradient, widened=False)
        self._guard = FsdpGuard(model, self._units, self._sharded)
        self._tied = self._groups_across_stages()
        for unit in self._units:
            # Gloo has no averaging reduction, and Neuron's integer ones are inexact.
            unit.set_force_sum_reduction_for_comms(True)
            compat.reduce_unused_parameters(unit)
        if model.own_step:
            compat.start_fsdp(model.root)

    def _groups_across_stages(self) -> dict[str, Any]:
        """For each weight that several stages use, the ranks that have this same shard of it."""
        model, groups = self.model, {}
        for name in model.index.shapes if model.mesh.stage > 1 else ():
            holders = set(model.holders_of(name))
            if len(holders) > model.mesh.size // model.mesh.stage:
                partition = [as_peers(holders.intersection(ranks)) for ranks in model.mesh.partition("stage")]
                groups[name] = model.backend.group_among(partition)
        return {name: group for name, group in groups.items() if name in self._sharded}

    def _note_gradient(self, name: str, parameter: Tensor, gradient: Tensor) -> None:
        self._used.add(name)
        if gradient.is_sparse and name in self._sharded:
            refuse(f"{name} gets a sparse gradient, which cannot be sharded")

    def discard(self) -> None:
        self._used.clear()

    def reduce(self, divisor: Tensor | float) -> None:
        model = self.model
        model.channel.together(self._guard.check_weights)
        here = {name for name, value in model.parameters.items() if name in self._used and value.requires_grad}
        expected = here == model.parameters.keys() - model.index.frozen
        used = self.used_anywhere(here) if model.channel.any(not expected) else here
        self._used.clear()
        self._hooks.follow_unfrozen()
        for name, parameter in model.parameters.items():
            if name not in used:
                parameter.grad = None
            elif name in self._tied:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                self._tied[name].all_reduce([compat.shard_of(parameter.grad)])
        for bucket in self._buckets:
            bucket.reduce(1 / model.mesh.data_size, used)
        self.scale(model.mesh.data_size / divisor)  # both left the mean

    def after_evaluation(self) -> None:
        self._units[0].reshard()  # the root stays gathered for a backward pass that is not coming
        if not self._used:  # nor perhaps is an update, which would check this
            self._guard.check_weights()

    def explain(self, error: RuntimeError) -> None:
        if failed_on_a_shard(error):
            raise used_outside_its_block() from error


class WholeNumbers(TorchFunctionMode):
    """A sum or norm over a DTensor is at first only this rank's share, and that is what `item()` would give."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _TO_PYTHON and compat.is_dtensor(args[0]):
            args = (args[0].full_tensor(), *args[1:])
        return function(*args, **(kwargs or {}))


class FsdpOptimizer(RankOptimizer):
    """The user's optimizer on DTensors, and on any weights that stay whole."""

    def step(self) -> None:
        if self.model.mesh.stage > 1:  # a stage whose weights are all frozen would not fail with the others
            self.model.channel.together(self._step)
        else:
            self._step()

    def _step(self) -> None:
        own_code = not is_torch_class(self.built) or any(compat.step_hooks(self.built))
        try:
            with (
                compat.implicit_replication() if self._mixed else nullcontext(),
                WholeNumbers() if own_code else nullcontext(),
            ):
                self.optimizer.step()
        except (RuntimeError, AssertionError) as error:
            if isinstance(error, RuntimeError) and not failed_on_a_shard(error):  # DTensor's assertions have no text
                raise
            reason = str(error).partition("\n")[0].partition(". ")[0]
            raise UsageError(
                f"the optimizer {type(self.built).__name__} or a hook on it uses an operation that torch cannot run on "
                f"sharded weights ({reason}). Use --strategy zero1, which keeps each weight whole, or another "
                "optimizer, such as AdamW."
            ).on_every_rank() from error

    @cached_property
    def _mixed(self) -> bool:
        return not all(map(compat.is_dtensor, self.model.parameters.values()))
