"""The training loop."""

import math
import time
from contextlib import closing
from dataclasses import asdict

from hpcddp.checkpointing.checkpoints import Checkpoint
from hpcddp.checks.engine_subject import EngineSubject
from hpcddp.checks.monitor import Monitor
from hpcddp.checks.reference.check import ReferenceCheck
from hpcddp.checks.reference.judge import TrainingSpec
from hpcddp.checks.reference.plain import has_batch_statistics
from hpcddp.compat import Dropout
from hpcddp.config.options import parse_patterns, parse_ranges
from hpcddp.config.settings import CheckConfig
from hpcddp.data.batches import Batch, seed_generators
from hpcddp.errors import EXIT_STOPPED, ParityError, counted
from hpcddp.launch.logs import log
from hpcddp.planning.choices import layout_words
from hpcddp.record import Record
from hpcddp.runs.folder import recorded_environment
from hpcddp.training.base_model import base_model_of
from hpcddp.training.checkpoint_policy import CheckpointPolicy
from hpcddp.training.continuation import go_back_to
from hpcddp.training.metrics import Listener, MetricsLogger
from hpcddp.training.profiling import Profiler
from hpcddp.training.resume import describe_for_checkpoints
from hpcddp.training.run_plan import RunPlan
from hpcddp.workloads.loading import field_values
from hpcddp.world import World


