"""Ways to split a model, behind one `Engine`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hpcddp.backends.choice import check_supported
from hpcddp.errors import UsageError
from hpcddp.parallel.plan import Plan, plan_split
from hpcddp.world import World

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from hpcddp.engine.engine import Engine
    from hpcddp.parallel.base import Strategy


def parallelize(
    world: World,
    model: "nn.Module | Callable[[], nn.Module]",
    *,
    loss: Callable[[Any, Any], Any],
    optimizer: "Callable[[nn.Module], Optimizer]",
    strategy: str = "ddp",
    microbatches: int | None = None,
    stages: int | None = None,
    balance: Sequence[int] | None = None,
    layers: "Callable[[nn.Module], Sequence[nn.Module]] | None" = None,
    pipeline_schedule: str = "auto",
    shard_size: int | None = None,
    activation_checkpointing: bool = False,
    clip_norm: float | None = None,
    clip_norm_type: float = 2,
    schedule: Callable[[int], float] | None = None,
    precision: str = "fp32",
    compile: bool = False,
) -> "Engine":
    """Split a model over the ranks, starting from rank 0's weights. Every rank must call it.

    Args:
        model: a module, or a function that builds one. Given a function, fsdp and pipeline keep the whole model
            on rank 0 alone.
        loss: `loss(output, target)` gives the batch's mean, or `(sum, count)` where samples weigh unequally.
        optimizer: `optimizer(model)` builds the optimizer, once the model is split.
        layers: `layers(model)` gives the sequence that a pipeline splits, where the model is no `nn.Sequential`.
        schedule: `schedule(step)` gives the share of each group's learning rate that a step uses; steps count from 1.

    The other arguments are the `train` options of the same names.
    """
    from hpcddp.engine.engine import Engine
    from hpcddp.parallel.build import build_model

    split = plan_split(world.size, strategy, microbatches, stages, balance, pipeline_schedule, shard_size)
    check_supported(world.backend.choice, world.size, strategy=strategy, shard_size=shard_size, compile=compile)
    if precision not in ("fp32", "bf16"):
        raise UsageError(f"precision {precision!r} is unknown; use fp32 or bf16.")
    if not float(clip_norm_type) >= 1 or (clip_norm is not None and not clip_norm > 0):
        raise UsageError(f"cannot clip to {clip_norm} in norm {clip_norm_type}; give a positive size and 1, 2 or inf.")
    if isinstance(loss, type):
        raise UsageError(f"`loss` is the class {loss.__name__}; give an instance, {loss.__name__}().")
    if not callable(optimizer):
        raise UsageError("`optimizer` must build one, since the model is split first; pass lambda model: SGD(...).")
    plan = Plan(
        split,
        loss,
        optimizer,
        layers,
        schedule,
        activation_checkpointing,
        clip_norm,
        float(clip_norm_type),
        precision,
        compile,
    )
    world.backend.tune_allocator(low_memory=strategy in ("fsdp", "pipeline"))
    return Engine(_strategy_class(strategy, world)(world, build_model(world, model, plan), plan))


def _strategy_class(name: str, world: World) -> "type[Strategy]":
    if world.backend.lazy:
        from hpcddp.parallel import xla as lazy

        return {"ddp": lazy.LazyReplicated, "zero1": lazy.LazyZero, "fsdp": lazy.LazySharded}[name]
    if name == "fsdp":
        from hpcddp.parallel.fsdp import Sharded

        return Sharded
    if name == "pipeline":
        from hpcddp.parallel.pipeline import Pipeline

        return Pipeline
    from hpcddp.parallel.ddp import Replicated, Zero

    return Zero if name == "zero1" else Replicated
