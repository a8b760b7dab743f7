"""Refusing a model whose weights, gradients and optimizer state cannot fit its devices."""

from torch import nn

from hpcddp.config.settings import EngineConfig
from hpcddp.errors import UsageError, counted, format_bytes
from hpcddp.mesh import Mesh
from hpcddp.parallel.optimizer import OptimizerFactory, make_optimizers


def memory_needed(weights: int, grads: int, state: int, mesh: Mesh, strategy: str) -> int:
    """A lower bound on a rank's bytes, before any activations."""
    if strategy == "zero1":
        state //= mesh.data_size
    return (weights + grads + state) // mesh.count("shard", "stage", "tensor")


def check_memory(model: nn.Module, factory: OptimizerFactory, config: EngineConfig, mesh: Mesh, capacity: int) -> None:
    """The model may be on the meta device."""
    weights = sum(parameter.nbytes for parameter in model.parameters())
    trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    if memory_needed(weights, trained, 2 * trained, mesh, config.strategy) <= capacity:
        return  # without a trial optimizer, whose hooks and schedulers would be made twice
    defaults = next(iter(make_optimizers(factory, model).values())).defaults
    state = trained * (2 if "betas" in defaults else 1 if defaults.get("momentum") else 0)
    needed = memory_needed(weights, trained, state, mesh, config.strategy)
    if needed <= capacity:
        return
    ranks = counted(-(-(weights + trained + state) // capacity), "rank")
    fix = f"--strategy fsdp would fit it on {ranks} with this much memory each"
    for other in ("fsdp", "zero1"):
        best = memory_needed(weights, trained, state, EngineConfig(other).mesh(mesh.size), other)
        if best <= capacity:
            without = " without --shard-size" if other == config.strategy else ""
            fix = f"--strategy {other}{without} would need {format_bytes(best)}"
    raise UsageError(
        f"the model has {sum(parameter.numel() for parameter in model.parameters()):,} parameters. Under "
        f"{config.strategy}, its weights, gradients and optimizer state need {format_bytes(needed)} on each rank "
        f"before any activations, and a rank has {format_bytes(capacity)}. {fix}."
    )
