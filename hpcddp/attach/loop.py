"""The checks on one optimizer of someone else's loop."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hpcddp.attach.capture import GradientCapture
from hpcddp.attach.discovery import ScriptTensors, stray_gradients
from hpcddp.checks.checker import Checker, Subject, enable
from hpcddp.checks.finite import NanEvidence
from hpcddp.checks.reduction.checksum import ReductionAudit
from hpcddp.checks.reduction.diagnosis import ExpectedScale
from hpcddp.checks.replicas.causes import finding
from hpcddp.errors import Finding
from hpcddp.record import Record
from hpcddp.tensors.digests import digests_of
from hpcddp.tensors.nested import map_leaves, non_finite_rows, tensors_in


@dataclass
class Settings:
    every: int | None
    limit: int
    ignore: Sequence[str]
    gradient_capture: GradientCapture | None
    baseline: dict[int, bytes] = field(default_factory=dict)  # by id, each buffer's digest before any forward pass
    inputs: dict[int, Any] = field(default_factory=dict)  # by id, each outermost module's last training input

    def meet(self, model: nn.Module) -> None:
        """Call before the model's first forward pass."""
        buffers = [
            each
            for each in model.buffers()
            if not each.is_meta and not nn.parameter.is_lazy(each) and id(each) not in self.baseline
        ]
        self.baseline |= dict(zip(map(id, buffers), digests_of(buffers)))
        if self.gradient_capture is not None:
            self.gradient_capture.attach(model, (each for each in model.parameters() if not nn.parameter.is_lazy(each)))

    def note_inputs(self, model: nn.Module, inputs: Any) -> None:
        if self.gradient_capture is not None:
            self.inputs[id(model)] = map_leaves(lambda tensor: tensor.detach(), inputs)


def make_checker(record: Record, holdings: ScriptTensors, settings: Settings) -> Checker:
    device = next((each.device for each in holdings.parameters.values()), None)
    subject = Subject(holdings.names, holdings.pieces, set(holdings.names.statistics), device or "cpu")  # type: ignore[arg-type]
    buffers = [each for each in holdings.pieces() if each.kind == "buffers" and id(each.tensor) in settings.baseline]
    subject.baseline = {each.name: settings.baseline[id(each.tensor)] for each in buffers}
    checker = Checker(record, subject, settings.every, settings.limit, settings.ignore)
    enable(record, "replicas", "finite")
    return checker


def settle(checker: Checker) -> None:
    """Run XLA's recorded work as one graph, where reading tensor by tensor would compile one for each."""
    if getattr(checker.subject.device, "type", None) == "xla":
        sys.modules["torch_xla"].sync()


