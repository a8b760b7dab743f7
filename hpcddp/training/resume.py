"""Which checkpoint a run continues from, and whether its options still describe the same run."""

import json
import os
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcddp.checkpointing.checkpoints import Checkpoint, named, newest_good
from hpcddp.config.options import Options, flag
from hpcddp.config.settings import EngineConfig
from hpcddp.errors import UsageError, counted
from hpcddp.launch.job import Job
from hpcddp.launch.logs import log
from hpcddp.planning.choices import layout_of
from hpcddp.record import Record
from hpcddp.runs.folder import to_json
from hpcddp.storage.manifest import is_of_train
from hpcddp.workloads.defaults import trained_with
from hpcddp.workloads.loading import field_values

if TYPE_CHECKING:
    from hpcddp.training.run_plan import RunPlan

FIXED = ("seed", "optimizer", "momentum", "weight_decay", "warmup_steps", "schedule", "precision", "ema", "init_from")
NOTED = ("lr", "clip_norm", "clip_norm_type", "skip_steps", "monitor")  # these may change, and change the result


def wants_resume(options: Options) -> bool:
    """After an elastic restart, torchrun runs the same command again."""
    return options.resume or (options.out is not None and int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0)


def resumes_inside_out(options: Options) -> bool:
    """Whether --resume-from names a checkpoint within --out."""
    if options.resume_from is None or options.out is None:
        return False
    out, source = Path(options.out).expanduser().resolve(), Path(options.resume_from)
    return out in source.resolve().parents or (out / "checkpoints").resolve() == source.resolve().parent


def continues_in_place(options: Options) -> bool:
    """Whether the command means to go on in a folder that may hold a run."""
    return wants_resume(options) or resumes_inside_out(options)


def find_start(record: Record, options: Options) -> Checkpoint | None:
    """The checkpoint to continue from, verified. Every rank must call it."""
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
    return found


def earlier_options(record: Record, options: Options, start: Checkpoint | None) -> dict[str, Any] | None:
    """The recorded options of the run that the command continues, if any. Every rank must call it."""
    if start is not None and is_of_train(start.manifest):
        return dict(start.manifest["extra"]["train"]["options"])
    folder = record.folder  # the run may have ended before its first checkpoint
    config = folder.config if folder and wants_resume(options) and folder.has_output() else None
    return record.job.channel.broadcast(config["options"] if config else None)


def describe_run(options: Options, workload: Any) -> dict[str, Any]:
    """What a checkpoint records of the command, as JSON would give it back."""
    return dict(
        json.loads(
            to_json({"options": asdict(options), "class": type(workload).__name__, "fields": field_values(workload)})
        )
    )


def describe_for_checkpoints(record: Record, run_plan: "RunPlan", start: Checkpoint | None) -> dict[str, Any]:
    """A checkpoint's `extra["train"]`, whole on rank 0."""
    from hpcddp.training import data_changes

    run = describe_run(run_plan.options, run_plan.workload)
    run |= {"global_batch_size": run_plan.global_batch_size, "samples": run_plan.samples.size}
    run["data_ranks"] = run_plan.mesh.data_size
    run["layout"] = {"ranks": record.job.size, "backend": record.result.backend, "options": layout_of(run_plan.config)}
    if record.folder is not None and (start is not None or run_plan.options.checkpoint_every != "off"):
        with record.job.progress.long("sampling the data set"):
            run |= {"run_id": record.folder.run_id, **data_changes.describe_data(run_plan, run["fields"])}
    return run


def saved_layout(checkpoint: Checkpoint, ranks: int, backend: str) -> dict[str, Any] | None:
    """The layout that a checkpoint was trained under, if it records one and that was on such ranks."""
    saved = checkpoint.manifest["extra"]["train"].get("layout")
    if not saved or (saved["ranks"], saved["backend"]) != (ranks, backend):
        return None
    return layout_of(EngineConfig()) | dict(saved["options"])  # an option that its release lacked was at its default


def path_fields(checkpoint: Checkpoint | None) -> list[str]:
    """The workload's fields that named files, and which `check_data` therefore judges by content."""
    saved = checkpoint.manifest["extra"]["train"] if checkpoint else {"files": {}}
    if "files" in saved:
        return list(saved["files"])
    return [name for name in saved["fields"] if name.startswith("data")]  # an older checkpoint does not say


def changed_options(saved: dict[str, Any], now: dict[str, Any], but: Collection[str] = ()) -> list[str]:
    """In words, each option and field whose change makes one `describe_run` another run's, `but` those fields."""
    values = [(name, saved["options"][name], now["options"][name]) for name in FIXED]
    values = [(name, old, new) for name, old, new in values if name != "optimizer" or (old or "sgd") != (new or "sgd")]
    fields = [name for name in saved["fields"] if name in now["fields"] and name not in but]
    values += [(name, saved["fields"][name], now["fields"][name]) for name in fields]
    # A run of release 0.1.0 had peft's targets without naming them, and a resumed run keeps its own in any case.
    values = [each for each in values if each not in (("lora_targets", None, "peft"), ("lora_targets", "peft", None))]
    return [_change(name, old, new) for name, old, new in values if old != new]


