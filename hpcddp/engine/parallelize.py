"""From a model to an `Engine`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from hpcddp.backends import routing
from hpcddp.backends.choice import check_supported
from hpcddp.config.settings import EngineConfig
from hpcddp.errors import UsageError
from hpcddp.launch.logs import log
from hpcddp.world import World

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from hpcddp.engine.engine import Engine
    from hpcddp.parallel.forward_pass import ForwardPass
    from hpcddp.parallel.model import ParallelModel


def parallelize(
    world: World,
    model: "nn.Module | Callable[[], nn.Module]",
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    optimizer: "Callable[[nn.Module], Optimizer | Mapping[str, Optimizer]]",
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
    tensor_parallel: int = 1,
    sequence_parallel: bool = False,
    tensor_plan: "Callable[[nn.Module], Mapping[str, str]] | Mapping[str, str] | None" = None,
    train_step: "Callable[[Engine, Any], Any] | None" = None,
    keep_activations: str | None = None,
) -> "Engine":
    """Split a model over the ranks, starting from rank 0's weights. Every rank must call it.

    Args:
        model: a module, or a function that builds one. Given a function, a model that is split is built whole on
            rank 0 alone, and on no rank if it comes from transformers' `from_pretrained`.
        loss: `loss(output, target)` gives the batch's mean, or `(sum, count)` where samples weigh unequally. In a
            dict, that is "loss", and `Engine.metrics` gives the other values. With a `train_step` it is optional.
        optimizer: `optimizer(model)` builds the optimizer, or a dict of them, once the model is split.
        layers: `layers(model)` gives the sequence that a pipeline splits, where the model is no `nn.Sequential`.
        tensor_plan: module patterns mapped to styles such as "colwise", or a function that gives them for the model.
        schedule: `schedule(step)` gives the share of each group's learning rate that a step uses; steps count from 1.
            A rate that you set between steps becomes the new peak. A torch scheduler on `engine.optimizer` works
            too; after a resume, build it with `last_epoch=engine.steps - 1`.
        train_step: `train_step(engine, batch)` is a step of your own, which `Engine.train_step(batch)` then takes.

    The other arguments are the `train` options of the same names. Random layers are seeded from rank 0's
    `torch.initial_seed()` and their position in the run.
    """
    arguments = locals()
    config = EngineConfig(**{spec.name: arguments[spec.name] for spec in fields(EngineConfig)})
    plan = (lambda _: tensor_plan) if isinstance(tensor_plan, Mapping) else tensor_plan
    return build_engine(
        world,
        model,
        config,
        loss=loss,
        optimizer=optimizer,
        layers=layers,
        tensor_plan=plan,
        schedule=schedule,
        train_step=train_step,
    )


def build_engine(
    world: World,
    model: "nn.Module | Callable[[], nn.Module]",
    config: EngineConfig,
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    optimizer: "Callable[[nn.Module], Optimizer | Mapping[str, Optimizer]]",
    layers: "Callable[[nn.Module], Sequence[nn.Module]] | None" = None,
    schedule: Callable[[int], float] | None = None,
    tensor_plan: "Callable[[nn.Module], Mapping[str, str]] | None" = None,
    seed: int | None = None,
    train_step: "Callable[[Engine, Any], Any] | None" = None,
    initialize: "Callable[[ParallelModel], None] | None" = None,
    forward_pass: "Callable[[ParallelModel], ForwardPass] | None" = None,
    own_loop: bool = True,
) -> "Engine":
    """`parallelize` with its options gathered. Without a `seed`, random layers follow rank 0's initial one.

    `initialize` may replace the split model's weights, before an optimizer sees them. `forward_pass` gives a
    workload's own way for a batch to go through the model. Without `own_loop`, no code of the user's takes the steps.
    """
    import torch

    from hpcddp.engine.engine import Engine
    from hpcddp.parallel.apply import Recipe, split_model

    mesh, choice = config.mesh(world.size, world.rank), world.backend.choice
    check_supported(choice, world.size, config)
    if warning := routing.check_mesh(choice, world.job.topology, mesh):
        log.warning(warning)
    if loss is None and train_step is None:
        raise UsageError("there is neither a `loss` nor a `train_step`; pass loss=..., such as F.cross_entropy.")
    if isinstance(loss, type):
        raise UsageError(f"`loss` is the class {loss.__name__}; give an instance, {loss.__name__}().")
    if not callable(optimizer):
        raise UsageError("`optimizer` must build one, since the model is split first; pass lambda model: SGD(...).")
    recipe = Recipe(model, optimizer, layers, tensor_plan, forward_pass, initialize, train_step is not None, own_loop)
    split = split_model(world, recipe, config, mesh)
    seed = world.job.channel.broadcast(torch.initial_seed()) if seed is None else seed
    return Engine(split, loss, schedule, seed, train_step)
