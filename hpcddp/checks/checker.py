"""The checks at one step, from the fixed-size message to the snapshot. Every rank must make each call."""

import fnmatch
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from hpcddp.backends.known_answer import wrong_values
from hpcddp.checks import finite
from hpcddp.checks.interval import Interval
from hpcddp.checks.replicas import causes
from hpcddp.checks.replicas.summary import LocalDigests, Summary
from hpcddp.checks.replicas.tables import DigestTables, gather_tables
from hpcddp.checks.replicas.vote import Disagreement, vote
from hpcddp.checks.snapshot.selection import select
from hpcddp.errors import EXIT_PARITY, Finding, HpcddpError, ParityError, counted, format_bytes, name_some
from hpcddp.launch.logs import log
from hpcddp.record import Record
from hpcddp.runs.folder import step_name, to_json
from hpcddp.runs.result import Result
from hpcddp.tensors.digests import digests_of
from hpcddp.tensors.placement import LocalTensor, ModelIndex


@dataclass
class Subject:
    """A model under check, whoever trains it."""

    names: ModelIndex
    pieces: Callable[[], list[LocalTensor]]
    local_buffers: set[str]
    device: torch.device
    nan_evidence: Callable[[], finite.NanEvidence] = finite.NanEvidence
    local_grads: Callable[[], list[LocalTensor]] = list
    baseline: dict[str, bytes] = field(default_factory=dict)  # the buffers' digests before any forward pass
    run: dict[str, Any] = field(default_factory=dict)


def buffer_digests(pieces: Sequence[LocalTensor]) -> dict[str, bytes]:
    buffers = [piece for piece in pieces if piece.kind == "buffers"]
    return dict(zip((piece.name for piece in buffers), digests_of([piece.tensor for piece in buffers])))


