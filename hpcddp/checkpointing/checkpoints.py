"""Finding a checkpoint that verifies, and the library's `save_checkpoint` and `resume`."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcddp.checkpointing.extra import gather_extra, own_extra
from hpcddp.checkpointing.series import adopt_series, checkpoints_folder, series_to_save
from hpcddp.errors import UsageError, name_some
from hpcddp.launch.job import Job
from hpcddp.launch.logs import log
from hpcddp.runs.folder import writing
from hpcddp.storage.base_model import BaseModel
from hpcddp.storage.manifest import NAME, Damaged, Manifest, list_checkpoints, read_manifest, verify_files

if TYPE_CHECKING:
    from hpcddp.engine.engine import Engine


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @cached_property
    def base_model(self) -> BaseModel | None:
        """The model that holds this checkpoint's frozen weights, if it leaves any out."""
        base = BaseModel.from_json(self.manifest.get("base_model"))
        return base if base and base.weights else None

    def load(self, engine: "Engine", keep_lr: bool) -> None:
        from hpcddp.checkpointing.state import restore
        from hpcddp.storage.dcp import Reader

        reader = engine.parallel.channel.together(lambda: Reader(self.path, self.base_model))
        restore(engine, reader, self.manifest, keep_lr)


def verified(job: Job, path: Path) -> Checkpoint:
    """Raises `Damaged` on every rank unless every byte is as it was written."""
    found = Checkpoint(path, job.channel.on_root(lambda: read_manifest(path)))

    def verify() -> None:
        with job.progress.long("verifying a checkpoint"):
            verify_files(path, found.manifest, job.rank, job.size)
            if found.base_model is not None:  # of which each node may have its own copy
                found.base_model.verify(job.topology.local_rank, job.topology.local_size)

    job.channel.together(verify)
    return found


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


def save_checkpoint(
    engine: "Engine", folder: str | os.PathLike[str], *, extra: dict[str, Any] | None = None, keep: int = 2
) -> Path:
    """Check parity, and then save the engine's state as `folder/step-N`. Every rank must call it.

    `extra` is JSON of your own, such as a position in the data. All but the newest `keep` of the checkpoints that
    this engine saved or resumed from in the folder are removed. Any other of the same or a later step is renamed
    `superseded-*`. Call it between steps. It raises `ParityError`, and saves nothing, if a check fails.
    """
    from hpcddp.checkpointing.saving import Saver, unshared_hosts
    from hpcddp.checks.engine_subject import EngineSubject
    from hpcddp.checks.monitor import Monitor
    from hpcddp.config.settings import CheckConfig
    from hpcddp.record import Record

    job = _job_of(engine)

    def prepare() -> tuple[Path, str | None]:
        if keep < 1:
            raise UsageError(f"keep={keep} would remove the checkpoint just saved; give 1 or more.")
        if engine.mid_step:
            raise UsageError("a checkpoint holds no gradients, and these would be lost; call step() first.")
        series = series_to_save(engine, Path(folder), engine.steps)
        with writing(Path(folder)):
            Path(folder).mkdir(parents=True, exist_ok=True)
        return Path(folder).absolute(), series

    entries = gather_extra(job.channel, extra, engine.data_rank)
    path, series = job.channel.on_root(prepare)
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
    saver.begin(extra or {}, entries={**entries, "series": series})
    saved = saver.publish()
    job.channel.together(saver.settle)
    return saved


def resume(engine: "Engine", path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Load a checkpoint, or the newest that verifies in a folder or a run. Every rank must call it.

    Returns this rank's `extra`, or None where there is no checkpoint. It is rank 0's `extra` if only that rank gave
    one, or if the layout has changed. `engine.steps` and the optimizer's settings are then those that were saved.
    """
    job = _job_of(engine)
    where = job.channel.broadcast(Path(path).absolute())
    one = job.channel.on_root(lambda: (where / NAME).exists() or where.name.startswith("step-"))
    found = named(job, where) if one else newest_good(job, job.channel.on_root(lambda: checkpoints_folder(where)))
    if found is None:
        return None
    found.load(engine, keep_lr=False)
    log.info(f"resumed from {found.path}, with its optimizer settings")
    adopt_series(engine, found.path, found.manifest)
    return own_extra(job.channel, found.manifest, engine.data_rank)


def named(job: Job, path: Path) -> Checkpoint:
    """A checkpoint that the user asked for by name, for which no other may stand in."""
    try:
        return verified(job, path)
    except Damaged as error:
        raise UsageError(
            f"{path} is not a whole checkpoint: {error}. Name a folder such as RUN/checkpoints/step-00000050."
        ).on_every_rank() from None
