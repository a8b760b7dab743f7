"""From options to a running trainer. What can be refused is refused before any device opens."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from hpcddp.backends import routing
from hpcddp.backends.choice import BackendChoice, check_supported
from hpcddp.backends.environment import export_model_type, extracting_graphs
from hpcddp.checks.stalls import watching
from hpcddp.config.options import DEFAULT_STALL_TIMEOUT, STARTING_OPTIONS, Options, parse_ranges
from hpcddp.config.settings import EngineConfig
from hpcddp.errors import UsageError
from hpcddp.launch import signals
from hpcddp.launch.early_exit import refusing_early_exit
from hpcddp.launch.job import Job
from hpcddp.launch.logs import log
from hpcddp.planning.choices import fixed_config, layout_of
from hpcddp.record import Record
from hpcddp.storage.manifest import is_of_train
from hpcddp.training import continuation, resume
from hpcddp.workloads.defaults import with_defaults
from hpcddp.workloads.loading import warn_of_misnamed_methods
from hpcddp.world import choose_backend, importing, open_world


def train(
    job: Job,
    options: Options,
    load_workload: Callable[[], Any],
    listener: Callable[[dict[str, Any]], None] | None = None,
    complete_options: Callable[[], Options] | None = None,
) -> Record:
    """Every rank must call it, inside `job.guard()`. `listener` gets each line of metrics, on every rank.

    `complete_options` gives the final options as soon as the environment allows it to import the workload.
    """
    with refusing_early_exit(job):
        choice = choose_backend(job, options)
        if complete_options is not None:
            with importing():
                first, options = options, job.channel.together(complete_options)
            if job.channel.any(any(getattr(first, name) != getattr(options, name) for name in STARTING_OPTIONS)):
                choice = choose_backend(job, options)  # --config was not what it seemed, or not on every node
        return _train(job, choice, options, load_workload, listener)


def _train(
    job: Job,
    choice: BackendChoice,
    options: Options,
    load_workload: Callable[[], Any],
    listener: Callable[[dict[str, Any]], None] | None,
) -> Record:
    together = job.channel.together

    def plan(options: Options) -> EngineConfig:
        config = fixed_config(options) if options.strategy == "auto" else EngineConfig.from_options(options)
        check_supported(choice, job.size, config, audit=options.audit, precompile=options.precompile)
        if (
            options.profile not in (None, "all")
            and max(each[-1] for each in parse_ranges("--profile", options.profile, 0)) >= job.size
        ):
            raise UsageError(
                f"--profile {options.profile} names a rank that this job lacks; use 0 to {job.size - 1}, or all."
            )
        mesh = config.mesh(job.size, job.rank)
        if options.strategy != "auto":  # which may yet add to the layout, and takes none that cannot be routed
            routing.check_mesh(choice, job.topology, mesh)
        return config

    together(lambda: plan(options))  # and again once the workload has filled in its defaults
    record = Record(job, choice.name, options.strategy)
    extracting = choice.on_neuron and extracting_graphs()
    if not extracting:
        record.claim(
            options.out, resume.continues_in_place(options), "add --resume to continue it, or give another --out"
        )
    with open_world(job, choice, options) as world:
        with importing():
            from hpcddp.compat import import_compiler
            from hpcddp.parallel.fp8_layers import check_fp8
            from hpcddp.training import precompile
            from hpcddp.training.checkpoint_policy import can_checkpoint
            from hpcddp.training.own_methods import check_schedule_options
            from hpcddp.training.run_plan import check_optimizer_options, make_run_plan, method
            from hpcddp.training.trainer import Trainer
            from hpcddp.training.warm_start import WarmStart

            import_compiler()
            workload = together(load_workload)
        warn_of_misnamed_methods(type(workload))
        export_model_type(choice, workload)
        together(lambda: check_optimizer_options(options, workload))
        together(lambda: check_schedule_options(options, workload))
        if options.precompile:
            together(precompile.check_compiler)
        checkpoints = not extracting and can_checkpoint(record, options)
        start = None if extracting else resume.find_start(record, options)
        earlier = resume.earlier_options(record, options, start)
        has_bf16 = not job.channel.any(not world.backend.has_bf16())
        options = with_defaults(options, workload, has_bf16, earlier, choice.name)
        if options.precision == "fp8":  # now, before a long download
            check_fp8(world.backend)
        config, batch = together(lambda: plan(options)), None
        if start is not None:
            if options.init_from is None and is_of_train(start.manifest):  # a resume need not name it again
                options = replace(options, init_from=start.manifest["extra"]["train"]["options"].get("init_from"))
            batch = together(lambda: resume.saved_batch_size(start, options, workload, config.mesh(job.size).data_size))
        folder = record.folder
        if job.channel.on_root(lambda: folder and continuation.check_folder(folder, options, workload, start)):
            log.info(f"this command has finished already, and its result stays: {record.shown_path / 'model.h5'}")
            return _finish(job, record, 0)
        if start is None and resume.wants_resume(options) and not extracting:
            log.info(f"{record.shown_path} has no checkpoint yet, so the run starts at step 1")
        warm_start = None
        if options.init_from is not None and start is None and not extracting:
            warm_start = WarmStart(job, options.init_from, workload)
        if prepare := method(workload, "prepare"):
            job.progress.mark("prepare()")
            together(lambda: prepare() if world.local_rank == 0 else None)
        with watching(record, DEFAULT_STALL_TIMEOUT if options.stall_timeout is None else options.stall_timeout):
            choose = None
            if options.strategy == "auto":
                from hpcddp.training.auto_layout import choose_layout

                choose = partial(choose_layout, world, options, workload, start)
            run_plan = make_run_plan(job, choice, options, workload, config, batch, choose)
            record.set_strategy(run_plan.config.strategy)
            if verdict := getattr(workload, "hpcddp_data_verdict", None):
                record.settle_check("data", *verdict)
            if extracting:
                precompile.extract_graphs(world, run_plan)
            else:
                if start is not None:
                    resume.check_data(job, start, run_plan)
                job.channel.on_root(
                    lambda: continuation.check_last_step(folder, options, run_plan.last_step) if folder else None
                )
                trainer = Trainer(world, record, run_plan, start, checkpoints, listener, warm_start)
                if choose is not None:
                    job.channel.on_root(lambda: folder.note("layout", **layout_of(run_plan.config)) if folder else None)
                status = trainer.run()
    if extracting:
        if options.precompile:
            precompile.compile_graphs(job)
        status = 0
    return _finish(job, record, status)


def _finish(job: Job, record: Record, status: int) -> Record:
    signals.requested.clear()
    record.finish(status)
    job.channel.barrier()
    return record