class Checker:
    def __init__(
        self, record: Record, subject: Subject, every: int | None, limit: int, ignore: Sequence[str] = ()
    ) -> None:
        self.record, self.subject, self.job = record, subject, record.job
        self.interval, self._limit, self._ignore = Interval(every), limit, ignore
        self.agreed_at: int | None = None
        self._ignored: dict[str, bool] = {}

    def count_pass(self, check: str, compared: tuple[int, int], note: str | None = None) -> None:
        """Count a check that found nothing. With nothing compared, `note` says why."""
        self.record.count_pass(check, *compared, note)

    def ignores(self, piece: LocalTensor) -> bool:
        if piece.key not in self._ignored:
            names = causes.tensor_names([piece.key])
            self._ignored[piece.key] = any(fnmatch.filter(names, pattern) for pattern in self._ignore)
        return self._ignored[piece.key]

    def _local_digests(self, pieces: list[LocalTensor]) -> LocalDigests:
        for piece in pieces:
            if (piece.kind == "buffers" and piece.name in self.subject.local_buffers) or (
                self._ignore and self.ignores(piece)
            ):
                piece.local = True
        return LocalDigests(self.job.rank, pieces, self.subject.names.frozen)

    def check_start(self) -> None:
        """Before the first update, ranks must agree on everything but their gradients."""
        local_digests = self._local_digests(
            [each for each in self.subject.pieces() if each.kind not in ("grads", "settings")]
        )
        summary = Summary.of(self.job.channel.sum(local_digests.message([])))
        if not (summary.agree and summary.finite):
            self._investigate(0, local_digests)
        self.agreed_at = 0

    def check(
        self,
        step: int,
        bad_loss: bool = False,
        others: Sequence[Finding] = (),
        spent: float = 0.0,
        gradients: bool = True,
    ) -> None:
        """Raise `ParityError` unless replicas agree and are finite, and `others`, from the other checks, is empty.

        `spent` is the time that the audit took at this step.
        """
        began = time.perf_counter()
        self.job.progress.mark("parity check")
        timings = self.interval.timings(step)
        local_digests = self._local_digests(
            [each for each in self.subject.pieces() if gradients or each.kind != "grads"]
        )
        message = local_digests.message([bad_loss, *timings])
        sent = time.perf_counter()
        summary = Summary.of(self.job.channel.sum(message))
        waited = time.perf_counter() - sent
        if not (summary.agree and summary.finite) or summary.extras[0]:
            self._investigate(step, local_digests, [each.check for each in others])
        why = "there is one rank" if self.job.size == 1 else "no weight is replicated, so nothing was compared"
        self.count_pass(
            "replicas",
            summary.compared if summary.replicated_weights else (0, 0),
            None if summary.replicated_weights else why,
        )
        self.count_pass("finite", summary.scanned)
        if others:
            self.fail(step, list(others))
        self.agreed_at = step
        self.interval.checked(step, sent - began + spent, waited, summary.extras[1:])
        self.record.set_verified(step, self.interval.steps)

    def all_finite(self) -> bool:
        """For a run whose checks are off, which must still not checkpoint a NaN."""
        pieces = self.subject.pieces()
        for piece in pieces:
            piece.local = True
        return Summary.of(
            self.job.channel.sum(LocalDigests(self.job.rank, pieces, self.subject.names.frozen).message([]))
        ).finite

    def _wrong_answers(self) -> list[int]:
        return [
            rank for rank, wrong in enumerate(self.job.channel.allgather(wrong_values(self.subject.device))) if wrong
        ]

    def check_devices(self, step: int) -> None:
        if wrong := self._wrong_answers():
            evidence = "A matrix product of small integers, which is exact on any working device, came out wrong."
            cause = causes.CAUSES["wrong_answer"]
            self.fail(
                step, [causes.finding(self.job.topology, "replicas", "wrong_answer", step, wrong, [], evidence, cause)]
            )

    def _investigate(self, step: int, local_digests: LocalDigests, also_failed: Sequence[str] = ()) -> None:
        """Returns only if what differs turns out to be rightly local."""
        job = self.job
        digest_tables = gather_tables(job.channel, local_digests.rows())
        disagreements = self._without_local_buffers(digest_tables, local_digests.pieces)
        nan_evidence = job.channel.gather(self.subject.nan_evidence())
        nan = finite.trace(job.topology, digest_tables, nan_evidence, step, self.agreed_at) if job.rank == 0 else None
        findings = [] if nan is None else [nan]
        if job.channel.broadcast(bool(disagreements) and (nan is None or nan.code == "nan_local")):
            findings += causes.diagnose(
                job, local_digests.pieces, disagreements, self._wrong_answers(), step, self.agreed_at
            )
        if findings := job.channel.broadcast(findings):
            for check in also_failed:
                self.record.mark_failed(check)
            self.fail(step, findings)

    def _without_local_buffers(self, digest_tables: DigestTables, pieces: list[LocalTensor]) -> list[Disagreement]:
        """A buffer that has moved on every rank, and not in step, follows each rank's data as BatchNorm's do."""
        channel, disagreements = self.job.channel, vote(digest_tables.tables)
        # After one forward pass most ranks may still coincide. With no baseline, only a tie is a sign.
        first = not self.agreed_at and bool(self.subject.baseline)
        candidates = channel.broadcast(
            sorted(
                {
                    key.partition("/")[2]
                    for each in disagreements
                    if each.tie or first
                    for key in each.tensors
                    if key.startswith("buffers/")
                }
            )
        )
        if not candidates:
            return disagreements
        now = buffer_digests([piece for piece in pieces if piece.name in candidates])
        still = {
            name
            for theirs in channel.allgather([name for name in now if self.subject.baseline.get(name) == now[name]])
            for name in theirs
        }
        # A layer's buffers go together: spectral norm's one-element vector keeps its random sign, and its twin matches.
        layers = {name.rpartition(".")[0] for name in candidates if name not in still} - {""}
        if not (moving := [name for name in candidates if name not in still or name.rpartition(".")[0] in layers]):
            return disagreements
        log.info(f"parity: not comparing {name_some(moving)}, which each rank updates from its own data")
        self.subject.local_buffers.update(moving)
        for table in digest_tables.tables:
            table.compared &= [key.removeprefix("buffers/") not in moving for key in table.tensors]
        return vote(digest_tables.tables)

    def fail(self, step: int, findings: list[Finding]) -> NoReturn:
        for each in findings:
            self.record.mark_failed(each.check)
        self.record.record_findings(findings, EXIT_PARITY)
        try:
            path = self.snapshot(step, findings)
        except HpcddpError as error:  # it must not hide the findings
            log.warning(str(error))
            path = None
        raise ParityError(findings, path)

    def header(self, step: int) -> dict[str, Any]:
        result = self.record.result
        return {
            "step": step,
            "strategy": result.strategy,
            "backend": result.backend,
            "run": to_json(self.subject.run),
        }

    def snapshot(self, step: int, findings: Sequence[Finding] = (), name: str | None = None) -> str | None:
        if self.record.path is None:
            return None
        from hpcddp.checks.snapshot.writer import write_snapshot

        local_digests = self._local_digests(self.subject.pieces() + self.subject.local_grads())
        digest_tables = gather_tables(self.job.channel, local_digests.rows())
        suspects = {
            f"{kind}/{each}"
            for found in findings
            for each in found.tensors
            for kind in ("weights", "grads", "local_grads")
        }
        suspects.update(finite.not_finite(digest_tables)[0])
        culprits = [rank for found in findings for rank in found.ranks]
        selection = select(digest_tables, vote(digest_tables.tables), suspects, culprits, self._limit)
        relative = f"parity/{name or step_name(step)}.h5"
        write_snapshot(
            self.job,
            self.record.path / relative,
            local_digests.pieces,
            self.subject.names,
            digest_tables,
            selection,
            self.header(step),
        )
        if selection.left_out:
            log.warning(f"the snapshot is {selection.left_out}.")
        return str(self.record.shown_path / relative)

    def write_model(self, step: int) -> None:
        from hpcddp.checks.snapshot.writer import write_model

        assert self.record.path is not None
        write_model(
            self.job, self.record.path / "model.h5", self.subject.pieces(), self.subject.names, self.header(step)
        )


def enable(record: Record, *checks: str) -> None:
    for check in checks:
        record.enable_check(check)


def verdict(result: Result) -> list[str]:
    """A line for each check that was on."""
    what = {
        "replicas": "bit-identical between peers",
        "finite": "free of NaN and infinity",
        "reduction": "equal to the mean of the ranks' own",
        "reference": "equal to plain PyTorch's, within rounding",
    }
    lines = []
    for name, entry in result.checks.items():
        if entry.status == "passed":
            text = (
                f"passed: {counted(entry.tensors, 'tensor')} ({format_bytes(entry.bytes)}) {what[name]} at "
                f"{counted(entry.steps, 'step')}"
            )
            lines.append(f"{name:<10}{text}{'; ' + entry.note if entry.note else ''}")
        elif entry.status == "not_applicable":
            lines.append(f"{name:<10}not applicable: {entry.note}")
    return lines or ["parity    off: nothing was checked"]