class Loop:
    """Every rank must step the optimizer together."""

    def __init__(self, record: Record, models: Sequence[nn.Module], optimizer: Optimizer, settings: Settings) -> None:
        self._record, self._job, self._settings, self._optimizer = record, record.job, settings, optimizer
        self.holdings = ScriptTensors(record.job, models, optimizer)
        self.checker = make_checker(record, self.holdings, settings)
        self.steps = 0
        self.checked_at: int | None = None
        self._starved = True  # no step has had a gradient yet
        self._next_search = 0
        self._findings: list[Finding] = []
        self._spent = 0.0
        self._versions: list[int] = []
        self._reduction_audit: ReductionAudit | None = None
        if settings.gradient_capture is not None:
            enable(self._record, "reduction")
            self._reduction_audit = ReductionAudit(record.job, self.holdings.names.shapes)
            settings.gradient_capture.only_when(self.holdings.trained().values(), self._due)
            self.checker.subject.nan_evidence = self._nan_evidence
            self.checker.subject.local_grads = lambda: (
                self._reduction_audit.pieces(range(self._job.rank, self._job.rank + 1), 1)
                if self._reduction_audit
                else []
            )

    def _due(self) -> bool:
        return self.checker.interval.due(self.steps + 1)

    def _overflowed(self) -> bool:
        """A gradient scaler lets a fused optimizer skip the step from inside."""
        return bool(getattr(self._optimizer, "found_inf", None) or False)

    def before_step(self) -> None:
        self._skipping, self._findings = self._overflowed(), []
        if self._skipping or not self._due():
            return
        self._job.progress.mark("parity check", self.steps + 1)
        settle(self.checker)
        if self._reduction_audit is not None:
            self._audit(self._reduction_audit)
        if self.checker.agreed_at is None:
            self.checker.check_start()
        if self._starved:
            self._look_for_gradients()

    def after_step(self) -> None:
        if self._skipping:
            return
        due = self._due()
        self.steps += 1
        self._record.set_steps(max(self.steps, self._record.result.steps))
        if due:
            settle(self.checker)
            self.checker.check(self.steps, others=self._findings, spent=self._spent)
            self.checked_at = self.steps
        self._versions = self._weight_versions()
        self._job.progress.mark("the script's own code", self.steps + 1)

    def _weight_versions(self) -> list[int]:
        return [each._version for each in self.holdings.parameters.values()]

    def untouched(self) -> bool:
        """Whether the weights are as the last step left them, and not, say, the best ones loaded on one rank."""
        return self._versions == self._weight_versions()

    def _look_for_gradients(self) -> None:
        trained, channel = self.holdings.trained(), self._job.channel
        self._starved = not channel.any(any(each.grad is not None for each in trained.values()))
        if not self._starved or self.steps < self._next_search:
            return
        self._next_search = 2 * self.steps + 1  # a search reads every object, and an optimizer may idle for long
        strays, ranks = channel.allgather(stray_gradients(self._optimizer)), list(range(self._job.size))
        if all(strays):
            evidence = (
                f"The optimizer stepped with no gradient on any of its {len(trained)} parameters, while a "
                f"{strays[ranks[0]]} that no optimizer holds has gradients."
            )
            cause = "Backward ran through another model than the optimizer's, so nothing is learning."
            advice = (
                "Build the optimizer from the model that computes the loss, after any copy, rebuild or sharding of it."
            )
            self._findings.append(
                finding(
                    self._job.topology,
                    "reduction",
                    "no_gradients",
                    self.steps + 1,
                    ranks,
                    list(trained),
                    evidence,
                    (cause, advice),
                )
            )

    def _inputs(self) -> Any:
        return [self._settings.inputs.get(id(module)) for model in self.holdings.models for module in model.modules()]

    def _audit(self, reduction_audit: ReductionAudit) -> None:
        gradient_capture, trained = self._settings.gradient_capture, self.holdings.trained()
        assert gradient_capture is not None
        reduction_audit.local, captured, passes, reduction_audit.seconds = gradient_capture.take(trained)
        gradient_capture.attach(nn.ModuleList(self.holdings.models), trained.values())  # any that were unfrozen since
        if self._job.size == 1 or not self.holdings.data_parallel:
            why = "there is one rank" if self._job.size == 1 else "the gradients are not averaged over all ranks"
            return self.checker.count_pass("reduction", (0, 0), why)
        reduced = [
            each for each in self.holdings.gradient_pieces() if each.name in captured and not self.checker.ignores(each)
        ]
        data = b"".join(digests_of(list(tensors_in(self._inputs()))))
        self._findings, warnings, compared = reduction_audit.verify(
            self.steps + 1, reduced, ExpectedScale(1, None, passes), data
        )
        self._spent = reduction_audit.seconds
        for warning in warnings:
            self._record.warn(warning)
        if not self._findings:
            self.checker.count_pass("reduction", compared, None if compared[0] else "no gradient was captured")

    def _nan_evidence(self) -> NanEvidence:
        assert self._reduction_audit is not None
        inputs = self._inputs()
        rows = next((len(each) for each in tensors_in(inputs) if each.dim()), 0)
        return NanEvidence(
            bad_inputs=non_finite_rows(inputs, rows), bad_gradients=self._reduction_audit.bad_gradients(), audited=True
        )
