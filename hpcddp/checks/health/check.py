"""The health check: mistakes that all ranks share, so that no comparison of replicas shows them.

Ranks gather evidence alone, and confer at a checked step: each time that the run has doubled in length, when one of
them has news, and at the end.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import cast

from hpcddp.checks.base import Check, CheckOutcome
from hpcddp.checks.engine_subject import EngineSubject
from hpcddp.checks.health.batches import shared_work
from hpcddp.checks.health.engine_loop import EngineLoop
from hpcddp.checks.health.mistakes import CAUSES, Mistake
from hpcddp.checks.health.peaks import culprits
from hpcddp.checks.health.weights import WeightProgress
from hpcddp.checks.subject import Subject
from hpcddp.config.settings import CheckConfig
from hpcddp.errors import Finding, name_some
from hpcddp.runs.coverage import Coverage
from hpcddp.tensors.ties import follow_ties

_EVIDENCE_STEPS = 10  # before a weight that has not moved means anything
_PATIENCE_STEPS = 200  # an expert or a head may go unused for so long
_FIRST_LOOKS = 3
_SCRIPT_SHARE = 0.0075  # of the time, for what is noted of a script at every step


class HealthCheck(Check):
    name = "health"
    claim = "trained without a known mistake"

    def __init__(self, subject: Subject, config: CheckConfig) -> None:
        super().__init__(subject, config)
        self._loop = subject.loop or EngineLoop(cast(EngineSubject, subject).engine)
        if self._loop.peaks is not None:
            self.reserved = _SCRIPT_SHARE
        self._weights: WeightProgress | None = None
        self._start = self._asked = self._conferred = subject.steps
        self._looks = 0
        self._reported: set[str] = set()
        self._ended: int | None = None

    @classmethod
    def is_on(cls, config: CheckConfig) -> bool:
        return config.health != "off"

    def _is_due(self, step: int) -> bool:
        return step - self._start >= max(_EVIDENCE_STEPS, 2 * (self._conferred - self._start))

    def before_step(self, step: int) -> None:
        if self._weights is None:
            self._weights = WeightProgress(self.subject, self._loop)
            self._start = self._asked = self._conferred = step - 1

    def on_gradients(self, step: int) -> None:
        self._loop.note_batch()
        if self._weights is not None and (self._looks < _FIRST_LOOKS or self._is_due(step)):
            self._weights.see_gradients()

    def after_step(self, step: int) -> CheckOutcome:
        assert self._weights is not None
        self._looks += 1
        if self._looks == 1:
            self._weights.see_weights()
        due = self._is_due(step)
        if not due and step - self._asked >= _EVIDENCE_STEPS:
            self._asked = step
            due = self.subject.job.channel.any(self._has_news())
        outcome = self._confer(step, at_end=False) if due else CheckOutcome()
        return replace(outcome, tensors=self._weights.tensors, bytes=self._weights.bytes, coverage=Coverage())

    def at_end(self, step: int) -> CheckOutcome:
        if self._weights is None or step == self._ended:
            return CheckOutcome()
        self._ended = step
        outcome, left_out = self._confer(step, at_end=True), self._loop.not_compared
        if step - self._start < _EVIDENCE_STEPS:
            left_out += (f"whether the weights move: that takes {_EVIDENCE_STEPS} steps to tell",)
        return replace(outcome, coverage=Coverage(not_compared=left_out))

    def _observed(self) -> list[Mistake]:
        return [each for observe in self._loop.observers for each in observe() if each.code not in self._reported]

    def _has_news(self) -> bool:
        peaks = None if "gradient_outlier" in self._reported else self._loop.peaks
        return bool(self._observed()) or (peaks is not None and peaks.jumped_since(self._conferred))

    def _confer(self, step: int, at_end: bool) -> CheckOutcome:
        """Every rank gets the same outcome."""
        assert self._weights is not None
        job, loop, steps = self.subject.job, self._loop, step - self._start
        self._asked = self._conferred = step
        own = [*self._observed(), *self._undone_ties()]
        reports = job.channel.gather((own, loop.cohort, loop.passes(), loop.peaks and loop.peaks.read()))
        mistakes = job.channel.on_root(lambda: list(self._judge(*zip(*reports))))
        if steps >= _EVIDENCE_STEPS:
            mistakes += self._weights.judge(steps, patient=steps < _PATIENCE_STEPS and not at_end, at_end=at_end)
        findings: list[Finding] = []
        for mistake in mistakes:
            if mistake.code not in self._reported:
                self._reported.add(mistake.code)
                ranks = range(job.size) if mistake.ranks is None else mistake.ranks
                where = mistake.code, mistake.step or step, ranks, mistake.tensors
                findings.append(self.finding(*where, mistake.evidence, *CAUSES[mistake.code]))
        return CheckOutcome(findings) if self.config.health == "fail" else CheckOutcome(warnings=findings)

    def _judge(self, observed: tuple, cohorts: tuple, passes: tuple, peaks: tuple) -> Iterator[Mistake]:
        """Each argument has an entry for each rank."""
        for code in dict.fromkeys(mistake.code for own in observed for mistake in own):
            seen = {rank: mistake for rank, own in enumerate(observed) for mistake in own if mistake.code == code}
            tensors = list(dict.fromkeys(name for mistake in seen.values() for name in mistake.tensors))
            yield replace(next(iter(seen.values())), ranks=list(seen), tensors=tensors)
        for of_model in zip_longest(*passes):
            yield from shared_work(of_model, self.subject.data_ranks, cohorts)
        for culprit in culprits(peaks, self.subject.data_ranks, cohorts):
            if culprit.peak.value < float("inf"):  # the finite check has the rest
                yield Mistake("gradient_outlier", str(culprit), ranks=culprit.ranks, step=culprit.peak.step)

    def _undone_ties(self) -> list[Mistake]:
        pairs = follow_ties().undone(self._loop.models())
        if isinstance(self._loop, EngineLoop):  # which keeps a tie across stages by its own means
            tied = [{name, *aliases} for name, aliases in self.subject.names.aliases.items()]
            pairs = [pair for pair in pairs if not any(names.issuperset(pair) for names in tied)]
        if not pairs:
            return []
        evidence = f"{name_some([' and '.join(pair) for pair in pairs], 3)} were one parameter, and are now two."
        return [Mistake("tie_undone", evidence, list(dict.fromkeys(name for pair in pairs for name in pair)))]