def saved_batch_size(checkpoint: Checkpoint, options: Options, workload: Any, data_size: int) -> int:
    """The global batch size to continue with. Refuses by name any option that would make this another run."""
    saved, now = checkpoint.manifest["extra"].get("train"), describe_run(options, workload)
    if not is_of_train(checkpoint.manifest):
        raise UsageError(
            f"{checkpoint.path} was saved by the library and records no sample stream; load it with hpcddp.resume."
        )
    batch, before = saved["global_batch_size"], trained_with(saved["options"], workload)
    changed = changed_options(saved | {"options": before}, now, but=path_fields(checkpoint))
    if saved["class"] != now["class"]:
        changed.insert(0, _change("workload", saved["class"], now["class"]))
    if options.global_batch_size not in (None, batch):
        changed.append(_change("global_batch_size", batch, options.global_batch_size))
    if options.batch_size not in (None, before["batch_size"], batch / data_size):
        changed.append(_change("batch_size", f"{batch} over all ranks", options.batch_size))
    if changed:
        raise UsageError(
            f"cannot resume from {checkpoint.path}: {'; '.join(changed)}. A resumed run must be the same run; repeat "
            "its options, as --config does with the run's config.json, or start a new one with another --out."
        )
    for name in NOTED:
        if before[name] != now["options"][name]:
            log.warning(f"{_change(name, before[name], now['options'][name])}.")
    keep_held_out(workload, checkpoint)
    return int(batch)


def keep_held_out(workload: Any, checkpoint: Checkpoint | None, recorded: dict[str, Any] | None = None) -> None:
    """Have a built-in workload hold out the rows that its run did. Call it before the data is read.

    They are known from the checkpoint, or else from what the run's config.json has `recorded`.
    """
    saved = checkpoint.manifest["extra"]["train"].get("holdout") if checkpoint else recorded
    if hasattr(workload, "hpcddp_holdout"):
        workload.hpcddp_holdout.earlier = saved or {"files": [], "splits": []}
    if checkpoint and hasattr(workload, "hpcddp_resumed"):
        workload.hpcddp_resumed.update(checkpoint.manifest, path=checkpoint.path)


def check_data(job: Job, checkpoint: Checkpoint, run_plan: "RunPlan") -> None:
    """Refuse data, a layout or a last step with which the run cannot go on. Every rank must call it."""
    from hpcddp.training import data_changes

    def check() -> None:
        _check_streams(checkpoint, run_plan)
        with job.progress.long("sampling the data set"):
            fields = describe_run(run_plan.options, run_plan.workload)["fields"]
            data_changes.compare_data(checkpoint, run_plan, fields)
        _check_length(checkpoint, run_plan)

    job.channel.on_root(check)


def _check_streams(checkpoint: Checkpoint, run_plan: "RunPlan") -> None:
    saved = checkpoint.manifest["extra"]["train"]
    before, samples, data_size = saved["samples"], run_plan.samples.size, run_plan.mesh.data_size
    if (before is None) != (samples is None):
        old, new = ("stream()", "dataset()") if before is None else ("dataset()", "stream()")
        raise UsageError(
            f"{checkpoint.path} was trained on {old}, and its position means nothing in {new}; go back to {old}, or "
            "start a new run from its weights with --init-from."
        )
    if samples is None and saved["data_ranks"] != data_size:
        raise UsageError(
            f"{checkpoint.path} holds the positions of {counted(saved['data_ranks'], 'stream')}, and this layout has "
            f"{counted(data_size, 'data rank')}, which would repeat some samples and drop others. Resume on a layout "
            f"with {counted(saved['data_ranks'], 'data rank')}, or start a new run from its weights with --init-from."
        )


def _check_length(checkpoint: Checkpoint, run_plan: "RunPlan") -> None:
    """Refuse a last step that the run has passed, and say what another length does to a decaying schedule."""
    step, options, last = checkpoint.manifest["step"], run_plan.options, run_plan.last_step
    if step > last:
        raise UsageError(
            f"{checkpoint.path} is of step {step}, past this run's last step, {last}; give --steps {step} or more."
        )
    before = trained_with(checkpoint.manifest["extra"]["train"]["options"], run_plan.workload)
    stretched = (before["steps"], before["epochs"]) != (options.steps, options.epochs)
    if stretched and options.schedule != "constant" and step < last:
        log.info(
            f"the {options.schedule} schedule now ends at step {last:,}, so step {step + 1:,} takes "
            f"{run_plan.lr_factor(step + 1):.0%} of the peak learning rate"
        )


def _change(name: str, old: object, new: object) -> str:
    old, new = ("not given" if value is None else value for value in (old, new))
    return f"{flag(name)} was {old} and is now {new}"
