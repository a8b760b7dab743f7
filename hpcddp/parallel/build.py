"""Building a model without exhausting the node."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from hpcddp.backends.base import host_memory
from hpcddp.compat import own_parameters, plain_name
from hpcddp.errors import UsageError, counted, format_bytes
from hpcddp.launch.job import Job
from hpcddp.launch.logs import log
from hpcddp.parallel.constants import attribute_digests, copy_constants_from_first, differing
from hpcddp.parallel.loading.deferral import Deferral, Pending
from hpcddp.parallel.loading.deferred import Deferred
from hpcddp.parallel.loading.sources import common_sources
from hpcddp.parallel.weights import replace_values, to_meta
from hpcddp.storage.safetensors import StoredWeight
from hpcddp.tensors.generators import SavedGenerators
from hpcddp.tensors.precision import STORED

_TRIAL_BYTES = 1 << 30
ModelFactory = Callable[[], nn.Module]


@dataclass
class Built:
    """A model, and where the weights that it has on the meta device will come from."""

    module: nn.Module
    pending: dict[str, Pending] = field(default_factory=dict)
    sources: dict[str, StoredWeight] = field(default_factory=dict)
    notice: str | None = None  # why this rank has more of a split model than its slices
    drew: bool = False  # from torch's generator, which gives other numbers where weights were left out

    @property
    def present(self) -> dict[str, nn.Parameter]:
        """The parameters that are not pending."""
        named = ((plain_name(name), parameter) for name, parameter in self.module.named_parameters())
        return {name: parameter for name, parameter in named if name not in self.pending}

    @property
    def present_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.present.values())

    @property
    def lacks_weights(self) -> bool:
        return any(parameter.is_meta for parameter in self.present.values())


def _torch_has_drawn(since: SavedGenerators) -> bool:
    """Whether torch's generator has given numbers since then. Seeding it is no draw."""
    seeded = torch.Generator().manual_seed(torch.initial_seed()).get_state()
    return "torch" in since.changed() and not torch.equal(torch.get_rng_state(), seeded)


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
        if isinstance(parameter, Deferred):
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
    job: Job,
    model: nn.Module | ModelFactory,
    replicated: bool,
    check_size: Callable[[nn.Module], None],
    as_stored: bool = False,
) -> Built:
    """The model, with real weights on all ranks if `replicated`. Else rank 0 has those that are not pending.

    A large model is built twice: on the meta device, for `check_size`, and then with its weights.
    `as_stored` asks for `hold_as_stored`. Every rank must call it.
    """
    builders = job.topology.machine_ranks if replicated else 1
    whole_here = job.rank == 0 or replicated
    usable, generators = int(0.9 * host_memory()), SavedGenerators()
    room, share = usable // builders, usable // job.topology.machine_ranks
    built: Built

    def build(factory: ModelFactory, budgets: Sequence[int], whole: bool = whole_here) -> Built:
        with job.progress.long("building the model"):
            generators.restore()  # ranks build more or less often, and must draw the same numbers the last time
            made = build_here(factory, budgets, whole, replicated)
        if as_stored and isinstance(made.module, nn.Module):
            hold_as_stored(made.module)
        return made

    def depending_on_draws(factory: ModelFactory, digests: dict[str, int]) -> list[str]:
        """On rank 0, the attributes that come out differently when it builds as the others do. Its rank is no such."""
        nonlocal built
        built = build(factory, (0, share), whole=False)
        drawn = differing(digests, attribute_digests(built.module))
        built = build(factory, [sys.maxsize])  # a workload may keep parts of the model that it built last
        return drawn

    def with_first_ranks_constants(factory: ModelFactory, unlike: str | None) -> Built:
        if unlike is None:
            return built
        reason = f"{unlike} differs from rank 0's, as a random draw would, so every rank builds the model whole"
        if weights > share:
            raise UsageError(
                f"{reason}, and its {format_bytes(weights)} exceed a rank's {format_bytes(share)} of host memory. "
                "Keep random values in a buffer."
            )
        return replace(build(factory, [sys.maxsize], whole=True), notice=f"{reason} before it is split")

    if isinstance(model, nn.Module):
        built = Built(model)
    else:
        built = job.channel.together(lambda: build(model, (min(room, _TRIAL_BYTES) if whole_here else 0, share)))
    job.channel.together(lambda: _check_model(built.module))
    job.channel.together(lambda: check_size(built.module))
    weights = _weight_bytes(built.module) if replicated else built.present_bytes
    if not isinstance(model, nn.Module) and whole_here and built.lacks_weights and weights <= room:
        built = build(model, [sys.maxsize])

    def check_built() -> None:
        if whole_here and (built.lacks_weights or (built.pending and weights > room)):
            raise UsageError(
                f"the model's weights ({format_bytes(weights)}) are on the meta device, or too large for "
                f"{counted(builders, 'rank')} to build in this node's {format_bytes(host_memory())} of host memory. "
                "Return a model with real weights; under --strategy fsdp only rank 0 holds it whole."
            )

    job.channel.together(check_built)
    signature = [
        (name, tuple(item.shape), item.dtype, item.requires_grad) for name, item in _named_tensors(built.module)
    ]
    expected = job.channel.broadcast(signature)
    job.channel.together(lambda: _check_same(signature, expected))
    if not replicated:
        copy_constants_from_first(job.channel, built.module)
    if not isinstance(model, nn.Module) and job.channel.any(built.drew and not whole_here):
        own = attribute_digests(built.module)
        unlike = differing(job.channel.broadcast(own), own)
        if job.channel.any(bool(unlike)):
            drawn = job.channel.on_root(lambda: depending_on_draws(model, own))
            first = next((name for name in unlike if name in drawn), None)
            built = job.channel.together(lambda: with_first_ranks_constants(model, first))
            copy_constants_from_first(job.channel, built.module)
    built.sources = common_sources(job.channel, built.pending)
    if replicated:
        job.channel.together(lambda: _load_pending(job, built))
        return built
    if notices := [notice for notice in job.channel.gather(built.notice) if notice]:
        log.info(notices[-1])  # what other ranks hold matters more than what rank 0 does
    return built


