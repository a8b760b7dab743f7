"""A training run's checkpoints: when to save, when to stop, and how to roll back."""

import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hpcddp.checkpointing.checkpoints import newest_good
from hpcddp.checkpointing.saving import Saver, unshared_hosts
from hpcddp.checks.monitor import Monitor
from hpcddp.checks.replicas.causes import tensor_names
from hpcddp.checks.replicas.difference import measure
from hpcddp.config.options import Options, parse_period
from hpcddp.engine.engine import Engine
from hpcddp.errors import EXIT_PARITY, ParityError, UsageError, name_ranks, name_some
from hpcddp.launch import signals
from hpcddp.launch.logs import log
from hpcddp.record import Record
from hpcddp.runs.folder import step_name
from hpcddp.training.best import Best


def can_checkpoint(record: Record, options: Options) -> bool:
    """Checkpoints need a folder that all nodes share. Without one, asking for them is refused and the default warns."""
    assert record.path is not None
    if options.checkpoint_every == "off" and options.monitor is not None:
        log.warning("--checkpoint-every off also keeps no best checkpoint; give a long period, such as 24h, for that.")
    if options.checkpoint_every == "off" and not (options.resume or options.resume_from):
        return False
    hosts = unshared_hosts(record.job, record.path)
    if not hosts:
        return options.checkpoint_every != "off"
    problem = f"{name_some(hosts)} cannot see {record.path}, and checkpoints need a folder that all nodes share"
    if options.checkpoint_every or options.resume or options.resume_from or options.on_mismatch == "rollback":
        raise UsageError(f"{problem}; give an --out on a shared file system.").on_every_rank()
    log.warning(
        f"{problem}. This run saves none and cannot be resumed; for that, give an --out on a shared file system."
    )
    return False


