"""A run's options. Each field is a flag of `train`; `run` and `doctor` take some of them."""

import math
import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from hpcddp.errors import UsageError
from hpcddp.instances import check_cacheset

MAX_RANKS = 16_384
MAX_TENSORS = 100_000
DEFAULT_STEPS = 50
DEFAULT_BATCH_SIZE = 8
DEFAULT_LR = 0.001
DEFAULT_CHECKPOINT_EVERY = "30m"
DEFAULT_STALL_TIMEOUT = 600.0
DEFAULT_STARTUP_TIMEOUT = 1200.0
DEFAULT_SNAPSHOT_LIMIT = "8G"
SCRIPT_OPTIONS = (  # those that `run` takes
    "backend transport interface out cacheset compare_params parity_every cleanup snapshot_limit ignore_tensors audit "
    "health stall_timeout startup_timeout"
).split()
STARTING_OPTIONS = ("backend", "transport", "interface", "cacheset", "precompile", "startup_timeout")  # needed first
EXCLUSIVE = (("steps", "epochs"), ("batch_size", "global_batch_size"))


def _option(default: Any, group: str, help: str, *, least: float | None = None, above: float | None = None) -> Any:
    return field(default=default, metadata={"group": group, "help": help, "least": least, "above": above})


@dataclass
class Options:
    """None or auto stands for "not given" wherever the default depends on something else."""

    workload: str = _option("mlp", "what", "mlp, toy, arrays, discriminator, gpt, llm, module:Class or file.py:Class")
    init_from: str | None = _option(
        None,
        "what",
        "start a new run from the weights of a run, a checkpoint, an export or safetensors; tensors that are missing "
        "or of another shape keep their initial values, with a warning; a resume ignores it",
    )

    backend: Literal["auto", "cpu", "cuda", "neuron", "xla"] = _option(
        "auto", "where", "the devices to train on; auto chooses from the devices and packages that it finds"
    )
    transport: Literal["auto", "mpi", "gloo"] = _option(
        "auto", "where", "what carries tensors between CPU ranks; auto is MPI under an MPI launcher"
    )
    interface: str | None = _option(
        None,
        "where",
        "the network interface between nodes, for hpcddp, gloo, NCCL, Neuron and Open MPI (default: that of the "
        "first IPv4 address of rank 0 that every node can reach)",
    )
    out: str | None = _option(None, "where", "the run's folder (default: a new one under runs/)")

    strategy: Literal["ddp", "zero1", "fsdp", "pipeline", "auto"] = _option(
        "ddp", "how split", "how the model is split; auto takes the first layout that `plan` gives"
    )
    microbatches: int | None = _option(
        None, "how split", "parts that a rank's batch is run in (default: one per stage)", least=1
    )
    stages: int | None = _option(
        None, "how split", "pipeline stages, with any strategy (default 1; under pipeline, one per rank)", least=1
    )
    balance: str | None = _option(None, "how split", "layers in each stage, such as 2,1 (default: by size)")
    pipeline_schedule: Literal["auto", "gpipe", "1f1b"] = _option(
        "auto", "how split", "the order of the stages' passes; auto is 1f1b where there is a microbatch for every stage"
    )
    shard_size: int | None = _option(
        None,
        "how split",
        "fsdp shards within groups of this many data ranks, and replicates across them (default: all)",
        least=1,
    )
    tensor_parallel: int | None = _option(
        None,
        "how split",
        "neighbouring ranks that each layer is split over; it must divide the query heads (default 1)",
        least=1,
    )
    sequence_parallel: bool = _option(
        False,
        "how split",
        "also split the activations between those layers; --tensor-parallel must divide the sequence length",
    )
    activation_checkpointing: bool = _option(False, "how split", "recompute activations in backward to save memory")
    keep_activations: Literal["products", "narrow", "attention"] | None = _option(
        None,
        "how split",
        "recompute only a part of each block, on cpu and cuda: attention keeps just attention's results, narrow also "
        "those of products no wider than the block's input, and products those of all matrix products",
    )

    steps: int | None = _option(None, "how long", f"the last step (default {DEFAULT_STEPS}; llm: 1 epoch)", least=1)
    epochs: float | None = _option(None, "how long", "passes over the data, in place of --steps", above=0)
    patience: int | None = _option(None, "how long", "stop after this many evaluations without gain", least=1)
    batch_size: int | None = _option(
        None, "how long", f"samples per data rank and step (default {DEFAULT_BATCH_SIZE})", least=1
    )
    global_batch_size: int | None = _option(
        None,
        "how long",
        "samples per step over all ranks, in place of --batch-size; the ranks need not divide it, except on xla",
        least=1,
    )
    seed: int = _option(1234, "how long", "decides the initial weights, sample order and dropout", least=0)
    deterministic: bool = _option(False, "how long", "use only repeatable kernels, and no TF32")
    workers: int = _option(
        0, "how long", "data loader processes per rank; they are spawned, so the data set must pickle", least=0
    )

    optimizer: Literal["sgd", "adam", "adamw"] | None = _option(
        None, "update", "default: the workload's, or sgd (llm: adamw)"
    )
    lr: float | None = _option(
        None,
        "update",
        f"peak learning rate (default: the workload's, or {DEFAULT_LR}; llm: 2e-5, or 2e-4 with --lora-rank or "
        "--from-scratch; dpo: 1e-6, or 1e-5 with those)",
        least=0,
    )
    momentum: float | None = _option(None, "update", "for sgd (default 0)", least=0)
    weight_decay: float | None = _option(None, "update", "default: 0, or 0.01 for adamw (llm: 0)", least=0)
    warmup_steps: int = _option(0, "update", "steps over which the learning rate rises to --lr", least=0)
    schedule: Literal["auto", "constant", "linear", "cosine"] = _option(
        "auto",
        "update",
        "the rate after warm-up, where linear and cosine fall toward 0 at the last step; auto is constant, and for "
        "llm linear where the length is known",
    )
    clip_norm: float | None = _option(
        None, "update", "scale gradients down to this global norm; 0 is off (default: off; llm: 1)", least=0
    )
    clip_norm_type: Literal["1", "2", "inf"] = _option("2", "update", "the norm that --clip-norm limits")
    ema: float | None = _option(
        None,
        "update",
        "also keep an average of the weights as torch's AveragedModel does, with this decay, such as 0.999; it takes "
        "one more copy, evaluations add ema_loss and the like, and the run writes model-ema.h5",
    )

    precision: Literal["auto", "fp32", "bf16", "fp8"] = _option(
        "auto",
        "speed",
        "of the products; trained weights stay fp32. fp8 is for the blocks, on GPUs that have it "
        "(default: fp32; llm on an accelerator: bf16)",
    )
    compile: bool | None = _option(None, "speed", "use torch.compile (default: off; llm on cuda: on)")
    profile: str | None = _option(
        None,
        "speed",
        "trace steps 4 to 8 into profile/, and print the top operators, on these ranks: 0 (if bare), 0,3 or all",
    )
    precompile: bool = _option(False, "speed", "xla: only extract the graphs and compile them, once per node")
    cacheset: str | None = _option(None, "speed", "the name of a per-host Neuron compile cache")

    compare_params: bool = _option(True, "parity", "check that replicas agree and are finite")
    parity_every: str = _option("auto", "parity", "steps between checks; auto keeps their cost under 2 percent")
    cleanup: bool = _option(False, "parity", "remove the snapshots of a run that passed")
    snapshot_limit: str = _option(
        DEFAULT_SNAPSHOT_LIMIT,
        "parity",
        "a larger snapshot keeps every digest, but only the suspect tensors of up to 16 culprits and a healthy peer",
    )
    ignore_tensors: str | None = _option(
        None, "parity", "names that rightly differ by rank, such as 'experts.*,cache'; they are still checked for NaN"
    )
    audit: bool = _option(False, "parity", "check that the reduced gradient is the mean of the local ones")
    reference: int | None = _option(
        None,
        "parity",
        "repeat this many first steps in plain PyTorch on one CPU; 0 is off (default: the first step of a small "
        "model that is split, and on accelerators the modules once)",
        least=0,
    )
    replay: str | None = _option(
        None, "parity", "peers repeat all ranks' work: auto (the default on accelerators), every N steps, or off"
    )
    health: Literal["warn", "fail", "off"] = _option("warn", "parity", "what becomes of the health check's findings")
    on_mismatch: Literal["abort", "rollback"] = _option(
        "abort", "parity", "after a failed check, end the run or take the steps again from the last checkpoint"
    )

    checkpoint_every: str | None = _option(
        None,
        "survival",
        f"how often to save: steps, a duration such as 90s, 15m or 2h, or off (default {DEFAULT_CHECKPOINT_EVERY})",
    )
    keep: int = _option(2, "survival", "checkpoints to keep, beside the best one", least=1)
    resume: bool = _option(False, "survival", "continue from the newest good checkpoint in --out")
    resume_from: str | None = _option(None, "survival", "continue from this checkpoint")
    skip_steps: str | None = _option(None, "survival", "leave out these steps and their batches, such as 120-125,300")
    stall_timeout: float | None = _option(
        None,
        "survival",
        f"seconds without progress that end the job; 0 is never (default {DEFAULT_STALL_TIMEOUT:.0f}, "
        "at which `run` only warns)",
        least=0,
    )
    startup_timeout: float = _option(
        DEFAULT_STARTUP_TIMEOUT, "survival", "seconds for all ranks to meet and open their devices", above=0
    )

    log_interval: int = _option(10, "output", "steps between lines of metrics", least=1)
    eval_every: int | None = _option(None, "output", "steps between evaluations; 0 is never (default: last)", least=0)
    monitor: str | None = _option(
        None,
        "output",
        "the held-out metric that picks the best checkpoint, and that --patience and a plateau scheduler watch: "
        "NAME or NAME:max, and ema_NAME for the averaged weights (default loss)",
    )
    tensorboard: bool = _option(False, "output", "also log to tensorboard/ in the run's folder")

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, least, above = getattr(self, spec.name), spec.metadata["least"], spec.metadata["above"]
            if value is None or (least is None and above is None):
                continue
            if not math.isfinite(value) or (value < least if above is None else value <= above):
                rule = f"at least {least}" if above is None else f"above {above}"
                raise UsageError(f"{flag(spec.name)} {value} is out of range; give a finite number {rule}.")
        for first, second in EXCLUSIVE:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise UsageError(f"{flag(first)} and {flag(second)} set the same thing; give only one of them.")
        if self.seed >= 1 << 63:
            raise UsageError(f"--seed {self.seed} does not fit 63 bits; give a smaller one.")
        if self.momentum is not None and self.optimizer not in (None, "sgd"):
            raise UsageError(f"--momentum is for sgd, not {self.optimizer}; drop it, or use --optimizer sgd.")
        if self.resume and self.out is None:
            raise UsageError("--resume continues the run in --out; add --out with that run's folder.")
        if self.out == "":
            raise UsageError("--out is empty; name a folder, or drop the option to get a new one under runs/.")
        if self.init_from == "":
            raise UsageError("--init-from is empty; name a run, a checkpoint or safetensors, or drop the option.")
        if self.ema is not None and not 0 <= self.ema < 1:
            raise UsageError(f"--ema {self.ema} is no decay; give at least 0 and less than 1, such as 0.999.")
        if self.patience is not None and not self.eval_every:
            raise UsageError("--patience counts evaluations during the run; add --eval-every N.")
        if self.monitor is not None and self.eval_every == 0:
            raise UsageError("--monitor needs the evaluations that --eval-every 0 turns off; drop one.")
        needs_checks = {
            "audit": self.audit,
            "reference": self.reference,
            "replay": parse_replay(self.replay) not in (None, "off"),
            "health": self.health == "fail",
        }
        for needy, asked in needs_checks.items():
            if asked and not self.compare_params:
                raise UsageError(f"{flag(needy)} builds on the checks that --no-compare-params turns off; drop one.")
        if self.on_mismatch == "rollback" and (not self.compare_params or self.checkpoint_every == "off"):
            raise UsageError(
                "--on-mismatch rollback needs checks and checkpoints; drop --no-compare-params and "
                "--checkpoint-every off."
            )
        if self.cacheset is not None:
            check_cacheset(self.cacheset)
        parse_interval(self.parity_every)
        parse_monitor(self.monitor)
        parse_size(self.snapshot_limit)
        parse_period(self.checkpoint_every)
        parse_ranges("--skip-steps", self.skip_steps)
        parse_balance(self.balance)
        if self.profile != "all":
            parse_ranges("--profile", self.profile, least=0)

    def lr_factor(self, step: int, last_step: int) -> float:
        """The share of the peak learning rate that a step uses. It is never zero, so no step is wasted."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / max(1, last_step - self.warmup_steps)
        return {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}.get(self.schedule, 1.0)


def flag(name: str) -> str:
    """An option's spelling on the command line."""
    return "--" + name.replace("_", "-")