def hold_as_stored(model: nn.Module) -> None:
    """Gives frozen weights the 16-bit type of their files, where the workload has marked it. It needs autocast."""
    for weight in model.parameters():
        if STORED in vars(weight) and not weight.requires_grad:
            replace_values(weight, weight.to(vars(weight)[STORED]))


def _load_pending(job: Job, built: Built) -> None:
    for name, parameter in built.module.named_parameters():
        if plain_name(name) in built.pending:
            job.progress.mark("reading the model's weights")
            replace_values(parameter, built.pending.pop(plain_name(name)).values(parameter.dtype))


def build_here(factory: ModelFactory, budgets: Sequence[int], whole_here: bool, replicated: bool = False) -> Built:
    """This rank's model, with as few values in memory as the factory allows.

    A constructor that reads its weights' values fails on the meta device, so it gets the next budget. One that cannot
    do with deferred tensors gets plain ones, which also shows whether an error is its own.
    """
    generators, notice = SavedGenerators(), None
    for values in ["kept", "plain"] if whole_here else ["dropped", "kept", "plain"]:
        for budget in budgets:
            generators.restore()
            deferral = Deferral(keeps=values == "kept", redraws=whole_here and not replicated)
            try:
                with nullcontext() if values == "plain" else deferral, init_on_meta(budget) as moved:
                    built = Built(factory(), drew=_torch_has_drawn(generators))
                if values == "plain" or not isinstance(built.module, nn.Module):
                    return replace(built, notice=notice)
                built.pending = deferral.settle(built.module)
                if whole_here or deferral.scope.keeps or deferral.changed or budget != budgets[0]:
                    built.notice = _notice(built, deferral, whole_here)
                return built
            except Exception as error:
                if not (isinstance(error, RuntimeError | TypeError) or deferral.scope.failure):
                    raise
                failure = error
            if not moved:
                break
        if not deferral.scope.used:
            break
        notice = f"the model cannot be built without its weights ({_first_line(failure)}), so every rank loads it whole"
    with suppress(RuntimeError, TypeError), torch.device("meta"):  # perhaps one weight could not be allocated
        outline = factory()
        if _weight_bytes(outline) > budgets[-1]:
            return Built(outline)
    if not moved:
        raise failure
    raise UsageError(
        f"building the model fails while its weights are on the meta device ({_first_line(failure)}), so every rank "
        f"must build it whole, and it is larger than a rank's {format_bytes(budgets[-1])} of host memory. Skip that "
        "code for a weight whose is_meta is true."
    ) from failure


def _notice(built: Built, deferral: Deferral, first_rank: bool) -> str | None:
    if not deferral.loads and not first_rank:
        return "building the model reads its weights' values, so every rank builds it whole before it is split"
    total = _weight_bytes(built.module)
    if not (deferral.changed or (deferral.loads and built.present_bytes > total // 2)):
        return None  # adapters and a new head are not worth a line
    example = (deferral.changed or list(built.present))[0]
    return (
        f"{'rank 0' if first_rank else 'every rank'} holds {format_bytes(built.present_bytes)} of the model's "
        f"{format_bytes(total)} before it is split: weights such as {example} are computed while it is built, or are "
        "in no safetensors file"
    )


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def _weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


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
