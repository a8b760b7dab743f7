"""The ways of splitting, applied in their one order."""

from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from hpcddp.config.settings import EngineConfig
from hpcddp.mesh import Mesh
from hpcddp.parallel import validate
from hpcddp.parallel.build import ModelFactory, build_model
from hpcddp.parallel.gradient_sync import GradientSync
from hpcddp.parallel.memory import check_memory
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.optimizer import OptimizerFactory, RankOptimizer, make_optimizer
from hpcddp.parallel.pipeline import Pipeline
from hpcddp.parallel.recompute import checkpoint_activations
from hpcddp.parallel.replicate import replicate
from hpcddp.parallel.stages import LayersFunction, cut_stages
from hpcddp.parallel.tensor.split import PlanFunction, TensorSplit
from hpcddp.parallel.weights import InitialWeights, allocate_weights, copy_from_first, place_buffers, place_replica
from hpcddp.parallel.zero import ZeroOptimizer
from hpcddp.parallel.zero_rows import RowReduceScatter, RowShardedOptimizer
from hpcddp.world import World


@dataclass(frozen=True)
class Split:
    """What splitting a model gives the engine."""

    model: ParallelModel
    sync: GradientSync
    optimizer: RankOptimizer
    pipeline: Pipeline | None = None
    tensor: TensorSplit | None = None


def split_model(
    world: World,
    source: nn.Module | ModelFactory,
    config: EngineConfig,
    mesh: Mesh,
    optimizer: OptimizerFactory,
    layers: LayersFunction | None,
    tensor_plan: PlanFunction | None,
) -> Split:
    """Build, slice, cut into stages, recompute, shard, load, and make the optimizer. Every rank must call it."""
    backend, together = world.backend, world.job.channel.together
    sharded, staged = config.strategy == "fsdp", config.strategy == "pipeline" or config.stage_count(mesh.size) > 1
    replicated = not (sharded or staged or mesh.tensor > 1)
    backend.tune_allocator(low_memory=not replicated)
    initial = build_model(
        world.job, source, replicated, lambda built: check_memory(built, optimizer, config, mesh, backend.capacity())
    )
    module = initial.module
    model = ParallelModel(world, module, config, mesh)
    model.sources = initial.sources
    together(lambda: _validate(model, replicated))
    backend.prepare_model(module)
    copy_from_first(model.channel, model.buffers())
    if sharded and not backend.has_dtensor:
        from hpcddp.parallel.xla_fsdp import shard_on_xla

        return Split(model, *shard_on_xla(model, optimizer, InitialWeights(model, initial.pending)))

    weights = None if replicated else InitialWeights(model, initial.pending)
    tensor = TensorSplit(model, tensor_plan) if mesh.tensor > 1 else None
    if staged:
        together(lambda: cut_stages(model, layers))
    if tensor is not None:
        tensor.slice_weights()
    if config.activation_checkpointing:
        checkpoint_activations(backend, model.root)
    if weights is None:
        place_replica(model)
    else:
        place_buffers(model)
        if sharded:
            from hpcddp.parallel.fsdp import shard

            shard(model)
        allocate_weights(model)
        weights.read_into(model.weights())
    if tensor is not None:
        tensor.hook_gradients()
    built = together(lambda: make_optimizer(optimizer, module))
    return Split(model, *_data_axis(model, built), Pipeline(model) if mesh.stage > 1 else None, tensor)


def _validate(model: ParallelModel, replicated: bool) -> None:
    module, stays = model.module, replicated and model.backend.on_host
    model.index.keys = model.channel.on_root(lambda: model.index.state_dict_keys(module))
    if model.config.strategy == "fsdp":
        validate.check_shardable(module)
    if not (stays and model.config.strategy == "ddp"):
        validate.check_shared_memory(module)
    if not stays:
        validate.release_derived(module)


def _data_axis(model: ParallelModel, built: Optimizer) -> tuple[GradientSync, RankOptimizer]:
    strategy = model.config.strategy
    if strategy == "fsdp":
        from hpcddp.parallel.fsdp import Fsdp, FsdpOptimizer

        return Fsdp(model), FsdpOptimizer(model, built)
    if strategy == "zero1" and model.backend.shards_optimizer_by_rows:
        sync = RowReduceScatter(model)
        return sync, RowShardedOptimizer(model, built, sync)
    shared = strategy == "zero1" and (model.mesh.data_size > 1 or model.mesh.size == 1)
    return replicate(model), ZeroOptimizer(model, built) if shared else RankOptimizer(model, built)
