"""How a model is to be split and trained: the arguments of `parallelize`, checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hpcddp.errors import UsageError, counted

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

STRATEGIES = ("ddp", "zero1", "fsdp", "pipeline")


@dataclass(frozen=True)
class Split:
    """How `size` ranks share the model and the batch."""

    strategy: str
    stages: int
    microbatches: int
    balance: Sequence[int] | None
    pipeline_schedule: str
    shard_size: int
    data_size: int


@dataclass(frozen=True)
class Plan:
    split: Split
    loss: Callable[[Any, Any], Any]
    optimizer: "Callable[[nn.Module], Optimizer]"
    layers: "Callable[[nn.Module], Sequence[nn.Module]] | None"
    schedule: Callable[[int], float] | None
    activation_checkpointing: bool
    clip_norm: float | None
    clip_norm_type: float
    precision: str
    compile: bool


def plan_split(
    size: int,
    strategy: str,
    microbatches: int | None,
    stages: int | None,
    balance: Sequence[int] | None,
    pipeline_schedule: str,
    shard_size: int | None,
) -> Split:
    if strategy not in STRATEGIES:
        raise UsageError(f"strategy {strategy!r} is unknown; use one of {', '.join(STRATEGIES)}.")
    if pipeline_schedule not in ("auto", "gpipe", "1f1b"):
        raise UsageError(f"pipeline schedule {pipeline_schedule!r} is unknown; use auto, gpipe or 1f1b.")
    for option, given, owner in (
        ("--stages", stages, "pipeline"),
        ("--balance", balance, "pipeline"),
        ("--pipeline-schedule", None if pipeline_schedule == "auto" else pipeline_schedule, "pipeline"),
        ("--shard-size", shard_size, "fsdp"),
    ):
        if given is not None and strategy != owner:
            raise UsageError(f"{option} is for --strategy {owner}, not {strategy}; add that, or drop {option}.")
    if min([1, *(balance or []), *(count for count in (microbatches, stages, shard_size) if count is not None)]) < 1:
        raise UsageError("microbatches, stages, balance and shard_size count things; give each as 1 or more.")
    divisors = ", ".join(str(count) for count in range(1, size + 1) if size % count == 0)
    if shard_size is not None and size % shard_size:
        raise UsageError(f"--shard-size {shard_size} does not divide {counted(size, 'rank')}; use one of {divisors}.")
    if strategy != "pipeline":
        return Split(strategy, 1, microbatches or 1, None, "auto", shard_size or size, size)
    if balance is not None and stages not in (None, len(balance)):
        raise UsageError(f"--balance lists {counted(len(balance), 'stage')} and --stages is {stages}; drop --stages.")
    stages = len(balance) if balance is not None else stages or size
    if size > 1 and size % stages:
        problem = "are more than the" if stages > size else "do not divide"
        raise UsageError(f"{stages} stages {problem} {size} ranks; use one of {divisors}, or start {stages} ranks.")
    microbatches = microbatches or stages
    if pipeline_schedule == "1f1b" and microbatches < stages:
        raise UsageError(
            f"the 1f1b schedule needs a microbatch for each of {stages} stages, and --microbatches is "
            f"{microbatches}; raise it, or use --pipeline-schedule gpipe."
        )
    return Split(strategy, stages, microbatches, balance, pipeline_schedule, size, max(1, size // stages))