class CheckpointPolicy:
    """Every rank must make each call."""

    def __init__(
        self,
        record: Record,
        options: Options,
        engine: Engine,
        monitor: Monitor,
        best: Best,
        enabled: bool,
        run: dict[str, Any],
    ) -> None:
        assert record.path is not None
        self._record, self._options, self._engine, self._monitor = record, options, engine, monitor
        self._job, self._folder, self._run = record.job, record.path / "checkpoints", run
        self.enabled, self._best = enabled, best
        self._saver = Saver(engine, self._folder, options.keep)
        self._steps, self._seconds = parse_period(options.checkpoint_every)
        self._saved_at = time.monotonic()
        self._failure: ParityError | None = None  # the one that is being replayed
        self._failed_step = 0
        self._failed_state: dict[str, Tensor] = {}

    def should_save_or_stop(self, step: int) -> tuple[bool, bool]:
        """Whether to save and whether to stop after this step. Deciding first lets every check cover that step."""
        late = self._seconds is not None and self._job.rank == 0 and time.monotonic() - self._saved_at >= self._seconds
        flags = np.array([signals.requested.is_set(), late, self._saver.busy], np.int64)
        stop, late, busy = self._job.channel.sum(flags).tolist()
        if self._saver.pending and not busy:
            self.publish()
        due = stop or late or (self._steps is not None and step % self._steps == 0)
        return bool(self.enabled and due), bool(stop)

    def save(self, evaluation: dict[str, float] | None = None, overlap: bool = False) -> None:
        """The step's checks must have passed. `evaluation` is that of this very step."""
        self.publish()
        self._saved_at = time.monotonic()
        self._monitor.check_devices()
        if not self._options.compare_params and not self._monitor.all_finite():
            log.warning(f"step {self._engine.steps} is not finite, so it gets no checkpoint.")
            return
        loss = (evaluation or {}).get("loss", math.nan)
        entries, base = self._best.entries(evaluation), self._monitor.subject.base_model()
        self._saver.begin({"train": self._run}, loss if math.isfinite(loss) else None, overlap, entries, base)
        if not overlap:
            self.publish()

    def publish(self) -> None:
        """Wait for the checkpoint that is being written, if there is one, and make it the newest."""
        if self._saver.pending:
            step = int(self._saver.publish().name.removeprefix("step-"))
            self._record.set_checkpoint(step)
            if self._record.folder is not None:
                self._record.folder.note("checkpoint", step=step)

    def close(self) -> None:
        self.publish()
        self._job.channel.together(self._saver.settle)

    @property
    def replaying(self) -> bool:
        return self._failure is not None

    def _suspect_tensors(self, error: ParityError) -> dict[str, Tensor]:
        names = {name for finding in error.findings for name in finding.tensors[:4]}
        tensors = [local for local in self._monitor.subject.tensors() if names.intersection(tensor_names([local.key]))]
        return {local.key: local.host().clone() for local in tensors if not local.local}

    def roll_back(self, error: ParityError) -> None:
        """Go back to the last checkpoint, or raise if that is not wanted or the fault has come back."""
        record, step = self._record, self._engine.steps
        self.publish()  # it was verified before this fault, and is the way back
        returns = any(finding.check in ("reference", "health") for finding in error.findings)  # on any device
        if self._options.on_mismatch != "rollback" or returns:
            raise error
        if self.replaying:
            for finding in error.findings:
                finding.evidence += (
                    f" It came back when the steps were replayed and each was checked, so step {step} "
                    "is the first bad one."
                )
            record.record_findings(error.findings, EXIT_PARITY)
            hosts = record.result.suspect_hosts
            if hosts:
                error.findings[0].advice += f" With Slurm: --exclude={','.join(hosts)}"
                record.record_findings(error.findings, EXIT_PARITY)
            raise error
        checkpoint = newest_good(self._job, self._folder)
        if checkpoint is None:
            raise error
        error.snapshot = self._job.channel.on_root(lambda: self._keep_snapshot(error, step))
        log.warning(f"{error}\nrolling back to step {checkpoint.manifest['step']}, to replay with every step checked")
        self._failure, self._failed_step, self._failed_state = error, step, self._suspect_tensors(error)
        checkpoint.load(self._engine, keep_lr=True)
        self._best.load(checkpoint.manifest)
        record.clear_findings(self._engine.steps)
        self._monitor.go_back()
        if record.folder is not None:
            record.folder.cut_metrics(self._engine.steps)
            record.folder.note(
                "rollback", step=step, to=self._engine.steps, findings=[asdict(finding) for finding in error.findings]
            )

    def _keep_snapshot(self, error: ParityError, step: int) -> str | None:
        """The replay may write a snapshot of the same step."""
        if error.snapshot is None or self._record.path is None:
            return None
        number = len(list((self._record.path / "parity").glob("rolled-back-*"))) + 1
        name = f"rolled-back-{number}-{step_name(step)}.h5"
        (self._record.path / "parity" / f"{step_name(step)}.h5").rename(self._record.path / "parity" / name)
        return str(Path(error.snapshot).with_name(name))

    def on_step_verified(self) -> None:
        """A step has passed its checks. If it is the one that failed before, that fault was transient."""
        if self._failure is None or self._engine.steps < self._failed_step:
            return
        now = self._suspect_tensors(self._failure)
        own = {key: measure(was, now.get(key)).largest for key, was in self._failed_state.items()}
        gaps = self._job.channel.allgather(own)
        for finding in self._failure.findings:
            # The replay settles a tie. Gradients carry some of the error to every rank, but far less of it.
            keys = set.intersection(*(set(gaps[rank]) for rank in finding.ranks))
            least = {key: min(gaps[rank][key] for rank in finding.ranks) for key in keys}
            guilty = [rank for rank in finding.ranks if any(gaps[rank][key] > 10 * least[key] for key in keys)]
            if guilty and finding.check != "replay":  # which settles its own
                finding.ranks, finding.hosts = guilty, self._job.topology.hosts_of(guilty)
                finding.evidence += f" The replay showed that {name_ranks(guilty)} had been wrong."
            self._record.add_transient(finding)
            log.warning(
                f"the fault at step {finding.step} on {name_ranks(finding.ranks)} ({name_some(finding.hosts)}) did not "
                "return; it is recorded as transient."
            )
        self._failure = None