def parse_interval(text: str | int) -> int | None:
    """`--parity-every`: a number of steps, or None for auto."""
    if text == "auto":
        return None
    if not re.fullmatch(r"0*[1-9][0-9]*", str(text)):
        raise UsageError(f"--parity-every {text} is neither auto nor a whole number from 1; try --parity-every 10.")
    return int(text)


def parse_replay(text: str | int | None) -> int | Literal["auto", "off"] | None:
    """`--replay`: the steps between replays, auto or off. None leaves it to the backend."""
    if text is None or text in ("auto", "off"):
        return None if text is None else "auto" if text == "auto" else "off"
    if not re.fullmatch(r"0*[1-9][0-9]*", str(text)):
        raise UsageError(f"--replay {text} is not auto, off or a whole number from 1; try --replay 100.")
    return int(text)


def parse_monitor(text: str | None) -> tuple[str, str]:
    """`--monitor`: a metric's name, and min or max."""
    found = re.fullmatch(r"([^:]+)|(.+):(min|max)", "loss" if text is None else text)
    if not found:
        raise UsageError(f"--monitor {text} is not NAME, NAME:min or NAME:max; try --monitor accuracy:max.")
    return found[1] or found[2], found[3] or "min"


def parse_size(text: str) -> int:
    """`--snapshot-limit`, in bytes."""
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([KMGT]?)(?:I?B)?", text.upper())
    if not found:
        raise UsageError(f"--snapshot-limit {text} is not a size; write bytes, or a size such as 500M or 8G.")
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))


