"""Finding a checkpoint that verifies, and the library's `save_checkpoint` and `resume`."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcddp.errors import UsageError, name_some
from hpcddp.launch.job import Job
from hpcddp.launch.logs import log
from hpcddp.runs.folder import writing
from hpcddp.storage.manifest import NAME, Damaged, Manifest, list_checkpoints, read_manifest, verify_files

if TYPE_CHECKING:
    from hpcddp.engine.engine import Engine


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    def load(self, engine: "Engine", keep_lr: bool) -> None:
        from hpcddp.checkpointing.state import restore
        from hpcddp.storage.dcp import Reader

        restore(engine, engine.parallel.channel.together(lambda: Reader(self.path)), self.manifest, keep_lr)


def verified(job: Job, path: Path) -> Checkpoint:
    """Raises `Damaged` on every rank unless every byte is as it was written."""
    manifest = job.channel.on_root(lambda: read_manifest(path))

    def verify() -> None:
        with job.progress.long("verifying a checkpoint"):
            verify_files(path, manifest, job.rank, job.size)

    job.channel.together(verify)
    return Checkpoint(path, manifest)


def newest_good(job: Job, folder: Path) -> Checkpoint | None:
    """None only where the folder holds no checkpoint at all."""
    published = job.channel.on_root(lambda: list_checkpoints(folder))
    for path in reversed(published):
        try:
            return verified(job, path)
        except Damaged as error:
            log.warning(f"skipping the damaged checkpoint {path}: {error}.")
    if published:
        raise UsageError(
            f"every checkpoint in {folder} is damaged, and starting afresh would hide that; restore one, or start a "
            "new run in another folder."
        ).on_every_rank()
    return None


def _job_of(engine: object) -> Job:
    from hpcddp.engine.engine import Engine

    if not isinstance(engine, Engine):
        raise UsageError(
            f"checkpoints are of an Engine, not a {type(engine).__name__}; build one with hpcddp.parallelize, or "
            "save your own model with torch.save."
        )
    return engine.parallel.job


def _refuse_other_keys(value: object) -> None:
    """JSON would hand them back as strings, and a scheduler would silently miss its milestones."""
    if isinstance(value, dict) and (odd := [key for key in value if not isinstance(key, str)]):
        raise TypeError(f"the key {odd[0]!r} is no string")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        _refuse_other_keys(item)


def save_checkpoint(
    engine: "Engine", folder: str | os.PathLike[str], *, extra: dict[str, Any] | None = None, keep: int = 2
) -> Path:
    """Check parity, and then save the engine's state as `folder/step-N`. Every rank must call it.

    `extra` is JSON of your own, such as a position in the data; rank 0's is kept. All but the newest `keep`
    checkpoints in the folder are removed. Raises `ParityError`, and saves nothing, if a check fails.
    """
    from hpcddp.checkpointing.saving import Saver, unshared_hosts
    from hpcddp.checks.engine_subject import EngineSubject
    from hpcddp.checks.monitor import Monitor
    from hpcddp.config.settings import CheckConfig
    from hpcddp.record import Record

    job = _job_of(engine)

    def prepare() -> Path:
        if keep < 1:
            raise UsageError(f"keep={keep} would remove the checkpoint just saved; give 1 or more.")
        if engine.mid_step:
            raise UsageError("a checkpoint holds no gradients, and these would be lost; call step() first.")
        try:
            _refuse_other_keys(extra)
            json.dumps(extra)
        except TypeError as error:
            raise UsageError(f"`extra` must be JSON ({error}); turn tensors and such dicts into lists.") from None
        with writing(Path(folder)):
            Path(folder).mkdir(parents=True, exist_ok=True)
        return Path(folder).absolute()

    path = job.channel.on_root(prepare)
    if hosts := unshared_hosts(job, path):
        raise UsageError(
            f"{name_some(hosts)} cannot see {path}; checkpoints need a folder that all nodes share."
        ).on_every_rank()
    config = CheckConfig(ignore=tuple(engine.parallel.ignored))
    monitor = Monitor(
        Record(job, engine.parallel.backend.name, engine.parallel.config.strategy), EngineSubject(engine), config
    )
    monitor.check_now()
    monitor.check_devices()
    saver = Saver(engine, path, keep)
    saver.begin(extra or {})
    saved = saver.publish()
    job.channel.together(saver.settle)
    return saved


def resume(engine: "Engine", path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Load a checkpoint, or the newest one in a folder that verifies. Every rank must call it.

    Returns its `extra`, or None where there is no checkpoint. `engine.steps` is then the step that was saved.
    """
    job = _job_of(engine)
    where = job.channel.broadcast(Path(path).absolute())
    one = job.channel.on_root(lambda: (where / NAME).exists() or where.name.startswith("step-"))
    found = named(job, where) if one else newest_good(job, where)
    if found is None:
        return None
    found.load(engine, keep_lr=False)
    log.info(f"resumed from {found.path}, with its optimizer settings")
    return dict(found.manifest["extra"])


def named(job: Job, path: Path) -> Checkpoint:
    """A checkpoint that the user asked for by name, for which no other may stand in."""
    try:
        return verified(job, path)
    except Damaged as error:
        raise UsageError(
            f"{path} is not a whole checkpoint: {error}. Name a folder such as RUN/checkpoints/step-00000050."
        ).on_every_rank() from None
