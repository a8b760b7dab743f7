"""Which steps are replayed, and which of their microbatches."""

from collections.abc import Sequence

from hpcddp.checks.replay import triggers
from hpcddp.errors import Finding
from hpcddp.parallel.model import ParallelModel

# A replay costs up to two of the steps that it repeats, so this keeps it to half a percent.
_STEPS_APART, _LEAST_APART = 400, 100
_SHARE = 2 / _STEPS_APART


class Schedule:
    """It follows from the options alone, so the run can promise at its start how soon a faulty device is named."""

    def __init__(self, replay: int | str | None, model: ParallelModel) -> None:
        backend, mesh = model.backend, model.mesh
        self.samples = replay == "auto" or (replay is None and backend.name != "cpu")
        # One microbatch would take as long to cross a pipeline as several.
        self.one_microbatch = self.samples and mesh.stage == 1 and model.config.microbatch_count(mesh.size) > 1
        self.period = replay if isinstance(replay, int) else None  # with none, only a NaN is replayed
        self.cuts_graph = backend.lazy and self.period is not None  # between the passes and the update
        self.ahead_of_step = backend.lazy and not self.cuts_graph
        self.reserved = 0.0  # of the training time
        if self.samples:
            parts = model.config.microbatch_count(mesh.size) if self.one_microbatch else 1
            self.period = max(_LEAST_APART, _STEPS_APART // parts) * (2 if self.ahead_of_step else 1)
            self.reserved = _SHARE + (0 if backend.lazy else triggers.SHARE)
        self._last: int | None = None
        self._each_until = 0  # after a rollback

    def is_due(self, step: int) -> bool:
        if step <= self._each_until:
            return True
        if self.period is None or not self.samples:
            return self.period is not None and step % self.period == 0
        return self._last is None or step - self._last >= self.period

    def done(self, step: int) -> None:
        self._last = step

    def share_of(self, numbers: range, step: int) -> range:
        """The microbatches to repeat. The first is the one whose starting state is known."""
        return numbers[:1] if self.one_microbatch and step > self._each_until else numbers

    def go_back(self, findings: Sequence[Finding]) -> None:
        """Replay all of every step, up to the one that failed."""
        if self.period is not None or any(finding.check == "replay" for finding in findings):
            self._each_until = max(finding.step for finding in findings)
