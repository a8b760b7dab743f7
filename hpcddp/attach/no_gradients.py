"""Finding an optimizer that holds another model than the one that computes the loss."""

from hpcddp.attach.discovery import stray_gradients
from hpcddp.attach.subject import ScriptSubject
from hpcddp.checks.base import Check, CheckOutcome
from hpcddp.checks.reduction.check import ReductionCheck
from hpcddp.config.settings import CheckConfig
from hpcddp.errors import Finding


class NoGradientsCheck(Check):
    """It reports as the reduction check, though it needs no audit."""

    name = ReductionCheck.name
    claim = None
    in_budget = False
    subject: ScriptSubject

    def __init__(self, subject: ScriptSubject, config: CheckConfig) -> None:
        super().__init__(subject, config)
        self._had_gradients = False
        self._next_search = 1
        self._findings: list[Finding] = []

    def on_gradients(self, step: int) -> None:
        if self._had_gradients:
            return
        job, held = self.subject.job, self.subject.held
        trained = held.trained()
        self._had_gradients = job.channel.any(any(parameter.grad is not None for parameter in trained.values()))
        if self._had_gradients or step < self._next_search:
            return
        self._next_search = 2 * step  # a search reads every object, and an optimizer may idle for long
        strays = job.channel.allgather(stray_gradients())
        if all(strays):
            evidence = (
                f"The optimizer stepped with no gradient on any of its {len(trained)} parameters, while a "
                f"{strays[0]} that no optimizer holds has gradients."
            )
            cause = "Backward ran through another model than the optimizer's, so nothing is learning."
            advice = (
                "Build the optimizer from the model that computes the loss, after any copy, rebuild or sharding of it."
            )
            self._findings = [
                self.finding("no_gradients", step, range(job.size), list(trained), evidence, cause, advice)
            ]

    def after_step(self, step: int) -> CheckOutcome:
        return CheckOutcome(self._findings)
