"""`evaluate`: the held-out metrics and the outputs of saved weights. Nothing in their run's folder changes."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcddp.checks.stalls import watching
from hpcddp.config.options import DEFAULT_STALL_TIMEOUT, Options
from hpcddp.config.settings import EngineConfig
from hpcddp.errors import UsageError, counted
from hpcddp.launch.early_exit import refusing_early_exit
from hpcddp.launch.job import Job
from hpcddp.launch.logs import log
from hpcddp.planning.choices import layout_words
from hpcddp.record import Record
from hpcddp.training.resume import keep_held_out
from hpcddp.training.saved_run import SavedRun
from hpcddp.workloads.defaults import with_defaults
from hpcddp.workloads.loading import warn_of_misnamed_methods
from hpcddp.world import World, choose_backend, importing, open_world

if TYPE_CHECKING:
    from hpcddp.engine.engine import Engine


@dataclass(frozen=True)
class Request:
    """Which weights to evaluate, and where their outputs go."""

    run: Path
    best: bool
    ema: bool
    predictions: Path | None


def evaluate_run(
    job: Job, first_options: Options, request: Request, complete: Callable[[SavedRun], tuple[Options, Any]]
) -> dict[str, float]:
    """Every rank must call it, inside `job.guard()`. `complete` gives the final options and the workload."""
    together = job.channel.together
    with refusing_early_exit(job), open_world(job, choose_backend(job, first_options), first_options) as world:
        with importing():
            from hpcddp.compat import import_compiler
            from hpcddp.training.base_model import announce_source
            from hpcddp.training.predictions import refuse_taken
            from hpcddp.training.warm_start import find_source

            import_compiler()
        if request.predictions is not None:
            job.channel.on_root(partial(refuse_taken, request.predictions))
        source = find_source(job, request.run, request.best, request.ema)
        run = job.channel.on_root(lambda: SavedRun.of(source))
        with importing():
            options, workload = together(lambda: complete(run))
        warn_of_misnamed_methods(type(workload))
        announce_source(job, workload, source, exact=True)
        # With a length given, nothing is refused for want of one. No step is taken.
        options = with_defaults(replace(options, steps=1), workload, not job.channel.any(not world.backend.has_bf16()))
        keep_held_out(workload, run.checkpoint, run.options.get("holdout"))
        if callable(prepare := getattr(workload, "prepare", None)):
            job.progress.mark("prepare()")
            together(lambda: prepare() if world.local_rank == 0 else None)
        timeout = DEFAULT_STALL_TIMEOUT if options.stall_timeout is None else options.stall_timeout
        with watching(Record(job, world.backend.name, options.strategy), timeout):
            return _evaluate(world, options, workload, run, request)


def _evaluate(world: World, options: Options, workload: Any, run: SavedRun, request: Request) -> dict[str, float]:
    from hpcddp.training.base_model import compares_with_start
    from hpcddp.training.held_out import describe, measure
    from hpcddp.training.predictions import Predictions
    from hpcddp.training.run_plan import make_run_plan
    from hpcddp.training.unseen_rows import check_unseen
    from hpcddp.training.warm_start import load_exactly

    job, source = world.job, run.source
    config = job.channel.together(lambda: EngineConfig.from_options(options))
    job.channel.together(lambda: config.mesh(job.size))
    run_plan = make_run_plan(job, world.backend.choice, options, workload, config, None)
    if run_plan.held_out is None:
        raise UsageError(
            f"{type(workload).__name__} has no held-out data to evaluate; give it eval_dataset(), or the options with "
            "which it has some."
        ).on_every_rank()
    job.channel.on_root(lambda: check_unseen(run, run_plan))
    load = partial(load_exactly, source=source, ema=request.ema, workload=workload)
    if compares_with_start(workload):
        from hpcddp.training.starting_pass import StartingPass

        run_plan = replace(run_plan, options=replace(options, init_from=run.options.get("init_from")))
        engine = run_plan.build_engine(world)
        StartingPass(engine, run_plan, source.parents[:2], None).run(steps=0, has_trained=True)
        load(engine.parallel)
    else:
        engine = run_plan.build_engine(world, load)
    if run_plan.method("state_dict"):
        _load_workload_state(engine, workload, run)
    weights = f"{'the averaged weights of ' * request.ema}{source}"
    log.info(f"evaluating {weights} on {counted(job.size, 'rank')}, {' '.join(layout_words(config)[1:])}")
    with ExitStack() as stack:
        predictions = None
        if request.predictions is not None:
            by_record = run_plan.method("hpcddp_record_scores")
            predictions = Predictions(engine.parallel, request.predictions, by_record() if by_record else None)
            stack.enter_context(predictions)
        evaluation = measure(engine, run_plan, predictions)
        log.info(f"held out: {describe(evaluation, run_plan, digits=8)}")
        if predictions is not None:
            predictions.publish(weights, evaluation)
            log.info(f"predictions: {request.predictions}")
    return evaluation


def _load_workload_state(engine: "Engine", workload: Any, run: SavedRun) -> None:
    """The loss may depend on it, and only a checkpoint holds it."""
    from hpcddp.checkpointing.checkpoints import named
    from hpcddp.checkpointing.further import restore_further
    from hpcddp.checkpointing.state import layout_key
    from hpcddp.storage.dcp import Reader
    from hpcddp.storage.weights import open_weights
    from hpcddp.training.own_methods import WorkloadState

    def step_of_weights() -> int | None:
        with open_weights(run.source) as saved:
            return saved.step

    job, checkpoint = engine.parallel.job, run.checkpoint
    if checkpoint is None or checkpoint.manifest["step"] != job.channel.on_root(step_of_weights):
        log.warning(f"no checkpoint holds the workload's state for {run.source}, so load_state_dict() is not called.")
        return
    if checkpoint.path != run.source:
        named(job, checkpoint.path)
    engine.further_state["workload"] = WorkloadState(workload, engine)
    reader = job.channel.together(lambda: Reader(checkpoint.path))
    same_layout = checkpoint.manifest["layout"] == layout_key(engine)
    restore_further(engine, reader, reader.tensors(), checkpoint.manifest, same_layout)
