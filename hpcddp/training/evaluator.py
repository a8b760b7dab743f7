"""Evaluation during a run, and what depends on it: the averaged weights' metrics, the best step and the patience."""

from hpcddp.engine.engine import Engine
from hpcddp.engine.further_state import FurtherState
from hpcddp.engine.hooks import Hook
from hpcddp.errors import HpcddpError, UsageError
from hpcddp.tensors.placement import LocalTensor
from hpcddp.training.average import Average
from hpcddp.training.best import Best, unknown_metric
from hpcddp.training.held_out import measure
from hpcddp.training.own_methods import OwnMethods
from hpcddp.training.run_plan import RunPlan


def _check_monitor(run_plan: RunPlan) -> None:
    if run_plan.options.monitor is not None and run_plan.held_out is None:
        raise UsageError(
            f"--monitor needs held-out data, and {type(run_plan.workload).__name__} has none; add eval_dataset(), or "
            "drop the option."
        ).on_every_rank()


class _EvaluatedWeights(FurtherState, Hook):
    """A schedule-free optimizer evaluates other weights than it trains, so that step's checkpoint holds both."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pieces: list[LocalTensor] = []
        engine.further_state["evaluated"] = self
        engine.add_hook(self)

    def keep(self) -> None:
        self._pieces = [
            each.like("evaluated", each.name, each.host().clone()) for each in self._engine.tensors("weights")
        ]

    def before_step(self) -> None:
        self._pieces = []

    def tensors(self) -> list[LocalTensor]:
        return self._pieces


class Evaluator:
    """Every rank must make each call."""

    def __init__(self, engine: Engine, run_plan: RunPlan, own: OwnMethods, average: Average | None) -> None:
        self._engine, self._run_plan, self._own, self._average = engine, run_plan, own, average
        self.best = Best(run_plan.options)
        _check_monitor(run_plan)
        self.mistake: HpcddpError | None = None  # for the trainer to raise, once it has saved the steps so far
        switches = any(callable(getattr(each.optimizer.built, "eval", None)) for each in engine.update.steppers)
        self._evaluated = _EvaluatedWeights(engine) if switches else None

    def is_due(self, step: int) -> bool:
        """Whether --eval-every asks for this step."""
        every = self._run_plan.options.eval_every
        return bool(every and step % every == 0)

    def evaluate(self) -> dict[str, float]:
        """Call inside `engine.final_weights()`."""
        engine, best = self._engine, self.best
        averaged: dict[str, float] = {}
        if self._average is not None:  # first, so that it meets nothing that the model has cached of its own weights
            with self._average.applied():
                averaged = measure(engine, self._run_plan)
        evaluation = _with_averaged(measure(engine, self._run_plan), averaged)
        if self._evaluated is not None:
            self._evaluated.keep()
        if best.name not in evaluation:
            self.mistake = unknown_metric(best.name, list(evaluation))
        elif self.is_due(engine.steps):
            best.observe(engine.steps, evaluation[best.name])
            self._own.on_evaluation(evaluation[best.name])
        return evaluation


def _with_averaged(evaluation: dict[str, float], averaged: dict[str, float]) -> dict[str, float]:
    renamed = {f"ema_{name}": value for name, value in averaged.items() if name != "samples"}
    if taken := sorted(renamed.keys() & evaluation.keys()):
        raise UsageError(
            f"a metric is called {taken[0]!r}, which --ema reports itself; give it another name."
        ).on_every_rank()
    return evaluation | renamed