class Trainer:
    def __init__(
        self,
        world: World,
        record: Record,
        run_plan: RunPlan,
        start: Checkpoint | None,
        checkpoints: bool,
        listener: Listener | None,
    ) -> None:
        self.record, self.run_plan, self.options, self.job = record, run_plan, run_plan.options, world.job
        options = self.options
        self.engine, self.device = run_plan.build_engine(world), world.device
        self.engine.parallel.ignored += parse_patterns(options.ignore_tensors)
        self.engine.tensors("extra_state")  # what no file can hold is refused now, and not at the end
        self.steps = run_plan.open_batches(self.engine)
        if start is not None:
            start.load(self.engine, keep_lr=True)
        self.skipped = parse_ranges("--skip-steps", options.skip_steps)
        self.monitor = self._build_monitor()
        self.engine.add_hook(self.monitor)
        run = describe_for_checkpoints(record, run_plan, start)
        self.checkpoint_policy = CheckpointPolicy(record, options, self.engine, self.monitor, checkpoints, run)
        self._open_record(start)
        self._announce(world, start)
        self.metrics_logger = MetricsLogger(record, run_plan, self.engine, listener)
        self.profiler = None
        if options.profile is not None and record.path is not None:
            steps = range(self.engine.steps + 1, run_plan.last_step + 1)
            self.profiler = Profiler(self.job, options.profile, record.path / "profile", steps)

    def _build_monitor(self) -> Monitor:
        run_plan, options = self.run_plan, self.options
        config = CheckConfig.from_options(options)
        base = base_model_of(self.job, run_plan.workload)
        subject = EngineSubject(self.engine, config.audit, lambda step: self.steps.indices(step).tolist(), base)
        if config.enabled:
            subject.note_buffers()
        more_checks = []
        if options.reference:
            scheduled = options.warmup_steps or options.schedule != "constant"
            spec = TrainingSpec(
                options=options,
                build_model=run_plan.build_model,
                build_optimizer=run_plan.build_optimizer,
                loss=run_plan.workload.loss,
                lr_factor=run_plan.lr_factor if scheduled else None,
                samples=run_plan.samples,
                global_batch_size=run_plan.global_batch_size,
                data_size=self.engine.data_size,
                microbatches=run_plan.microbatches,
            )
            more_checks.append(ReferenceCheck(subject, config, spec))
        return Monitor(self.record, subject, config, more_checks, self._snapshot_facts())

    def run(self) -> int:
        """Train to the last step or a stop request, and return the exit status."""
        if self.monitor.enabled:
            self.monitor.check_start()
        if self.options.on_mismatch == "rollback" and self.record.result.checkpoint is None:
            self.checkpoint_policy.save()  # somewhere to go back to
        with closing(self.metrics_logger):
            while True:
                try:
                    finished = self.train()
                    break
                except ParityError as error:
                    self.checkpoint_policy.roll_back(error)
        self.checkpoint_policy.close()
        self._conclude(finished)
        return 0 if finished else EXIT_STOPPED

    def train(self) -> bool:
        """The steps from where the engine stands. Returns whether it reached the last."""
        options, engine, last = self.options, self.engine, self.run_plan.last_step
        wanted = (step for step in range(engine.steps + 1, last + 1) if not self._skips(step))
        final = next((step for step in range(last, engine.steps, -1) if not self._skips(step)), None)
        eval_loss = None
        with closing(self.steps.stream(wanted, options.workers, pin=self.device.type == "cuda")) as batches:
            for step in range(engine.steps + 1, last + 1):
                if self._skips(step):
                    if not self._skips(step + 1) or step == last:
                        log.info(f"skipped up to step {step}, as --skip-steps asks")
                    engine.skip()
                    continue
                began = time.perf_counter()
                save, stop = self.checkpoint_policy.should_save_or_stop(step)
                self.job.progress.mark("loading data", step)
                microbatches = next(batches, None)
                if microbatches is None:  # a stream's --epochs were over before this command
                    final = None
                    break
                if self.steps.exhausted:
                    final = step
                self.take_step(microbatches, check=save or stop or step == final or self.checkpoint_policy.replaying)
                self.metrics_logger.count(time.perf_counter() - began)

                evaluation = None
                if self.run_plan.held_out and (
                    step == final or (options.eval_every and step % options.eval_every == 0)
                ):
                    evaluation = engine.evaluate(
                        self.run_plan.evaluation_batches(engine.data_rank), self.run_plan.method("metrics")
                    )
                if evaluation or step == final or step % options.log_interval == 0:
                    self.metrics_logger.log(evaluation)
                eval_loss = evaluation["loss"] if evaluation else None
                if step != final and save:
                    self.checkpoint_policy.save(eval_loss, overlap=not stop)
                if step != final and stop:
                    return False
                if self.steps.exhausted:
                    break
        self._write_results(trained=final is not None, eval_loss=eval_loss)
        return True

    def take_step(self, microbatches: list[Batch], check: bool) -> None:
        """One update, which is checked if `check` says so or the monitor finds it due."""
        engine, step = self.engine, self.engine.steps + 1
        if self.profiler:
            self.profiler.before_step(step)
        self.monitor.prepare_step(forced=check)
        # For layers that draw from Python's or NumPy's generator; the engine seeds torch's.
        seed_generators(self.options.seed, "step", step, engine.data_rank)
        engine.forward_backward_parts(microbatches)
        engine.step()
        if self.monitor.agreed_at == step:
            self.checkpoint_policy.on_step_verified()
        if self.profiler:
            self.profiler.after_step(step)

    def _skips(self, step: int) -> bool:
        return any(step in span for span in self.skipped)

    def _write_results(self, trained: bool, eval_loss: float | None) -> None:
        """The checkpoint comes last, so a run that resumes from it finds everything else written."""
        self.record.set_steps(self.engine.steps)
        self.monitor.finish(snapshot=trained)
        if self.checkpoint_policy.enabled and trained:
            self.checkpoint_policy.save(eval_loss)

    def _snapshot_facts(self) -> dict[str, object]:
        model, run_plan = self.engine.model, self.run_plan
        rates = [getattr(module, "p" if isinstance(module, Dropout) else "dropout", 0) for module in model.modules()]
        return {
            "seed": self.options.seed,
            "global_batch_size": run_plan.global_batch_size,
            "data_ranks": run_plan.mesh.data_size,
            "microbatches": run_plan.microbatches,
            "precision": self.options.precision,
            "batch_sensitive": has_batch_statistics(model)
            or any(isinstance(rate, float) and rate > 0 for rate in rates),
            "environment": {
                name: value for name, value in recorded_environment().items() if "ROUNDING" in name or "BF16" in name
            },
        }

    def _open_record(self, start: Checkpoint | None) -> None:
        record, options, step = self.record, self.options, self.engine.steps
        assert record.path is not None
        record.set_start(step, None if start is None else str(start.path), self.skipped)
        if start is not None and start.path.parent == record.path / "checkpoints":
            record.set_checkpoint(step)
        self.job.channel.on_root(lambda: go_back_to(record.folder, start) if record.folder else None)
        chosen = (
            start is not None
            and options.resume_from is not None
            and start.path.name == options.resume_from.rstrip("/").rpartition("/")[2]
        )
        details = {
            "step": step,
            "resume_from": str(start.path) if start and chosen else None,
            "skip_steps": options.skip_steps,
        }
        record.start("train", asdict(options), field_values(self.run_plan.workload), **details)

    def _announce(self, world: World, start: Checkpoint | None) -> None:
        job, run_plan, model = self.job, self.run_plan, self.engine.parallel
        backend, count = model.backend, sum(map(math.prod, model.index.shapes.values()))
        transport = f" over {'MPI' if backend.transport == 'mpi4py' else backend.transport}" if world.size > 1 else ""
        log.info(
            f"hpcddp: {counted(world.size, 'rank')} on {counted(len(job.topology.nodes), 'node')}, {backend.name} "
            f"backend{transport} ({backend.choice.reason})"
        )
        layout = " ".join(layout_words(run_plan.config)[1:])
        length = "until the stream ends" if run_plan.open_ended else counted(run_plan.last_step, "step")
        log.info(
            f"{self.options.workload}: {count:,} parameters, {layout}, global batch "
            f"{run_plan.global_batch_size}, {length}, in {self.record.shown_path}"
        )
        if start is not None:
            log.info(f"resumed from {start.path}")
        if self.options.workers > job.topology.cpu_share:
            log.warning(
                f"{counted(self.options.workers, 'loader worker')} per rank share {job.topology.cpu_share:g} CPUs "
                "with it; "
                "use mpirun --bind-to none, or srun --cpus-per-task with --cpu-bind=none, or fewer --workers."
            )

    def _conclude(self, finished: bool) -> None:
        record, result = self.record, self.record.result
        if finished and self.options.cleanup and record.folder is not None and not result.transient:
            record.folder.remove_snapshots()
        record.show_checks()
        interval = self.monitor.interval
        if interval.measured:
            often = "step" if interval.steps == 1 else f"{interval.steps:,} steps"
            log.info(f"checking every {often} keeps the checks under 2% of the time")
        if finished:
            log.info(f"done: {record.shown_path / 'model.h5'}")
        elif result.checkpoint == result.steps:
            log.info(f"stopped on request after step {result.steps}; to go on, add --resume --out {record.shown_path}")
        else:
            log.warning(f"stopped on request after step {result.steps}, with no checkpoint of it.")
