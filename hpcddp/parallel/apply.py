"""From a model to one rank's part of it. `BLOCK_TRANSFORMS` has the order in which its blocks are changed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType

from torch import nn
from torch.optim import Optimizer

from hpcddp.compat import inductor_can_repeat
from hpcddp.config.settings import EngineConfig
from hpcddp.errors import UsageError
from hpcddp.mesh import Mesh
from hpcddp.parallel import validate
from hpcddp.parallel.blocks import Chain, find_blocks, sharding_units
from hpcddp.parallel.build import ModelFactory, build_model
from hpcddp.parallel.compiler import Compiled
from hpcddp.parallel.decoder import find_decoder
from hpcddp.parallel.expert_kernel import compute_experts
from hpcddp.parallel.forward_pass import ForwardPass
from hpcddp.parallel.fp8_layers import note_fp8, use_fp8
from hpcddp.parallel.gradient_sync import GradientSync
from hpcddp.parallel.lean_blocks import make_lean
from hpcddp.parallel.memory import check_memory
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.optimizer import OptimizerFactory, RankOptimizer, make_optimizers
from hpcddp.parallel.owner_sum import OwnerSum, suits_owner_sum
from hpcddp.parallel.pipeline import Pipeline
from hpcddp.parallel.recompute import Recomputed, checkpoint_activations
from hpcddp.parallel.rehearsal import rehearsal_for
from hpcddp.parallel.replicate import BucketAllReduce, replicate
from hpcddp.parallel.stages import LayersFunction, cut_stages
from hpcddp.parallel.sync_batch_norm import synchronise
from hpcddp.parallel.tensor.split import PlanFunction, TensorSplit
from hpcddp.parallel.weights import InitialWeights, allocate_weights, copy_from_first, place_buffers, place_replica
from hpcddp.parallel.zero import ZeroOptimizer, zero_optimizer
from hpcddp.parallel.zero_rows import RowReduceScatter, RowShardedOptimizer
from hpcddp.world import World


@dataclass(frozen=True)
class Recipe:
    """What a workload, or a caller of `parallelize`, gives to be split."""

    source: nn.Module | ModelFactory
    optimizer: OptimizerFactory
    layers: LayersFunction | None = None
    tensor_plan: PlanFunction | None = None
    forward_pass: Callable[[ParallelModel], ForwardPass] | None = None
    initialize: Callable[[ParallelModel], None] | None = None
    own_step: bool = False
    own_loop: bool = True  # the user's code takes the steps, and may read any `grad` after one


@dataclass(frozen=True)
class Split:
    """What splitting a model gives the engine."""

    model: ParallelModel
    sync: GradientSync
    optimizers: list[RankOptimizer]
    pipeline: Pipeline | None = None
    tensor: TensorSplit | None = None


def split_model(world: World, recipe: Recipe, config: EngineConfig, mesh: Mesh) -> Split:
    """Builds the model, transforms its blocks, loads its weights and makes the optimizer. Every rank must call it."""
    backend, together = world.backend, world.job.channel.together
    replicated = not (config.strategy == "fsdp" or _is_staged(config, mesh) or mesh.tensor > 1)
    backend.tune_allocator(low_memory=not replicated)

    def check_fits(built: nn.Module) -> None:
        check_memory(built, recipe.optimizer, config, mesh, backend.capacity())

    only_fp32 = config.strategy == "fsdp" and not backend.has_dtensor  # as torch_xla's FSDP demands
    narrows = config.precision != "fp32" and not only_fp32
    initial = build_model(world.job, recipe.source, replicated, check_fits, as_stored=narrows)
    module = initial.module
    model = ParallelModel(world, module, config, mesh)
    model.sources, model.own_step, model.edits_weights = initial.sources, recipe.own_step, recipe.own_step
    together(lambda: _validate(model, replicated))
    synchronise(module)
    backend.prepare_model(module)
    copy_from_first(model.channel, model.buffers())
    weights = None if replicated else InitialWeights(model, initial.pending)
    if config.strategy == "fsdp" and narrows:
        model.rehearsal = rehearsal_for(module, backend, model.precision.compute)
    no_fp8 = use_fp8(model) if model.precision.fp8 else None
    tensor = _choose_pass(model, recipe)
    if config.precision == "fp8":
        note_fp8(model.forward_pass, no_fp8)
    if weights is not None and config.strategy == "fsdp" and not backend.has_dtensor:
        return _split_on_xla(model, recipe, weights)

    for transform in BLOCK_TRANSFORMS:
        transform(model, _Cuts(tensor, recipe.layers))
    if weights is None:
        place_replica(model)
    else:
        place_buffers(model)
        allocate_weights(model)
        weights.read_into(model.weights())
    if tensor is not None:
        tensor.hook_gradients()
    if recipe.initialize is not None:
        recipe.initialize(model)
    built = together(lambda: make_optimizers(recipe.optimizer, module))
    sync: GradientSync
    optimizers: list[RankOptimizer]
    if not recipe.own_loop and suits_owner_sum(model, list(built.values())):
        optimizers = [zero := ZeroOptimizer(model, *built.values())]
        sync = OwnerSum(model, zero)
    else:
        sync, adopt = _data_axis(model)
        optimizers = [adopt(each) for each in built.values()]
    for name, adopted in zip(built, optimizers):
        adopted.name = name
    return Split(model, sync, optimizers, Pipeline(model) if mesh.stage > 1 else None, tensor)


def outline_split(model: ParallelModel, recipe: Recipe) -> None:
    """Does to a model on the meta device all that decides its activations, for a plan."""
    cuts = _Cuts(_choose_pass(model, recipe), recipe.layers)
    _split(model, cuts)
    _recompute(model, cuts)


def _choose_pass(model: ParallelModel, recipe: Recipe) -> TensorSplit | None:
    """Has the layers compute with slices, and then asks the workload how batches are to go through them."""
    tensor = TensorSplit(model, recipe.tensor_plan) if model.mesh.tensor > 1 else None
    if recipe.forward_pass is not None:
        model.forward_pass = model.channel.together(partial(recipe.forward_pass, model))
        model.root = model.forward_pass.root
    compute_experts(model)
    return tensor


@dataclass(frozen=True)
class _Cuts:
    tensor: TensorSplit | None
    layers: LayersFunction | None


def _split(model: ParallelModel, cuts: _Cuts) -> None:
    """Keeps this rank's stage, and its slices of that stage's weights."""
    if _is_staged(model.config, model.mesh):
        model.channel.together(lambda: cut_stages(model, cuts.layers))
    if cuts.tensor is not None:
        cuts.tensor.slice_weights()


def _recompute(model: ParallelModel, cuts: _Cuts) -> None:
    """Has backward run each block again: all of it, or all but what is kept."""
    if model.config.activation_checkpointing:
        keep = model.config.keep_activations
        model.recomputed = checkpoint_activations(model.backend, model.root, keep, _blocks(model))
    elif model.forward_pass.lean_blocks:
        make_lean(model.root)


def _compile(model: ParallelModel, cuts: _Cuts) -> None:
    """Compiles each block, unless the engine is to compile the finished root."""
    if model.compiled_whole and model.config.strategy == "fsdp":
        # FSDP's hooks end the root's graph at each unit, and the compiler begins no new one in torch.nn's own code.
        for unit in [*sharding_units(model.root), model.root]:
            if isinstance(unit.forward, MethodType):
                unit.forward = model.backend.compile(unit.forward)
    if not model.config.compile or model.compiled_whole:
        return
    if model.mesh.tensor > 1 and model.backend.name == "cuda" and not inductor_can_repeat():
        return model.compiler.drop("before torch 2.10 it may give the tensor ranks kernels that round differently")
    model.compiler.untried = True
    lengths = 1 if model.forward_pass.lengths_vary else None
    for block in _blocks(model):
        compiled = partial(Compiled, model.compiler, name=type(block).__name__, block=block, lengths=lengths)
        if not isinstance(outer := block.forward, Recomputed):
            block.forward = compiled(outer)
            continue
        block.forward = compiled(outer, whole=outer.traced, plain=outer.function)
        if not model.config.keep_activations:  # which has to see each operator
            outer.function = compiled(outer.function)  # for a block that makes several graphs


def _blocks(model: ParallelModel) -> list[nn.Module]:
    """This rank's blocks. Those of a Hugging Face decoder are known even where a stage has only one."""
    decoder = find_decoder(model.module) if model.stage_takes_inputs or model.forward_pass.compiles_blocks else None
    held = set(model.root.modules())
    return find_blocks(model.root, by_size=False) or [
        each for each in (decoder.blocks if decoder else ()) if each in held
    ]


