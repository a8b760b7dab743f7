"""Options as the code uses them: checked, parsed once and frozen. `Options` is their stored form."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from hpcddp.config.options import (
    DEFAULT_SNAPSHOT_LIMIT,
    Options,
    parse_balance,
    parse_interval,
    parse_patterns,
    parse_replay,
    parse_size,
)
from hpcddp.errors import UsageError, counted
from hpcddp.mesh import Mesh

STRATEGIES = ("ddp", "zero1", "fsdp", "pipeline")
KEPT_ACTIVATIONS = ("products", "narrow", "attention")  # from the fastest to the leanest


@dataclass(frozen=True)
class EngineConfig:
    """How a model is split and stepped. The fields are `train`'s options and `parallelize`'s arguments."""

    strategy: str = "ddp"
    microbatches: int | None = None
    stages: int | None = None
    balance: Sequence[int] | None = None
    pipeline_schedule: str = "auto"
    shard_size: int | None = None
    activation_checkpointing: bool = False
    clip_norm: float | None = None
    clip_norm_type: float = 2
    precision: str = "fp32"
    compile: bool = False
    tensor_parallel: int = 1
    sequence_parallel: bool = False
    keep_activations: str | None = None

    @classmethod
    def from_options(cls, options: Options) -> "EngineConfig":
        """The options of the same names."""
        given = {spec.name: getattr(options, spec.name) for spec in fields(cls)}
        parsed: dict[str, Any] = {
            "balance": parse_balance(options.balance),
            "clip_norm": options.clip_norm or None,
            "precision": "fp32" if options.precision == "auto" else options.precision,
            "compile": bool(options.compile),
            "clip_norm_type": float(options.clip_norm_type),
            "tensor_parallel": options.tensor_parallel or 1,
        }
        return cls(**(given | parsed))

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise UsageError(f"strategy {self.strategy!r} is unknown; use one of {', '.join(STRATEGIES)}.")
        if self.pipeline_schedule not in ("auto", "gpipe", "1f1b"):
            raise UsageError(f"pipeline schedule {self.pipeline_schedule!r} is unknown; use auto, gpipe or 1f1b.")
        if self.precision not in ("fp32", "bf16", "fp8"):
            raise UsageError(f"precision {self.precision!r} is unknown; use fp32, bf16 or fp8.")
        if not float(self.clip_norm_type) >= 1 or (self.clip_norm is not None and not self.clip_norm > 0):
            raise UsageError(
                f"cannot clip to {self.clip_norm} in norm {self.clip_norm_type}; give a positive size and 1, 2 or inf."
            )
        if self.shard_size is not None and self.strategy != "fsdp":
            raise UsageError(
                f"--shard-size is for --strategy fsdp, not {self.strategy}; add that, or drop --shard-size."
            )
        if self.pipeline_schedule != "auto" and not (self.strategy == "pipeline" or self.stages or self.balance):
            raise UsageError("--pipeline-schedule is for a model in stages; add --stages, or drop the option.")
        if self.sequence_parallel and self.tensor_parallel == 1:
            raise UsageError("--sequence-parallel splits over the tensor ranks; add --tensor-parallel, or drop it.")
        if self.keep_activations not in (None, *KEPT_ACTIVATIONS):
            known = ", ".join(KEPT_ACTIVATIONS)
            raise UsageError(f"keep_activations {self.keep_activations!r} is unknown; use one of {known}.")
        if self.keep_activations:  # which is a kind of it
            object.__setattr__(self, "activation_checkpointing", True)
        counts = [self.microbatches, self.stages, self.shard_size, self.tensor_parallel, *(self.balance or [])]
        if any(count is not None and count < 1 for count in counts):
            raise UsageError(
                "microbatches, stages, balance, shard_size and tensor_parallel count; give each as 1 or more."
            )
        if self.balance is not None and self.stages not in (None, len(self.balance)):
            raise UsageError(
                f"--balance lists {counted(len(self.balance), 'stage')} and --stages is {self.stages}; drop --stages."
            )

    def stage_count(self, size: int) -> int:
        """The stages that the model is cut into. A job of one rank runs them all itself."""
        if self.balance is not None:
            return len(self.balance)
        return self.stages or (max(1, size // self.tensor_parallel) if self.strategy == "pipeline" else 1)

    def microbatch_count(self, size: int) -> int:
        """The parts that a data rank's batch is run in."""
        return self.microbatches or self.stage_count(size)

    def mesh(self, size: int, rank: int = 0) -> Mesh:
        """The mesh that the strategy is a preset for, on this many ranks."""
        stages, tensor = self.stage_count(size), self.tensor_parallel
        if size % tensor:
            raise UsageError(
                f"--tensor-parallel {tensor} does not divide {counted(size, 'rank')}; use one of {_divisors(size)}, or "
                f"start {tensor} ranks."
            )
        groups = size // tensor
        if size > 1 and groups % stages:
            problem = "are more than the" if stages > groups else "do not divide"
            what = f"{groups} ranks" if tensor == 1 else f"{counted(groups, 'group')} of {tensor} tensor ranks"
            raise UsageError(
                f"{stages} stages {problem} {what}; use one of {_divisors(groups)}, or start {stages * tensor} ranks."
            )
        if self.pipeline_schedule == "1f1b" and self.microbatch_count(size) < stages:
            raise UsageError(
                f"the 1f1b schedule needs a microbatch for each of {stages} stages, and --microbatches is "
                f"{self.microbatches}; raise it, or use --pipeline-schedule gpipe."
            )
        stages = min(stages, size)
        data = groups // stages
        if self.shard_size is not None and data % self.shard_size:
            ranks = counted(data, "rank" if data == size else "data rank")
            raise UsageError(f"--shard-size {self.shard_size} does not divide {ranks}; use one of {_divisors(data)}.")
        shard = (self.shard_size or data) if self.strategy == "fsdp" else 1
        return Mesh(data // shard, shard, stages, tensor, rank)


def _divisors(size: int) -> str:
    return ", ".join(str(count) for count in range(1, size + 1) if size % count == 0)


@dataclass(frozen=True)
class CheckConfig:
    """Which checks run, and how often."""

    enabled: bool = True
    every: int | None = 1  # steps between checks; None keeps their cost under 2%
    audit: bool = False
    ignore: tuple[str, ...] = ()  # patterns of names that rightly differ by rank
    snapshot_limit: int = field(default_factory=lambda: parse_size(DEFAULT_SNAPSHOT_LIMIT))
    cleanup: bool = False  # a run that passes leaves no snapshot
    replay: int | Literal["auto", "off"] | None = None  # steps between replays; None is auto on accelerators, else off
    health: Literal["warn", "fail", "off"] = "warn"

    @classmethod
    def from_options(cls, options: Options) -> "CheckConfig":
        """The checks of `train` or `run`."""
        return cls(
            enabled=options.compare_params,
            every=parse_interval(options.parity_every),
            audit=options.audit,
            ignore=tuple(parse_patterns(options.ignore_tensors)),
            snapshot_limit=parse_size(options.snapshot_limit),
            cleanup=options.cleanup,
            replay=parse_replay(options.replay),
            health=options.health,
        )
