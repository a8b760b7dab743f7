"""Which checkpoint a run continues from, and whether its options still describe the same run."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hpcddp.checkpointing.checkpoints import Checkpoint, named, newest_good
from hpcddp.config.options import Options, flag
from hpcddp.errors import UsageError
from hpcddp.launch.logs import log
from hpcddp.record import Record
from hpcddp.runs.folder import to_json
from hpcddp.workloads.loading import field_values

FIXED = ("seed", "optimizer", "momentum", "weight_decay", "warmup_steps", "schedule", "precision")
NOTED = ("lr", "clip_norm", "clip_norm_type", "skip_steps")  # these may change, and change what is learned


def wants_resume(options: Options) -> bool:
    """After an elastic restart, torchrun runs the same command again."""
    return options.resume or (options.out is not None and int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0)


def continues_in_place(options: Options) -> bool:
    if options.resume_from is not None and options.out is not None:
        return options.resume or Path(options.out).resolve() in Path(options.resume_from).resolve().parents
    return wants_resume(options)


def find_start(record: Record, options: Options) -> Checkpoint | None:
    job, folder = record.job, record.folder
    assert record.path is not None
    history = job.channel.broadcast(folder.history if folder else None)
    if options.resume_from is not None:
        source = job.channel.broadcast(Path(options.resume_from).absolute())
        # A requeued job repeats its command, and must not go back to that checkpoint again.
        starts = [index for index, event in enumerate(history) if event.get("resume_from") == str(source)]
        moved_on = starts and any(event["event"] == "checkpoint" for event in history[starts[0] :])
        if not (wants_resume(options) and moved_on):
            return named(job, source)
    if not wants_resume(options):
        return None
    found = newest_good(job, record.path / "checkpoints")
    if found is None and (written := [event["step"] for event in history if event["event"] == "checkpoint"]):
        raise UsageError(
            f"{record.shown_path} had a checkpoint of step {written[-1]}, which is gone, and starting afresh would "
            "hide that; restore it, or start a new run with another --out."
        ).on_every_rank()
    if found is None:
        log.info(f"{record.shown_path} has no checkpoint yet, so the run starts at step 1")
    return found


def describe_run(options: Options, workload: Any) -> dict[str, Any]:
    """What a checkpoint records of the command, as JSON would give it back."""
    return dict(
        json.loads(
            to_json({"options": asdict(options), "class": type(workload).__name__, "fields": field_values(workload)})
        )
    )


def saved_batch_size(checkpoint: Checkpoint, options: Options, workload: Any, data_size: int) -> int:
    """The global batch size to continue with. Refuses by name any option that would make this another run."""
    saved, now = checkpoint.manifest["extra"].get("train"), describe_run(options, workload)
    if saved is None:
        raise UsageError(
            f"{checkpoint.path} was saved by the library and records no sample stream; load it with hpcddp.resume."
        )
    batch, before = saved["global_batch_size"], saved["options"]
    pairs = [("--workload", saved["class"], now["class"])]
    pairs += [(flag(name), before[name], now["options"][name]) for name in FIXED]
    pairs += [
        (flag(name), value, now["fields"][name]) for name, value in saved["fields"].items() if name in now["fields"]
    ]
    pairs += [("--global-batch-size", batch, options.global_batch_size or batch)]
    if (
        options.batch_size is not None
        and options.batch_size * data_size != batch
        and options.batch_size != before["batch_size"]
    ):
        pairs += [("--batch-size", f"{batch} over all ranks", options.batch_size)]
    if changed := [
        f"{name} was {_shown(old)} and is now {_shown(new)}"
        for name, old, new in pairs
        if old != new and (name, old or "sgd", new or "sgd") != ("--optimizer", "sgd", "sgd")
    ]:
        raise UsageError(
            f"cannot resume from {checkpoint.path}: {'; '.join(changed)}. A resumed run must be the same run; repeat "
            "its options, or start a new one with another --out."
        )
    for name in NOTED:
        if before.get(name) != now["options"][name]:
            log.warning(f"{flag(name)} was {_shown(before.get(name))} and is now {_shown(now['options'][name])}.")
    return int(batch)


def check_position(checkpoint: Checkpoint, samples: int, last_step: int) -> None:
    step, before = checkpoint.manifest["step"], checkpoint.manifest["extra"]["train"]["samples"]
    if samples != before:
        raise UsageError(
            f"the data set had {before:,} samples and now has {samples:,}, which would change the sample stream; "
            "restore it, or start a new run."
        )
    if step > last_step:
        raise UsageError(
            f"{checkpoint.path} is of step {step}, past this run's last step, {last_step}; give --steps {step} or more."
        )


def _shown(value: object) -> str:
    return "not given" if value is None else str(value)
