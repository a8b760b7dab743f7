"""The training loop."""

import time
from contextlib import ExitStack, closing

from hpcddp.checkpointing.checkpoints import Checkpoint
from hpcddp.checks.engine_subject import EngineSubject
from hpcddp.checks.monitor import Monitor
from hpcddp.checks.replay.check import replay_checks
from hpcddp.checks.snapshot.files import header
from hpcddp.config.options import parse_patterns, parse_ranges
from hpcddp.config.settings import CheckConfig
from hpcddp.data.batches import Batch, seed_generators
from hpcddp.errors import EXIT_STOPPED, ParityError
from hpcddp.launch.logs import log
from hpcddp.record import Record
from hpcddp.runs.folder import AVERAGED_MODEL
from hpcddp.training import reporting
from hpcddp.training.average import start_average
from hpcddp.training.base_model import base_model_of, compares_with_start
from hpcddp.training.checkpoint_policy import CheckpointPolicy
from hpcddp.training.evaluator import Evaluator
from hpcddp.training.metrics import Listener, MetricsLogger
from hpcddp.training.own_methods import OwnMethods
from hpcddp.training.profiling import Profiler
from hpcddp.training.reference import reference_checks
from hpcddp.training.resume import describe_for_checkpoints
from hpcddp.training.run_plan import RunPlan
from hpcddp.training.warm_start import WarmStart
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
        warm_start: WarmStart | None,
    ) -> None:
        self.record, self.run_plan, self.options, self.job = record, run_plan, run_plan.options, world.job
        options = self.options
        self.engine, self.device = run_plan.build_engine(world, warm_start), world.device
        self.engine.parallel.ignored += parse_patterns(options.ignore_tensors)
        self.engine.tensors("extra_state")  # what no file can hold is refused now, and not at the end
        self.steps = run_plan.open_batches(self.engine)
        self.own = OwnMethods(run_plan, self.engine)
        self.average = start_average(self.engine, run_plan)
        self.evaluator = Evaluator(self.engine, run_plan, self.own, self.average)
        self.best = self.evaluator.best
        self._resumed = start is not None
        if start is not None:
            self._ready = self._read_with_starting_model(start)  # before the checkpoint replaces that model
            start.load(self.engine, keep_lr=True)
            self.best.load(start.manifest)
        self.skipped = parse_ranges("--skip-steps", options.skip_steps)
        self.facts = reporting.snapshot_facts(run_plan, self.engine)
        self.monitor = self._build_monitor(start)
        self.engine.add_hook(self.monitor)
        run = describe_for_checkpoints(record, run_plan, start)
        self.checkpoint_policy = CheckpointPolicy(
            record, options, self.engine, self.monitor, self.best, checkpoints, run
        )
        record.set_kernels(self.engine.parallel.kernels())
        reporting.open_record(record, run_plan, self.engine.steps, start)
        reporting.announce(record, run_plan, self.engine, start)
        if warm_start is not None and record.folder is not None:
            record.folder.note("init_from", source=str(warm_start.source), **vars(warm_start.fit))
        self.metrics_logger = MetricsLogger(record, run_plan, self.engine, self.own, listener)
        self.profiler = None
        if options.profile is not None and record.path is not None:
            steps = range(self.engine.steps + 1, run_plan.last_step + 1)
            self.profiler = Profiler(self.job, options.profile, record.path / "profile", steps)

    def _build_monitor(self, start: Checkpoint | None) -> Monitor:
        run_plan, options = self.run_plan, self.options
        config = CheckConfig.from_options(options)
        base = base_model_of(self.engine.parallel, run_plan.workload)
        subject = EngineSubject(self.engine, config.audit, lambda step: self.steps.indices(step).tolist(), base)
        if config.enabled:
            subject.note_buffers()
        replay = replay_checks(subject, config, run_plan.workload)
        more_checks = [*replay, *reference_checks(run_plan, subject, config, start)]
        return Monitor(self.record, subject, config, more_checks, self.facts)

    def _read_with_starting_model(self, start: Checkpoint | None) -> bool:
        """Where the objective needs that. False if a stop request has ended it."""
        if not compares_with_start(self.run_plan.workload):
            return True
        from hpcddp.training.starting_pass import StartingPass

        own = self.record.path
        sources = [*([own] if own else []), *([start.path.parent.parent] if start else [])]
        reading = StartingPass(self.engine, self.run_plan, sources, own)
        return reading.run(self.run_plan.last_step, has_trained=start is not None)

    def run(self) -> int:
        """Train to the last step, the end of the patience or a stop request, and return the exit status."""
        if not (self._ready if self._resumed else self._read_with_starting_model(None)):
            self.metrics_logger.close()
            self.checkpoint_policy.close()
            log.info(f"stopped on request; to go on, add --resume --out {self.record.shown_path}")
            return EXIT_STOPPED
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
        if self.evaluator.mistake is not None:
            raise self.evaluator.mistake
        if finished and self.options.cleanup and self.record.folder is not None and not self.record.result.transient:
            self.record.folder.remove_snapshots()
        reporting.conclude(self.record, self.run_plan, self.monitor.interval, self.best, finished)
        return 0 if finished else EXIT_STOPPED

    def train(self) -> bool:
        """The steps from where the engine stands. Returns whether the run has finished."""
        options, engine, policy = self.options, self.engine, self.checkpoint_policy
        last = engine.steps if self.best.out_of_patience else self.run_plan.last_step
        wanted = (step for step in range(engine.steps + 1, last + 1) if not self._skips(step))
        final = next((step for step in range(last, engine.steps, -1) if not self._skips(step)), None)
        evaluation = None
        batches = self.steps.stream(wanted, options.workers, pin=self.device.type == "cuda")
        # The last evaluation and model.h5 share one switch to the final weights, since switching back may round.
        with closing(batches), ExitStack() as final_weights:
            for step in range(engine.steps + 1, last + 1):
                if self._skips(step):
                    if not self._skips(step + 1) or step == last:
                        log.info(f"skipped up to step {step}, as --skip-steps asks")
                    engine.skip()
                    continue
                began = time.perf_counter()
                save, stop = policy.should_save_or_stop(step)
                self.job.progress.mark("loading data", step)
                microbatches = next(batches, None)
                if microbatches is None:  # a stream's --epochs were over before this command
                    final = None
                    break
                final = step if self.steps.exhausted else final
                evaluate = self.run_plan.held_out is not None and (step == final or self.evaluator.is_due(step))
                # What is evaluated may turn out to be kept, so it is checked too.
                self.take_step(microbatches, check=save or stop or evaluate or step == final or policy.replaying)
                self.metrics_logger.count(time.perf_counter() - began)

                evaluation = None
                if evaluate:
                    final_weights.enter_context(engine.final_weights())
                    evaluation = self.evaluator.evaluate()
                if evaluate or step == final or step % options.log_interval == 0:
                    self.metrics_logger.log(evaluation)
                if self.best.out_of_patience or self.steps.exhausted:
                    break
                if step == final:
                    continue  # any steps that are left are skipped

                final_weights.close()
                stop = stop or self.evaluator.mistake is not None
                if policy.enabled and (save or stop or self.best.step == step):
                    policy.save(evaluation, overlap=not stop)
                if stop:
                    return False
            self._write_models()
        if final is not None:
            self.monitor.save_last_snapshot()
            if policy.enabled:  # last, so that a run that resumes from it finds everything else written
                policy.save(evaluation)
        return True

    def take_step(self, microbatches: list[Batch], check: bool) -> None:
        """One update, which is checked if `check` says so or the monitor finds it due."""
        engine, step = self.engine, self.engine.steps + 1
        if self.profiler:
            self.profiler.before_step(step)
        self.monitor.prepare_step(forced=check)
        # For layers that draw from Python's or NumPy's generator; the engine seeds torch's.
        seed_generators(self.options.seed, "step", step, engine.data_rank)
        self.own.take_step(microbatches)
        if (kernels := engine.parallel.kernels()) != self.record.result.kernels:  # the compiler is tried, or dropped
            self.record.set_kernels(kernels)
        if self.own.after_step() and self.monitor.agreed_at == step:
            self.monitor.check_now(gradients=False)  # on_step may have changed what is about to be saved
        if self.average is not None:
            self.average.update()
        if self.monitor.agreed_at == step:
            self.checkpoint_policy.on_step_verified()
        if self.profiler:
            self.profiler.after_step(step)

    def _skips(self, step: int) -> bool:
        return any(step in span for span in self.skipped)

    def _write_models(self) -> None:
        """model.h5 comes last, since it marks the run as finished."""
        record, step = self.record, self.engine.steps
        record.set_steps(step)
        if self.average is not None and record.path is not None:
            self.average.write(record.path / AVERAGED_MODEL, self.monitor.subject, header(record, step, self.facts))
        self.monitor.finish(snapshot=False)
