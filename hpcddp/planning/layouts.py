"""Every layout that a command leaves open on a machine, best first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn

from hpcddp.backends.choice import check_supported
from hpcddp.config.options import DEFAULT_STEPS, Options, parse_period
from hpcddp.config.settings import KEPT_ACTIVATIONS, EngineConfig
from hpcddp.errors import UsageError, counted
from hpcddp.mesh import Mesh
from hpcddp.parallel import validate
from hpcddp.parallel.stages import stage_layers
from hpcddp.parallel.tensor.plan import TensorPlan, plan_tensors
from hpcddp.planning.activations import Activations, Uncounted
from hpcddp.planning.choices import fixed_config
from hpcddp.planning.machine import Machine
from hpcddp.planning.memory import Memory, StageMemory
from hpcddp.planning.outline import Outline
from hpcddp.runs.result import Kernels
from hpcddp.workloads.llm import Llm

_STRATEGIES = ("ddp", "zero1", "fsdp", "pipeline")  # by how much they send
# Families that `make test-families` trains with sequence parallelism. Some others are refused it at the first step.
_SPLIT_SEQUENCE = {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "olmo2", "granite"}
_SPLIT_SEQUENCE |= {"mixtral", "qwen3_moe"}


@dataclass(frozen=True)
class Candidate:
    """A layout that can run, with the memory of its largest rank."""

    config: EngineConfig
    mesh: Mesh
    memory: Memory
    doubt: str | None
    uncounted: str | None = None  # why its memory leaves the activations out
    kernels: Kernels | None = None


def _recomputation(config: EngineConfig) -> int:
    """How much backward computes again: 0 for nothing, and 1 for all but products and attention."""
    return (*KEPT_ACTIVATIONS, None).index(config.keep_activations) + 1 if config.activation_checkpointing else 0


def _order(backend: str, candidate: Candidate) -> tuple[object, ...]:
    """Whatever is in doubt comes last. Then the less that is split or computed twice, the better."""
    config, mesh = candidate.config, candidate.mesh
    strategy = _STRATEGIES.index(config.strategy)
    if backend == "xla" and mesh.tensor > 1 and config.strategy == "zero1":
        strategy = -1  # as AWS's own recipes have it
    again = _recomputation(config)  # the least of it repeats no product, and so costs less than tensor ranks do
    return candidate.doubt is not None, mesh.stage, max(again, 1), mesh.tensor, again, strategy


@dataclass
class Plan:
    machine: Machine
    outline: Outline
    global_batch_size: int
    checkpoint_bytes: int
    fitting: list[Candidate] = field(default_factory=list)  # best first
    uncounted: list[Candidate] = field(default_factory=list)  # that fit before their activations, which are unknown
    too_large: list[Candidate] = field(default_factory=list)  # nearest first, each with all that saves memory
    refused: dict[str, list[str]] = field(default_factory=dict)  # by reason, the layouts that cannot run


def make_plan(machine: Machine, outline: Outline, options: Options, global_batch_size: int) -> Plan:
    """Judge each combination of strategy, tensor degree and stages that the options leave open."""
    plan = Plan(machine, outline, global_batch_size, _checkpoint_bytes(outline, options))
    judge = _Judge(machine, outline, options, global_batch_size)
    for values in _combinations(machine, options):
        try:
            candidate = judge.judge(values)
        except UsageError as refusal:
            name = f"{values['strategy']}, tensor {values['tensor_parallel']}, stages {values['stages'] or 1}"
            plan.refused.setdefault(str(refusal), []).append(name)
            continue
        fits = candidate.memory.total <= machine.usable_memory
        (plan.too_large if not fits else plan.uncounted if candidate.uncounted else plan.fitting).append(candidate)
    plan.fitting.sort(key=partial(_order, machine.backend))
    plan.uncounted.sort(key=partial(_order, machine.backend))
    plan.too_large.sort(key=lambda candidate: candidate.memory.total)
    return plan


def _divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]


def _combinations(machine: Machine, options: Options) -> Iterator[dict[str, Any]]:
    fixed = fixed_config(options)
    strategies = _STRATEGIES[:3] if options.strategy == "auto" and not options.shard_size else (fixed.strategy,)
    degrees = [options.tensor_parallel] if options.tensor_parallel else _divisors(machine.ranks_per_node)
    for degree in degrees:
        counts: list[int | None] = [None, *_divisors(machine.ranks // degree)[1:]]
        if options.stages or options.balance or fixed.strategy == "pipeline":
            counts = [len(fixed.balance) if fixed.balance else options.stages]
        for stages in counts:
            alone = degree * (stages or 1) == machine.ranks  # one data rank has nothing to share, whatever the strategy
            for strategy in strategies[:1] if alone else strategies:
                yield {"strategy": strategy, "tensor_parallel": degree, "stages": stages}


def _copies_checkpoints(options: Options) -> bool:
    """Whether one is written beside training. A short run is taken to end before the default period does."""
    if options.checkpoint_every == "off":
        return False
    if options.epochs is not None:
        return True
    last_step, period = options.steps or DEFAULT_STEPS, parse_period(options.checkpoint_every)[0]
    return last_step > (DEFAULT_STEPS if options.checkpoint_every is None else period or 1)


def _known_to_split_sequence(outline: Outline) -> bool:
    family = getattr(getattr(outline.model, "config", None), "model_type", None)
    return isinstance(outline.workload, Llm) and family in _SPLIT_SEQUENCE


def _saved_weights(outline: Outline) -> dict[str, nn.Parameter]:
    """The weights that a run's files hold. Those that `llm` freezes stay in the base model's files."""
    weights = outline.weights.items()
    return {name: weight for name, weight in weights if weight.requires_grad or not isinstance(outline.workload, Llm)}


def _averaged(outline: Outline, options: Options) -> set[str]:
    """The weights of which --ema keeps a copy."""
    return set() if options.ema is None else set(_saved_weights(outline))


def _checkpoint_bytes(outline: Outline, options: Options) -> int:
    """The size of a checkpoint: weights, their average and the optimizer's state. It is 0 if none is written."""
    if options.checkpoint_every == "off":
        return 0
    copies, weights = 1 if options.ema is None else 2, _saved_weights(outline).items()
    return round(sum(weight.nbytes * (copies + outline.state_share.get(name, 0)) for name, weight in weights))


