"""The replicas and finite checks. They share one pass over the tensors and, in a healthy run, one message."""

import fnmatch

from hpcddp.backends.known_answer import wrong_values
from hpcddp.checks import finite
from hpcddp.checks.base import CheckOutcome
from hpcddp.checks.interval import Moment
from hpcddp.checks.replicas import causes
from hpcddp.checks.replicas.coverage import measure_coverage
from hpcddp.checks.replicas.origin import with_origin
from hpcddp.checks.replicas.summary import LocalDigests, Summary
from hpcddp.checks.replicas.tables import DigestTables, gather_tables
from hpcddp.checks.replicas.vote import Disagreement, vote
from hpcddp.checks.subject import Subject, buffer_digests
from hpcddp.config.settings import CheckConfig
from hpcddp.errors import Finding, name_some
from hpcddp.launch.logs import log
from hpcddp.runs.coverage import Coverage
from hpcddp.tensors.placement import LocalTensor

CLAIMS = {"replicas": "bit-identical between peers", "finite": "free of NaN and infinity"}


class ReplicasAndFinite:
    """Every rank must make each call that gives findings, and gets the same."""

    def __init__(self, subject: Subject, config: CheckConfig) -> None:
        self._subject, self._job, self._config = subject, subject.job, config
        self._ignored: dict[str, bool] = {}
        self._coverages: dict[tuple[int, int], Coverage] = {}

    def digests(self, tensors: list[LocalTensor]) -> LocalDigests:
        """This rank's side of a comparison, in which what rightly differs is only searched for NaN."""
        for local in tensors:
            follows_data = local.kind == "buffers" and local.name in self._subject.local_buffers
            if follows_data or (self._config.ignore and self._ignores(local.key)):
                local.local = True
        return LocalDigests(self._job.rank, tensors, self._subject.names.frozen)

    def _ignores(self, key: str) -> bool:
        if key not in self._ignored:
            names = causes.tensor_names([key])
            self._ignored[key] = any(fnmatch.filter(names, pattern) for pattern in self._config.ignore)
        return self._ignored[key]

    def outcomes(self, summary: Summary) -> dict[str, CheckOutcome]:
        """What the two checks covered at a step that passed. Every rank must call it."""
        if summary.replicated_weights:
            replicas = CheckOutcome(
                tensors=summary.compared[0], bytes=summary.compared[1], coverage=self._coverage(summary)
            )
        elif self._job.size == 1:
            replicas = CheckOutcome(note="there is one rank")
        else:
            known = (why for key, why in self._subject.not_compared.items() if key.startswith("weights/"))
            replicas = CheckOutcome(note=next(known, "no weight is replicated, so nothing was compared"))
        scanned = CheckOutcome(tensors=summary.scanned[0], bytes=summary.scanned[1], coverage=Coverage(1.0, 1.0))
        return {"replicas": replicas, "finite": scanned}

    def _coverage(self, summary: Summary) -> Coverage:
        """It is measured again only when the summary, which all ranks share, shows that it may have changed."""
        key = summary.replicated_weights, summary.scanned[0] - summary.compared[0]
        if key not in self._coverages:
            pieces = self.digests(self._subject.tensors("weights", "buffers", "optimizer")).pieces
            self._coverages[key] = measure_coverage(self._job, pieces, self._subject.not_compared, self._why_local)
        return self._coverages[key]

    def _why_local(self, local: LocalTensor) -> str:
        if self._config.ignore and self._ignores(local.key):
            return "named among the tensors to ignore"
        if local.kind == "buffers" and local.local:
            return "each rank updates them from its own data"
        return "no other rank holds the same part"

    def _wrong_answers(self) -> list[int]:
        answers = self._job.channel.allgather(wrong_values(self._subject.device))
        return [rank for rank, wrong in enumerate(answers) if wrong]

    def faulty_devices(self, step: int) -> list[Finding]:
        """Have each device compute something with a known answer."""
        ranks = self._wrong_answers()
        if not ranks:
            return []
        evidence = "A matrix product of small integers, which is exact on any working device, came out wrong."
        cause = causes.CAUSES["wrong_answer"]
        return [causes.finding(self._job.topology, "replicas", "wrong_answer", step, ranks, [], evidence, cause)]

    def investigate(self, digests: LocalDigests, moment: Moment) -> list[Finding]:
        """Explain a summary that showed trouble. There is no finding if what differs is rightly local."""
        job = self._job
        tables = gather_tables(job.channel, digests.rows())
        disagreements = self._without_local_buffers(tables, digests.pieces, moment)
        evidence = job.channel.gather(self._subject.nan_evidence())
        nan = finite.trace(job.topology, tables, evidence, moment) if job.rank == 0 else None
        nan = with_origin(self._subject, nan, moment)
        findings = [] if nan is None else [nan]
        explained_by_nan = nan is not None and nan.code != "nan_local"
        if job.channel.broadcast(bool(disagreements) and not explained_by_nan):
            findings += causes.diagnose(job, digests.pieces, disagreements, self._wrong_answers(), moment)
        return list(job.channel.broadcast(findings))

    def _without_local_buffers(
        self, tables: DigestTables, tensors: list[LocalTensor], moment: Moment
    ) -> list[Disagreement]:
        """A buffer that has moved on every rank, and not in step, follows each rank's data as BatchNorm's do."""
        channel, initial = self._job.channel, self._subject.initial_buffers
        disagreements = vote(tables.tables)
        # After one forward pass most ranks may still coincide. With no initial digests, only a tie is a sign.
        early = moment.since in (None, moment.start) and bool(initial)
        keys = {key for found in disagreements if found.tie or early for key in found.tensors}
        candidates = channel.broadcast(sorted(key.partition("/")[2] for key in keys if key.startswith("buffers/")))
        if not candidates:
            return disagreements
        now = buffer_digests([local for local in tensors if local.name in candidates])
        unmoved_here = [name for name in now if initial.get(name) == now[name]]
        unmoved = {name for theirs in channel.allgather(unmoved_here) for name in theirs}
        # A layer's buffers go together: spectral norm's one-element vector keeps its random sign, and its twin matches.
        layers = {name.rpartition(".")[0] for name in candidates if name not in unmoved} - {""}
        moving = [name for name in candidates if name not in unmoved or name.rpartition(".")[0] in layers]
        if not moving:
            return disagreements
        log.info(f"parity: not comparing {name_some(moving)}, which each rank updates from its own data")
        self._subject.local_buffers.update(moving)
        for table in tables.tables:
            table.compared &= [key.removeprefix("buffers/") not in moving for key in table.tensors]
        return vote(tables.tables)
