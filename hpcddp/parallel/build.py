"""Building a model without exhausting the node."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from hpcddp.backends.base import host_memory
from hpcddp.compat import own_parameters
from hpcddp.errors import UsageError, counted, format_bytes
from hpcddp.launch.job import Job
from hpcddp.launch.logs import log
from hpcddp.parallel.weights import to_meta

_TRIAL_BYTES = 1 << 30
ModelFactory = Callable[[], nn.Module]


@contextmanager
def init_on_meta(budget: int) -> Iterator[set[int]]:
    """Parameters registered after `budget` bytes of them go to the meta device, before anything initialises them.

    Buffers and other tensors stay real, so this works for models that cannot be built on the meta device.
    Weights that a loader such as from_pretrained puts in place of its own meta placeholders stay real until the block
    ends: they are mapped from a file, and the loader goes on to compare them and to ask for their device.
    It gives the ids of the parameters moved so far.
    """
    seen: set[int] = set()
    moved: set[int] = set()
    loaded: list[Tensor] = []
    spent = 0

    def register(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal spent
        if parameter is None or parameter.is_meta or id(parameter) in seen or nn.parameter.is_lazy(parameter):
            return
        spent += parameter.nbytes
        replaced = own_parameters(module).get(name)
        if spent <= budget:
            seen.add(id(parameter))
        elif replaced is not None and replaced.is_meta and id(replaced) not in moved:
            seen.add(id(parameter))
            loaded.append(parameter)
        else:
            moved.add(id(parameter))
            to_meta(parameter)

    handle = register_module_parameter_registration_hook(register)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*to a meta parameter")
            yield moved
    finally:
        handle.remove()
    for parameter in loaded:
        to_meta(parameter)


def build_model(
    job: Job, model: nn.Module | ModelFactory, replicated: bool, check_size: Callable[[nn.Module], None]
) -> nn.Module:
    """The model, with real weights on rank 0 and, if `replicated`, on all ranks. Every rank must call it.

    A large model is built twice: on the meta device, for `check_size`, and then with its weights.
    """
    builders = job.topology.machine_ranks if replicated else 1
    whole_here = job.rank == 0 or replicated
    usable, generator = int(0.9 * host_memory()), torch.get_rng_state()
    room, share = usable // builders, usable // job.topology.machine_ranks
    budget = min(room, _TRIAL_BYTES) if whole_here else 0
    built = model if isinstance(model, nn.Module) else _first_build(job, model, budget, share)
    job.channel.together(lambda: _check_model(built))
    job.channel.together(lambda: check_size(built))
    weights = _weight_bytes(built)
    if not isinstance(model, nn.Module) and whole_here and _is_on_meta(built) and weights <= room:
        torch.set_rng_state(generator)
        with job.progress.long("building the model"):
            built = model()

    def check_built() -> None:
        if whole_here and _is_on_meta(built):
            raise UsageError(
                f"the model's weights ({format_bytes(weights)}) are on the meta device, or too large for "
                f"{counted(builders, 'rank')} to build in this node's {format_bytes(host_memory())} of host memory. "
                "Return a model with real weights; under --strategy fsdp only rank 0 holds it whole."
            )

    job.channel.together(check_built)
    signature = [(name, tuple(item.shape), item.dtype, item.requires_grad) for name, item in _named_tensors(built)]
    expected = job.channel.broadcast(signature)
    job.channel.together(lambda: _check_same(signature, expected))
    return built


def _first_build(job: Job, factory: ModelFactory, budget: int, share: int) -> nn.Module:
    """A constructor that reads its weights' values fails on the meta device, so it gets the rank's share of memory."""
    generator = torch.get_rng_state()

    def build() -> tuple[nn.Module, bool]:
        for allowed in (budget, share):
            torch.set_rng_state(generator)
            try:
                with init_on_meta(allowed) as moved:
                    return factory(), allowed != budget
            except (RuntimeError, TypeError) as error:
                failure = error
            if not moved:
                break
        with suppress(RuntimeError, TypeError), torch.device("meta"):  # perhaps one weight could not be allocated
            outline = factory()
            if _weight_bytes(outline) > share:
                return outline, False
        if not moved:
            raise failure
        reason = str(failure).partition("\n")[0]
        raise UsageError(
            f"building the model fails while its weights are on the meta device ({reason}), so every rank must build "
            f"it whole, and it is larger than a rank's {format_bytes(share)} of host memory. Skip that code for a "
            "weight whose is_meta is true."
        ) from failure

    with job.progress.long("building the model"):
        model, whole = job.channel.together(build)
    if job.channel.any(whole and not budget):
        log.info("building the model reads its weights' values, so every rank builds it whole before it is split")
    return model


def _named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def _weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def _is_on_meta(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def _check_same(own: Sequence[object], expected: Sequence[object]) -> None:
    if own != expected:
        mine, theirs = next((pair for pair in zip(own, expected) if pair[0] != pair[1]), (len(own), len(expected)))
        raise UsageError(
            f"this rank's model has {mine} where rank 0's has {theirs}; build the same model on every rank."
        )


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model is a {type(model).__name__}; return a torch.nn.Module.")
    if lazy := [name for name, tensor in _named_tensors(model) if nn.parameter.is_lazy(tensor)]:
        raise UsageError(
            f"{lazy[0]} has no shape yet; give the lazy layer its sizes, or run one batch through it first."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("the model has no parameter that requires a gradient; unfreeze at least one.")