class _Judge:
    def __init__(self, machine: Machine, outline: Outline, options: Options, global_batch_size: int) -> None:
        self._machine, self._outline, self._options, self._batch = machine, outline, options, global_batch_size
        self._answers: dict[object, Any] = {}
        self._activations = Activations(outline, machine.choice)

    def _once(self, key: object, find: Callable[[], Any]) -> Any:
        """Many layouts share a tensor plan, their stages or their groups, and also the refusal of one."""
        if key not in self._answers:
            try:
                self._answers[key] = find()
            except UsageError as refusal:
                self._answers[key] = refusal
        if isinstance(self._answers[key], UsageError):
            raise self._answers[key]
        return self._answers[key]

    def judge(self, values: dict[str, Any]) -> Candidate:
        """The layout with the fewest savings that make it fit, or else with all. Raises why it cannot run."""
        machine, options = self._machine, self._options
        config = replace(fixed_config(options), sequence_parallel=options.sequence_parallel, **values)
        check_supported(machine.choice, machine.ranks, config, audit=options.audit, precompile=options.precompile)
        mesh, model = config.mesh(machine.ranks), self._outline.model
        plan = self._once(("tensor", mesh.tensor), lambda: self._tensor_plan(mesh.tensor))
        stages = self._once(("stages", mesh.stage), lambda: self._stage_modules(config, mesh))
        if config.strategy == "fsdp":
            self._once("shardable", lambda: validate.check_shardable(model))
        if config.strategy != "ddp" and machine.backend == "xla":
            scalars = [name for name, weight in model.named_parameters() if not weight.dim()]
            if scalars:
                raise UsageError(f"{scalars[0]} is a scalar, which XLA cannot shard.")
        rows = self._rows(mesh)
        doubt = self._doubt(config, mesh)
        copies, averaged = _copies_checkpoints(options), _averaged(self._outline, options)
        memories = [StageMemory(self._outline, machine, config, plan, modules, copies, averaged) for modules in stages]
        counts = self._microbatch_counts(config, mesh)

        def candidate(variant: EngineConfig, count: int = counts[-1]) -> Candidate:
            variant, each = replace(variant, microbatches=count), -(-rows // count)
            needs = [
                stage.memory(self._activations.count(variant, modules, each, _in_flight(variant, mesh, number)))
                for number, (stage, modules) in enumerate(zip(memories, stages))
            ]
            memory = max(needs, key=lambda memory: memory.total)
            return Candidate(variant, mesh, memory, doubt, kernels=self._activations.kernels(variant))

        def fits(variant: EngineConfig, count: int = counts[-1]) -> bool:
            return candidate(variant, count).memory.total <= machine.usable_memory

        for variants in self._savings(config, mesh):
            try:
                # A rehearsal takes time, so those between the first and the last are made only if they may help.
                if not (fits(variants[0]) or fits(variants[-1])):
                    return min(map(candidate, (variants[0], variants[-1])), key=lambda each: each.memory.total)
                variant = next(filter(fits, variants))
                return candidate(variant, next(count for count in counts if fits(variant, count)))
            except Uncounted as problem:
                reason = str(problem)
        bare = max((stage.memory(0) for stage in memories), key=lambda memory: memory.total)
        return Candidate(replace(config, microbatches=counts[0]), mesh, bare, doubt, reason)

    def _method(self, name: str) -> Any:
        found = getattr(self._outline.workload, name, None)
        return found if callable(found) else None

    def _tensor_plan(self, degree: int) -> TensorPlan | None:
        if degree == 1:
            return None
        model, patterns = self._outline.model, self._method("tensor_plan")
        return plan_tensors(model, degree, patterns(model) if patterns else None)

    def _stage_modules(self, config: EngineConfig, mesh: Mesh) -> list[set[nn.Module]]:
        everything = set(self._outline.model.modules())
        if mesh.stage == 1:
            return [everything]
        stages = stage_layers(self._outline.model, self._method("layers"), config, mesh.stage)
        modules = [{module for layer in layers for module in layer.modules()} for layers in stages]
        modules[0] |= everything.difference(*modules)  # the first stage keeps what no layer uses
        return modules

    def _rows(self, mesh: Mesh) -> int:
        """The most samples that a data rank has in a step."""
        needed = mesh.data_size * (self._options.microbatches or 1)
        if self._batch < needed:
            raise UsageError(f"a global batch of {self._batch} is too small for {needed} data ranks and microbatches.")
        if self._machine.backend == "xla" and self._batch % mesh.data_size:
            raise UsageError(
                f"a global batch of {self._batch} does not divide among {counted(mesh.data_size, 'data rank')}, as "
                "XLA needs."
            )
        return -(-self._batch // mesh.data_size)

    def _doubt(self, config: EngineConfig, mesh: Mesh) -> str | None:
        """Raises if the groups cannot be routed."""
        links, doubt = self._machine.links, None
        if links is not None:
            groups = replace(mesh, replica=mesh.data_size, shard=1) if mesh.replica == 1 else mesh
            obstacle = self._once(groups, lambda: links.obstacle(groups))
            if obstacle is not None:
                raise UsageError(f"{links.instance.name} cannot route it: {obstacle}.")
            doubt = links.doubt(mesh)
        if config.strategy == "fsdp" and self._machine.backend == "xla":
            return "fsdp on the xla backend is experimental"
        return doubt

    def _savings(self, config: EngineConfig, mesh: Mesh) -> Iterator[list[EngineConfig]]:
        """The layout as it is, and then with each further way of saving activations, the cheapest first.

        Each later list does without a way that a model may refuse.
        """
        ways = [config]
        if not config.activation_checkpointing:
            levels = KEPT_ACTIVATIONS if self._machine.backend in ("cpu", "cuda") else ()
            ways += [replace(config, activation_checkpointing=True, keep_activations=kept) for kept in (*levels, None)]
        if mesh.tensor > 1 and not config.sequence_parallel:
            # Without it all tensor ranks repeat the norms and residuals, which is half of Trainium's elementwise work.
            always = self._machine.choice.on_neuron and _known_to_split_sequence(self._outline)
            yield [replace(way, sequence_parallel=split) for way in ways for split in (always, True)]
        yield ways
        yield ways[:1]

    def _microbatch_counts(self, config: EngineConfig, mesh: Mesh) -> list[int]:
        """From the default up to one for each sample. XLA compiles once only if all are of one size."""
        if config.microbatches:
            return [config.microbatches]
        rows = self._batch // mesh.data_size
        least = min(mesh.stage, rows)
        if config.pipeline_schedule == "1f1b" and least < mesh.stage:
            raise UsageError(f"a global batch of {self._batch} has no microbatch for each stage, as 1f1b needs.")
        if self._machine.backend == "xla":
            return _divisors(rows)
        return sorted({least, rows, *(least << power for power in range((rows // least).bit_length()))})


def _in_flight(config: EngineConfig, mesh: Mesh, stage: int) -> int:
    """The microbatches whose activations a stage holds at once."""
    count = config.microbatches or 1
    if mesh.stage > 1 and config.pipeline_schedule == "gpipe":
        return count
    return min(count, mesh.stage - stage)