def _shard(model: ParallelModel, cuts: _Cuts) -> None:
    """Leaves each rank some rows of every weight. It comes last, so that a block's weights are gathered around it."""
    if model.config.strategy == "fsdp":
        from hpcddp.parallel.fsdp import shard

        if model.own_step and isinstance(model.root, nn.ModuleDict | nn.ModuleList):  # which FSDP takes for no root
            model.root = Chain(model.module)
        place_buffers(model)  # or FSDP would move them itself
        shard(model)


# What one of them needs to know of another is in the options or in `ParallelModel`.
BLOCK_TRANSFORMS = (_split, _recompute, _compile, _shard)


def _is_staged(config: EngineConfig, mesh: Mesh) -> bool:
    return config.strategy == "pipeline" or config.stage_count(mesh.size) > 1


def _split_on_xla(model: ParallelModel, recipe: Recipe, weights: InitialWeights) -> Split:
    """torch_xla's FSDP has to load each unit as it wraps it, so it does the transforms' work by itself."""
    from hpcddp.parallel.xla_fsdp import shard_on_xla

    if recipe.own_step:
        raise UsageError("fsdp on XLA cannot follow a train_step of your own; use --strategy zero1.").on_every_rank()
    sync, only = shard_on_xla(model, recipe.optimizer, weights)
    if recipe.initialize is not None:
        recipe.initialize(model)
    return Split(model, sync, [only])


def _validate(model: ParallelModel, replicated: bool) -> None:
    module, stays = model.module, replicated and model.backend.on_host
    model.index.keys = model.channel.on_root(lambda: model.index.state_dict_keys(module))
    if model.config.strategy == "fsdp":
        validate.check_shardable(module)
    if not (stays and model.config.strategy == "ddp"):
        validate.check_shared_memory(module)
    if not stays:
        validate.release_derived(module)


def _data_axis(model: ParallelModel) -> tuple[GradientSync, Callable[[Optimizer], RankOptimizer]]:
    """How gradients are reduced, and what each of the user's optimizers becomes."""
    strategy = model.config.strategy
    if strategy == "fsdp":
        from hpcddp.parallel.fsdp import Fsdp, FsdpOptimizer

        return Fsdp(model), partial(FsdpOptimizer, model)
    if strategy == "zero1" and model.backend.shards_optimizer_by_rows:
        rows = RowReduceScatter(model)
        return rows, partial(RowShardedOptimizer, model, sync=rows)
    shared = strategy == "zero1" and (model.mesh.data_size > 1 or model.mesh.size == 1)
    # A train_step may call the model's parts, past any wrapper.
    sync = BucketAllReduce(model) if model.own_step and not model.backend.lazy else replicate(model)
    return sync, partial(zero_optimizer if shared else RankOptimizer, model)