def parse_period(text: str | None) -> tuple[int | None, float | None]:
    """`--checkpoint-every`: steps or seconds. Neither means off."""
    text = DEFAULT_CHECKPOINT_EVERY if text is None else text
    if text == "off":
        return None, None
    if re.fullmatch(r"0*[1-9][0-9]*", text):
        return int(text), None
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smh])", text)
    if not found or not float(found[1]):
        raise UsageError(f"--checkpoint-every {text} is neither steps nor a duration; write 500, 90s, 15m, 2h or off.")
    return None, float(found[1]) * {"s": 1, "m": 60, "h": 3600}[found[2]]


def parse_ranges(option: str, text: str | None, least: int = 1) -> list[range]:
    """Numbers and ranges with commas, such as 120-125,300."""
    ranges = []
    for part in [] if text is None else text.split(","):
        found = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", part.strip())
        if not found or not least <= int(found[1]) <= int(found[2] or found[1]):
            raise UsageError(f"{option} {text}: write numbers from {least} or rising ranges, such as 3,10-12.")
        ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1))
    return ranges


def parse_balance(text: str | None) -> list[int] | None:
    """`--balance`: the layers in each stage."""
    if text is None:
        return None
    if not re.fullmatch(r" *[1-9][0-9]* *(, *[1-9][0-9]* *)*", text):
        raise UsageError(f"--balance {text} must give each stage at least one layer; write counts such as 2,1.")
    return [int(part) for part in text.split(",")]


def parse_patterns(text: str | None) -> list[str]:
    """Patterns with commas."""
    return [part.strip() for part in (text or "").split(",") if part.strip()]
