"""Which form of the reference check a run gets."""

from hpcddp.checks.base import Check
from hpcddp.checks.engine_subject import EngineSubject
from hpcddp.checks.own_step.check import OwnStepReference, needs_own_reference
from hpcddp.checks.reference.check import ReferenceCheck
from hpcddp.checks.reference.judge import TrainingSpec
from hpcddp.checks.reference.modules.check import ModuleCheck
from hpcddp.checks.reference.modules.comparison import ModuleComparison
from hpcddp.checks.reference.one_process import OneProcess
from hpcddp.checks.reference.sizing import TooLarge
from hpcddp.config.settings import CheckConfig
from hpcddp.data.batches import IndexedDataset
from hpcddp.engine.engine import Engine
from hpcddp.errors import UsageError
from hpcddp.launch.logs import log
from hpcddp.training.run_plan import RunPlan


def runs_unasked(run_plan: RunPlan, engine: Engine) -> bool:
    """On an accelerator, a new run compares its modules once. Hooks cannot see into a compiled model."""
    options = run_plan.options
    wanted = options.reference is None and options.compare_params and engine.parallel.backend.name != "cpu"
    return wanted and not (engine.steps or options.compile or run_plan.method("train_step"))


def _comparison(run_plan: RunPlan, engine: Engine, one_process: OneProcess) -> ModuleComparison:
    return ModuleComparison(engine, run_plan.build_model, run_plan.workload, one_process)


def trace_reference(run_plan: RunPlan, engine: Engine) -> None:
    """After a first step whose graphs are being extracted, trace the pass that would follow it."""
    _comparison(run_plan, engine, OneProcess(run_plan.workload)).trace()


def reference_checks(run_plan: RunPlan, subject: EngineSubject, config: CheckConfig) -> list[Check]:
    """Whole steps where one process can repeat them, and else module by module. Every rank must call it."""
    options = run_plan.options
    if not (options.reference or runs_unasked(run_plan, subject.engine)):
        return []
    one_process = OneProcess(run_plan.workload)
    modules = ModuleCheck(subject, config, _comparison(run_plan, subject.engine, one_process), bool(options.reference))
    if not options.reference:
        return [modules]
    if not isinstance(run_plan.samples, IndexedDataset):
        _refuse_train_step(run_plan, "one process cannot repeat the steps of a stream")
        log.info("one process cannot repeat the steps of a stream, so --reference compares module by module")
        return [modules]
    spec = TrainingSpec(
        options=options,
        build_model=run_plan.build_model,
        build_optimizer=run_plan.build_optimizer,
        loss=getattr(run_plan.workload, "loss", None),  # type: ignore[arg-type]  # a train_step needs none
        lr_factor=run_plan.lr_factor if options.warmup_steps or options.schedule != "constant" else None,
        samples=run_plan.samples,
        global_batch_size=run_plan.global_batch_size,
        data_size=subject.engine.data_size,
        microbatches=run_plan.microbatches,
    )
    try:
        if needs_own_reference(subject.engine):
            return [OwnStepReference(subject, config, spec, run_plan.workload, one_process)]
        return [ReferenceCheck(subject, config, spec, one_process, modules.with_module)]
    except TooLarge as reason:
        _refuse_train_step(run_plan, "a whole step of this model does not fit in one process")
        log.warning(str(reason))
        return [modules]


def _refuse_train_step(run_plan: RunPlan, why: str) -> None:
    if run_plan.method("train_step"):
        raise UsageError(
            f"--reference compares a workload's own train_step only as a whole, and {why}; verify a small model on a "
            "dataset(), and then drop --reference."
        ).on_every_rank()
