"""Which form of the reference check a run gets."""

import math
from functools import partial

from torch import nn

from hpcddp.checkpointing.checkpoints import Checkpoint
from hpcddp.checks.base import Check
from hpcddp.checks.engine_subject import EngineSubject
from hpcddp.checks.reference.check import NotCompared, ReferenceCheck
from hpcddp.checks.reference.modules.check import ModuleCheck
from hpcddp.checks.reference.modules.comparison import ModuleComparison
from hpcddp.checks.reference.one_process import OneProcess
from hpcddp.checks.reference.plain_engine import CannotFollow
from hpcddp.checks.reference.sizing import TooLarge, check_cheap_weights
from hpcddp.checks.reference.spec import TrainingSpec
from hpcddp.checks.reference.surroundings import Surroundings
from hpcddp.config.settings import CheckConfig
from hpcddp.data.batches import IndexedDataset
from hpcddp.engine.engine import Engine
from hpcddp.engine.router_loss import judge
from hpcddp.errors import UsageError
from hpcddp.launch.logs import log
from hpcddp.parallel.forward_pass import ForwardPass
from hpcddp.parallel.fp8_layers import imitate_fp8
from hpcddp.planning.choices import layout_of
from hpcddp.training.resume import saved_layout
from hpcddp.training.run_plan import RunPlan

_STREAM = "one process cannot repeat the steps of a stream"


def runs_unasked(run_plan: RunPlan, engine: Engine) -> bool:
    """On an accelerator, a new run compares its modules once."""
    options = run_plan.options
    wanted = options.reference is None and options.compare_params and engine.parallel.backend.name != "cpu"
    return wanted and not (engine.steps or engine.parallel.compiled_whole or run_plan.method("train_step"))


def _is_split(engine: Engine) -> bool:
    """Whether the layout cuts up more than the batch, or cuts up the batch under a train_step of the user's."""
    config, mesh = engine.parallel.config, engine.parallel.mesh
    if mesh.size > 1 and (config.strategy != "ddp" or mesh.data_size < mesh.size):
        return True
    shared_batch = mesh.data_size * (config.microbatches or 1) > 1
    return config.activation_checkpointing or (engine.parallel.own_step and shared_batch)


def _has_new_split(run_plan: RunPlan, engine: Engine, start: Checkpoint | None) -> bool:
    """A run that goes on under the layout of its checkpoint has had its first step."""
    model = engine.parallel
    before = saved_layout(start, model.mesh.size, model.backend.name) if start and engine.steps else None
    return _is_split(engine) and before != layout_of(run_plan.config)


def _one_process(run_plan: RunPlan, engine: Engine) -> OneProcess:
    data = [run_plan.samples.dataset] if isinstance(run_plan.samples, IndexedDataset) else []
    return OneProcess(Surroundings(engine, run_plan.workload, data))


def _comparison(run_plan: RunPlan, engine: Engine, one_process: OneProcess) -> ModuleComparison:
    return ModuleComparison(engine, run_plan.build_model, run_plan.workload, one_process)


def trace_reference(run_plan: RunPlan, engine: Engine) -> None:
    """After a first step whose graphs are being extracted, trace the pass that would follow it."""
    _comparison(run_plan, engine, _one_process(run_plan, engine)).trace()


def reference_checks(
    run_plan: RunPlan, subject: EngineSubject, config: CheckConfig, start: Checkpoint | None
) -> list[Check]:
    """Whole steps where one process can repeat them, and else module by module. Every rank must call it."""
    options, engine = run_plan.options, subject.engine
    asked, one_process, modules = bool(options.reference), None, None
    if (asked and not run_plan.method("train_step")) or runs_unasked(run_plan, engine):
        one_process = _one_process(run_plan, engine)
        modules = ModuleCheck(subject, config, _comparison(run_plan, engine, one_process), asked)
    if not (asked or (options.reference is None and config.enabled and _has_new_split(run_plan, engine, start))):
        return [] if modules is None else [modules]
    try:
        if asked and not isinstance(run_plan.samples, IndexedDataset):
            _refuse_train_step(run_plan, _STREAM)
            log.info(f"{_STREAM}, so --reference compares module by module")
        spec = _spec(run_plan, engine)
        return [ReferenceCheck(subject, config, spec, one_process or _one_process(run_plan, engine), modules)]
    except TooLarge as reason:
        _refuse_train_step(run_plan, "a whole step of this model does not fit in one process")
        log.warning(str(reason))
        return [modules or NotCompared(subject, config, reason)]
    except CannotFollow as reason:
        if not asked:
            log.info(f"the first step will not be compared with one process's, as {reason}")
        return [modules or NotCompared(subject, config, reason)]


def _spec(run_plan: RunPlan, engine: Engine) -> TrainingSpec:
    options, model = run_plan.options, engine.parallel
    if not isinstance(run_plan.samples, IndexedDataset):
        raise CannotFollow(_STREAM)
    if not options.reference:
        check_cheap_weights(sum(map(math.prod, model.index.shapes.values())))
        if options.ignore_tensors:
            raise CannotFollow("--ignore-tensors says that the ranks have tensors of their own")
    loss = run_plan.method("loss")
    return TrainingSpec(
        options=options,
        build_model=partial(_plain_model, run_plan, model.forward_pass, model.precision.fp8),
        build_optimizer=run_plan.build_optimizer,
        loss=partial(judge, loss) if model.forward_pass.amendment else loss,
        train_step=run_plan.method("train_step"),
        lr_factor=run_plan.lr_factor if options.warmup_steps or options.schedule != "constant" else None,
        samples=run_plan.samples,
        global_batch_size=run_plan.global_batch_size,
        data_size=engine.data_size,
        microbatches=run_plan.microbatches,
        epsilon=model.backend.epsilon(options.precision),
        same_draws=model.backend.on_host and model.mesh.data_size == model.mesh.size and not options.compile,
    )


def _plain_model(run_plan: RunPlan, forward_pass: ForwardPass, fp8: bool) -> nn.Module:
    model = run_plan.build_plain_model()
    if fp8:
        imitate_fp8(model)
    if forward_pass.amendment is not None:
        forward_pass.amendment(ForwardPass(model), model)
    return model


def _refuse_train_step(run_plan: RunPlan, why: str) -> None:
    if run_plan.method("train_step"):
        raise UsageError(
            f"--reference compares a workload's own train_step only as a whole, and {why}; verify a small model on a "
            "dataset(), and then drop --reference."
        ).on_every_rank()
