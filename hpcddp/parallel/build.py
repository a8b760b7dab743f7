"""Building a model without exhausting the node, and refusing one that cannot fit its devices."""

import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from hpcddp.backends.base import host_memory
from hpcddp.errors import UsageError, counted, format_bytes
from hpcddp.launch.channel import Channel
from hpcddp.launch.logs import log
from hpcddp.parallel.plan import Plan
from hpcddp.parallel.validate import check_gradient_hooks, check_shared_memory, check_step_hooks, release_derived
from hpcddp.tensors.host import as_array, to_host
from hpcddp.world import World

_TRIAL_BYTES = 1 << 30


@contextmanager
def init_on_meta(budget: int) -> Iterator[None]:
    """Parameters registered after `budget` bytes of them go to the meta device, before anything initialises them.

    Buffers and other tensors stay real, so this works for models that cannot be built on the meta device.
    Weights that a loader such as from_pretrained puts in place of its own meta placeholders stay real until the block
    ends: they are mapped from a file, and the loader goes on to compare them and to ask for their device.
    """
    seen: set[int] = set()
    moved_to_meta: set[int] = set()
    loaded: list[Tensor] = []
    spent = 0

    def register(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal spent
        if parameter is None or parameter.is_meta or id(parameter) in seen or nn.parameter.is_lazy(parameter):
            return
        spent += parameter.nbytes
        replaced = module._parameters.get(name)
        if spent <= budget:
            seen.add(id(parameter))
        elif replaced is not None and replaced.is_meta and id(replaced) not in moved_to_meta:
            seen.add(id(parameter))
            loaded.append(parameter)
        else:
            moved_to_meta.add(id(parameter))
            to_meta(parameter)

    handle = register_module_parameter_registration_hook(register)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*to a meta parameter")
            yield
    finally:
        handle.remove()
    for parameter in loaded:
        to_meta(parameter)


def to_meta(parameter: Tensor) -> Tensor:
    """Move a parameter to the meta device, keeping its identity and so its ties. Returns the values that it had.

    It becomes row-major, the only layout that FSDP shards.
    """
    return replace_values(parameter, torch.empty_like(parameter, device="meta", memory_format=torch.contiguous_format))


def replace_values(parameter: Tensor, values: Tensor) -> Tensor:
    other = nn.Parameter(values, parameter.requires_grad)
    vars(other).update(vars(parameter))
    if weakref.getweakrefs(parameter):  # a recurrent layer's; swap_tensors would refuse, though they stay valid
        torch._C._swap_tensor_impl(parameter, other)
    else:
        torch.utils.swap_tensors(parameter, other)
    attach_gradient_hooks(parameter, parameter)  # autograd's side of them left with the old values
    return other.detach()


def attach_gradient_hooks(source: Tensor, target: Tensor) -> None:
    if source._backward_hooks:
        target._backward_hooks = source._backward_hooks
    if source._post_accumulate_grad_hooks:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def build_model(world: World, model: nn.Module | Callable[[], nn.Module], plan: Plan) -> nn.Module:
    """A large model is built twice: hollow, to learn whether it fits, and then with its weights."""
    job, factory = world.job, None if isinstance(model, nn.Module) else model
    replicated = plan.split.strategy in ("ddp", "zero1")
    builders = job.topology.machine_ranks if replicated else 1
    whole_here = world.rank == 0 or replicated
    usable, generator = int(0.9 * host_memory()), torch.get_rng_state()
    room, share = usable // builders, usable // job.topology.machine_ranks
    budget = min(room, _TRIAL_BYTES) * whole_here
    built = model if isinstance(model, nn.Module) else _first_build(world, model, budget, share)
    job.channel.together(lambda: _check_model(world, built, plan))
    weights = sum(parameter.nbytes for parameter in built.parameters())
    if factory is not None and whole_here and _is_on_meta(built) and weights <= room:
        torch.set_rng_state(generator)
        with job.progress.long("building the model"):
            built = factory()

    def check_built() -> None:
        if whole_here and _is_on_meta(built):
            raise UsageError(
                f"the model's weights ({format_bytes(weights)}) are on the meta device, or too large for "
                f"{counted(builders, 'rank')} to build in this node's {format_bytes(host_memory())} of host memory. "
                "Return a model with real weights; under --strategy fsdp only rank 0 holds it whole."
            )
        check_gradient_hooks(built, plan.split.strategy)
        check_shared_memory(built, plan.split.strategy, world.backend)
        if not (replicated and world.backend.on_host):
            release_derived(built)

    job.channel.together(check_built)
    model = built
    signature = [(name, tuple(each.shape), each.dtype, each.requires_grad) for name, each in _named_tensors(model)]
    expected = job.channel.broadcast(signature)
    job.channel.together(lambda: _check_same(signature, expected))
    return model


class _ReadsWeights(Exception):
    pass


def _first_build(world: World, factory: Callable[[], nn.Module], budget: int, share: int) -> nn.Module:
    """A constructor that reads its weights' values cannot run hollow, so it gets the rank's share of the node."""
    job, generator = world.job, torch.get_rng_state()

    def build() -> tuple[nn.Module, bool]:
        with job.progress.long("building the model"):
            with suppress(_ReadsWeights):
                return _build(factory, budget), False
            torch.set_rng_state(generator)
            try:
                return _build(factory, share), True
            except _ReadsWeights as error:
                raise UsageError(
                    f"building the model reads its weights' values ({error}), so every rank must build it whole, and "
                    f"it is larger than a rank's {format_bytes(share)} of host memory. Skip that code for a weight "
                    "whose is_meta is true."
                ) from error

    model, whole = job.channel.together(build)
    if job.channel.any(whole and not budget):
        log.info("building the model reads its weights' values, so every rank builds it whole before it is split")
    return model


def _build(factory: Callable[[], nn.Module], budget: int) -> nn.Module:
    try:
        with init_on_meta(budget):
            model = factory()
    except (RuntimeError, TypeError) as error:
        if re.search(r"\bmeta\b", str(error), re.IGNORECASE):
            raise _ReadsWeights(str(error).partition("\n")[0]) from error
        if "can't allocate memory" not in str(error):
            raise
        with torch.device("meta"):  # only to say how much it needs
            model = factory()
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model is a {type(model).__name__}; return a torch.nn.Module.")
    return model


def _named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def _check_same(own: Sequence[object], expected: Sequence[object]) -> None:
    if own != expected:
        mine, theirs = next((pair for pair in zip(own, expected) if pair[0] != pair[1]), (len(own), len(expected)))
        raise UsageError(
            f"this rank's model has {mine} where rank 0's has {theirs}; build the same model on every rank."
        )


def _check_model(world: World, model: nn.Module, plan: Plan) -> None:
    if lazy := [name for name, each in _named_tensors(model) if nn.parameter.is_lazy(each)]:
        raise UsageError(
            f"{lazy[0]} has no shape yet; give the lazy layer its sizes, or run one batch through it first."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("the model has no parameter that requires a gradient; unfreeze at least one.")
    weights = sum(parameter.nbytes for parameter in model.parameters())
    trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    optimizer = make_optimizer(plan, model)
    check_step_hooks(optimizer, plan.split.strategy, world.backend)
    defaults = optimizer.defaults
    state = trained * (2 if "betas" in defaults else 1 if defaults.get("momentum") else 0)
    needs = memory_needs(weights, trained, state, world.size, plan.split.shard_size, plan.split.stages)
    strategy, capacity = plan.split.strategy, world.backend.capacity()
    size = f"the model has {sum(parameter.numel() for parameter in model.parameters()):,} parameters"
    if needs[strategy] > capacity:
        best = memory_needs(weights, trained, state, world.size, world.size, 1)
        ranks = counted(-(-(weights + trained + state) // capacity), "rank")
        fix = f"--strategy fsdp would fit it on {ranks} with this much memory each"
        if other := next((name for name in ("zero1", "fsdp") if best[name] <= capacity), None):
            fix = f"--strategy {other}{' without --shard-size' * (other == strategy)} would need "
            fix += format_bytes(best[other])
        raise UsageError(
            f"{size}. Under {strategy}, its weights, gradients and optimizer state need "
            f"{format_bytes(needs[strategy])} on each rank before any activations, and a rank has "
            f"{format_bytes(capacity)}. {fix}."
        )


def _is_on_meta(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def memory_needs(weights: int, grads: int, state: int, size: int, shard_size: int, stages: int) -> dict[str, int]:
    """A lower bound on each strategy's bytes per rank."""
    total = weights + grads + state
    return {
        "ddp": total,
        "zero1": weights + grads + state // size,
        "fsdp": total // shard_size,
        "pipeline": total // min(stages, size),
    }


def make_optimizer(plan: Plan, model: nn.Module) -> Optimizer:
    try:
        optimizer = plan.optimizer(model)
    except TypeError as error:
        if "can only optimize Tensors" not in str(error) and "not iterable" not in str(error):
            raise
        raise UsageError(
            "the optimizer function is given the model; pass model.parameters() to the optimizer."
        ) from None
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"the optimizer is a {type(optimizer).__name__}; return one torch.optim.Optimizer.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError(
            "LBFGS re-evaluates the loss inside its step, which no strategy offers; use another optimizer."
        )
    own = {id(parameter) for parameter in model.parameters()}
    if any(id(each) not in own for group in optimizer.param_groups for each in group["params"]):
        raise UsageError(
            "the optimizer holds parameters that are not the model's, so they would never be trained or reduced; "
            "build it from the model that it is given."
        )
    return optimizer


def from_first(channel: Channel, tensor: Tensor) -> Tensor:
    """Rank 0's values of a tensor, on the host. They go over the host channel, which keeps every bit."""
    values = to_host(tensor) if channel.rank == 0 else torch.empty(tensor.shape, dtype=tensor.dtype)
    channel.broadcast_array(as_array(values))
    return values


def copy_from_first(channel: Channel, tensors: list[Tensor]) -> None:
    for tensor in tensors:
        values = from_first(channel, tensor)
        if tensor.is_meta:  # a buffer made from a hollow weight, such as a pruning mask
            torch.utils.swap_tensors(tensor, values)
        elif channel.rank:
            tensor.detach().copy_(values)
