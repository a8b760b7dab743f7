"""The checks attached to an `Engine`."""

import math
from collections.abc import Callable, Sequence

from hpcddp.checks.checker import Checker, Subject, buffer_digests, enable
from hpcddp.checks.finite import NanEvidence
from hpcddp.checks.reduction.checksum import ReductionAudit
from hpcddp.checks.reduction.diagnosis import ExpectedScale
from hpcddp.errors import Finding
from hpcddp.parallel.base import Strategy
from hpcddp.record import Record
from hpcddp.tensors.nested import batch_rows, non_finite_rows
from hpcddp.tensors.placement import LocalTensor


class EngineChecks:
    """Call `before_step` and `after_step` around each step, on every rank."""

    def __init__(
        self,
        record: Record,
        strategy: Strategy,
        every: int | None,
        limit: int,
        audit: bool = False,
        ignore: Sequence[str] = (),
    ) -> None:
        self._strategy, self._record = strategy, record
        self.samples: Callable[[], list[int]] | None = None  # the data set's indices behind the last batch
        subject = Subject(
            strategy.names,
            strategy.pieces,
            strategy.local_buffers,
            strategy.backend.device,
            self._nan_evidence,
            self._local_grads,
        )
        self.checker = Checker(record, subject, every, limit, [*ignore, *strategy.ignored])
        self._due = self._audited = False
        self._audit_findings: list[Finding] = []
        self._reduction_audit: ReductionAudit | None = None
        if audit:
            reduction_audit = self._reduction_audit = ReductionAudit(
                record.job, strategy.names.shapes, strategy.data_size == record.job.size
            )
            self._hooks = strategy.hook_gradients(lambda name, _, gradient: reduction_audit.capture(name, gradient))
            strategy.on_begin.append(reduction_audit.forget)
            strategy.on_gradients.append(self._audit)

    def follow(self) -> None:
        """Call before the steps that are to be checked, to learn which buffers they move."""
        self.checker.subject.baseline = buffer_digests(self._strategy.buffer_pieces())
        self.enable()

    def enable(self) -> None:
        enable(self._record, "replicas", "finite", *["reduction"] * (self._reduction_audit is not None))

    def close(self) -> None:
        if self._reduction_audit is not None:
            self._hooks.remove()
            self._strategy.on_begin.remove(self._reduction_audit.forget)
            self._strategy.on_gradients.remove(self._audit)

    def before_step(self, forced: bool = False) -> None:
        self._due = forced or self.checker.interval.due(self._strategy.steps + 1)
        self._audit_findings, self._audited = [], False
        if self._reduction_audit is not None:
            # On a lazy backend, capturing on some steps only would make two graphs.
            self._reduction_audit.armed, self._reduction_audit.seconds = self._due or self._strategy.backend.lazy, 0.0

    def after_step(self, others: Sequence[Finding] = ()) -> bool:
        """Check if a check is due or the loss is not finite, and say whether it was."""
        strategy = self._strategy
        self._record.set_steps(strategy.steps)
        # Where reading the loss is free, a NaN is caught at the step that made it.
        bad_loss = (self._due or strategy.backend.on_host) and not math.isfinite(strategy.totals.cpu().tolist()[0])
        if not (self._due or bad_loss):
            return False
        self.checker.check(
            strategy.steps,
            bad_loss,
            [*self._audit_findings, *others],
            self._reduction_audit.seconds if self._reduction_audit else 0.0,
        )
        return True

    def _count(self) -> float:
        return float(self._strategy.local_totals.cpu().tolist()[1])

    def _audit(self) -> None:
        strategy, reduction_audit = self._strategy, self._reduction_audit
        if reduction_audit is None or not self._due:
            return
        claim = ExpectedScale(self._count(), float(strategy.clip_factor), len(strategy.batches))
        self._audit_findings, warnings, compared = reduction_audit.verify(
            strategy.steps + 1, strategy.gradient_pieces(), claim
        )
        self._audited = True
        for warning in warnings:
            self._record.warn(warning)
        if strategy.data_size == 1:
            self.checker.count_pass("reduction", (0, 0), "there is one data rank, so nothing is reduced")
        elif not self._audit_findings:
            self.checker.count_pass("reduction", compared)

    def _local_grads(self) -> list[LocalTensor]:
        if self._reduction_audit is None or not self._audited:
            return []
        # A pipeline's earlier stages compute no loss, so they count nothing; its last stage comes last among its ranks.
        counts = self._strategy.channel.allgather((self._strategy.data_rank, self._count()))
        return self._reduction_audit.pieces(
            self._strategy.alone, sum(count for rank, count in counts if rank == self._strategy.data_rank)
        )

    def _nan_evidence(self) -> NanEvidence:
        strategy = self._strategy
        rows, bad_inputs = 0, []
        for batch in strategy.batches:
            bad_inputs += [rows + row for row in non_finite_rows(batch, batch_rows(*batch))]
            rows += batch_rows(*batch)
        samples = self.samples() if self.samples and rows else []
        bad_loss = not math.isfinite(strategy.local_totals.cpu().tolist()[0])
        bad_gradients = self._reduction_audit.bad_gradients() if self._reduction_audit and self._audited else []
        if len(samples) != rows:  # the library's batches, or a collate function that makes rows of something else
            return NanEvidence(
                "sample" if samples else "batch row",
                samples,
                samples if samples and bad_inputs else bad_inputs,
                [] if samples else strategy.bad_rows,
                bad_loss,
                bad_gradients,
                self._audited,
            )
        return NanEvidence(
            "sample",
            samples,
            [samples[row] for row in bad_inputs],
            [samples[row] for row in strategy.bad_rows],
            bad_loss,
            bad_gradients,
            self._audited,
        )
