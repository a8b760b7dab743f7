"""`--reference`: feeds the plain PyTorch reference on rank 0 with what the run did, and words what it finds."""

import statistics
from collections.abc import Callable

import psutil
import torch
from torch import Tensor

from hpcddp.checkpointing.state import optimizer_scalars
from hpcddp.checks.checker import Checker
from hpcddp.checks.reduction.diagnosis import world_size_factor
from hpcddp.checks.reference.plain import Gap, Outcome, Part, Reference
from hpcddp.checks.replicas.causes import finding, tensor_names
from hpcddp.data.batches import StepLoader
from hpcddp.engine.engine import Engine
from hpcddp.engine.evaluation import in_eval_mode
from hpcddp.errors import Finding, UsageError, counted, format_bytes
from hpcddp.launch.logs import log
from hpcddp.tensors.transfer import gather_whole
from hpcddp.training.metrics import clock
from hpcddp.training.run_plan import RunPlan

_COPIES = 9  # of the weights: the model, its start, three sets of gradients, the run's result, and optimizer state
_PASSES = 3  # the step itself and one pair of nudged ones
_MOST_SECONDS = 3600
_SPLIT_SAMPLES = 8


class ReferenceCheck:
    """Every rank must make each call; rank 0 does the arithmetic."""

    def __init__(self, run_plan: RunPlan, engine: Engine, checker: Checker) -> None:
        self._run_plan, self._engine, self._checker = run_plan, engine, checker
        self._strategy, self._job = engine._strategy, engine._strategy.job
        self.remaining = run_plan.options.reference
        self._reference: Reference  # on rank 0
        self._gradients: dict[str, Tensor] = {}
        self._active = False
        self._last_step: int | None = None
        self._by_rank, self._probing = self._job.channel.on_root(self._prepare)
        self._strategy.on_gradients.append(self._keep_gradients)
        checker.record.enable_check("reference")

    def _prepare(self) -> tuple[bool, bool]:
        """Whether to split the batch as the run does, and whether to switch random layers off."""
        run_plan, options, strategy = self._run_plan, self._run_plan.options, self._strategy
        weights = 4 * sum(torch.Size(shape).numel() for shape in strategy.names.shapes.values())
        free = psutil.virtual_memory().available
        if _COPIES * weights > free:
            raise UsageError(
                f"--reference needs about {format_bytes(_COPIES * weights)} on rank 0 for this model, and its node has "
                f"{format_bytes(free)} free. Run the same command once with the workload's size fields cut to about "
                f"1/{_COPIES * weights // free + 1} of the parameters, and then without --reference."
            )
        with self._job.progress.long("preparing the reference"), torch.random.fork_rng([]):
            model = run_plan.build_model()
            clip = (options.clip_norm, float(options.clip_norm_type))
            epsilon = strategy.backend.epsilon(options.precision)
            self._reference = Reference(
                model, run_plan.workload.loss, run_plan.build_optimizer(model), clip, options.precision, epsilon
            )
            tried = min(2, run_plan.global_batch_size)
            traits = self._reference.traits(
                Part(*StepLoader(run_plan.samples, options.seed, tried, 0, 1, 1).load(1)[0]), tried
            )
        stateful = traits.batch_statistics or traits.torch_random or run_plan.samples.collate_is_random
        same_draws = strategy.backend.on_host and strategy.reproducible and not options.compile
        probing = traits.other_random or (traits.torch_random and not same_draws)
        batch, parts = run_plan.global_batch_size, run_plan.split.data_size * run_plan.microbatches
        memory = _COPIES * weights + 2 * traits.bytes_per_sample * (batch / parts if stateful else batch)
        seconds = _PASSES * traits.seconds_per_sample * batch * self.remaining
        if memory > free or seconds > _MOST_SECONDS:
            fits = min(
                (free - _COPIES * weights) / (2 * traits.bytes_per_sample + 1),
                600 / (_PASSES * traits.seconds_per_sample),
            )
            smaller = max(parts, min(batch, int(fits)) // parts * parts)
            raise UsageError(
                f"--reference {self.remaining} would take about {clock(seconds)} and {format_bytes(memory)} on one CPU "
                f"process, whose node has {format_bytes(free)} free. Verify a smaller step first, with the same "
                f"command and --reference 1 --steps 1 --global-batch-size {smaller}; then drop --reference."
            )
        if seconds > 60:
            log.info(f"the reference will take about {clock(seconds)} and {format_bytes(memory)} on rank 0")
        return stateful, probing

    def _gather_gradients(self) -> dict[str, Tensor]:
        whole = gather_whole(self._job, self._strategy.gradient_pieces(), ("grads",))
        return {key.removeprefix("grads/"): gradient for key, gradient in whole.items()}

    def _keep_gradients(self) -> None:
        if self._active:
            self._gradients = self._gather_gradients()

    def step(self, forward_backward: Callable[[], None]) -> list[Finding]:
        """Take the engine's next step, and compare it."""
        job, strategy, step = self._job, self._strategy, self._engine.steps + 1
        start = gather_whole(job, strategy.pieces(gradients=False), ("weights", "buffers"))
        if self._last_step != step - 1:  # from step to step it keeps state of its own, which checks the run's
            state = gather_whole(job, strategy.pieces(gradients=False), ("optimizer",)), optimizer_scalars(strategy)
            if job.rank == 0:
                self._reference.load_optimizer(*state)
        self._last_step = step
        # Buffers that follow each rank's data, and that the forward pass may read, are equal only in a probe.
        probing = self._probing or bool(strategy.local_buffers - strategy.names.statistics)
        if probing:
            with in_eval_mode(strategy):
                forward_backward()
                strategy.rehearse()
            outcome = Outcome(self._engine.loss(), self._gather_gradients())
        self._active = True
        forward_backward()
        self._engine.step()
        self._active = False
        if not probing:
            outcome = Outcome(self._engine.loss(), self._gradients)
        weights = gather_whole(job, strategy.pieces(gradients=False), ("weights",))

        def judge() -> tuple[list[Finding], tuple[int, int]]:
            compared = (len(outcome.gradients), sum(each.nbytes for each in outcome.gradients.values()))
            with job.progress.long("the reference step"), self._reference.switched_off(probing):
                self._reference.load(start)
                return self._judge(step, outcome, weights), compared

        findings, compared = job.channel.on_root(judge)
        self.remaining -= 1
        self._gradients = {}
        if not findings:
            how = (
                "random layers were off for a probe step"
                if probing
                else "reproduced rank by rank"
                if self._by_rank
                else None
            )
            self._checker.count_pass("reference", compared, how)
        if not self.remaining and job.rank == 0:
            del self._reference
        return findings

    def _parts(self, step: int, by_rank: bool) -> list[Part]:
        run_plan = self._run_plan
        if not by_rank:
            return [
                Part(
                    *StepLoader(run_plan.samples, run_plan.options.seed, run_plan.global_batch_size, 0, 1, 1).load(
                        step
                    )[0]
                )
            ]
        return [
            Part(inputs, target, self._strategy.seed_of(index, rank, step), fresh=index == 0)
            for rank in range(run_plan.split.data_size)
            for index, (inputs, target) in enumerate(run_plan.steps_of(rank).load(step))
        ]

    def _judge(self, step: int, outcome: Outcome, weights: dict[str, Tensor]) -> list[Finding]:
        reference = self._reference
        if gaps := reference.compare(self._parts(step, self._by_rank), outcome):
            split_matches = not self._by_rank and not reference.compare(self._parts(step, True), outcome)
            return [self._finding(step, gaps, *self._gradient_cause(gaps, len(outcome.gradients), split_matches))]
        if gaps := self._split_gaps(step):
            return [self._finding(step, gaps, *self._gradient_cause(gaps, len(outcome.gradients), True))]
        if gaps := reference.compare_update(self._gradients, weights, self._run_plan.lr_factor(step)):
            cause = (
                "The gradients are right, and the update is not what a plain optimizer makes of them. The evidence "
                "is ambiguous: an optimizer that looks across parameters, as clipping inside step() does, sees only a "
                "shard under this strategy; or its learning rate or state is wrong."
            )
            return [
                self._finding(
                    step, gaps, "wrong_update", cause, "Clip with --clip-norm, and compare with --strategy ddp."
                )
            ]
        return []

    def _split_gaps(self, step: int) -> list[Gap]:
        """Following the run's split hides a loss that depends on it, so try a few samples whole and in two parts,
        with random layers and batch statistics off."""
        run_plan, reference = self._run_plan, self._reference
        if (
            not self._by_rank
            or run_plan.split.data_size * run_plan.microbatches == 1
            or run_plan.samples.collate_is_random
        ):
            return []
        size = min(run_plan.global_batch_size, _SPLIT_SAMPLES)
        whole, halves = (
            [
                Part(*batch)
                for batch in StepLoader(run_plan.samples, run_plan.options.seed, size, 0, 1, parts).load(step)
            ]
            for parts in (1, 2)
        )
        with reference.switched_off(True):
            traits = reference.traits(whole[0], size)
            if traits.batch_statistics or traits.torch_random or traits.other_random:  # eval mode left them on
                return []
            return reference.compare(whole, reference.compute(halves))

    def _gradient_cause(self, gaps: list[Gap], tensors: int, split_matches: bool) -> tuple[str, str, str]:
        gradients = [gap for gap in gaps if gap.name != "loss"]
        factors = [gap.factor for gap in gradients if gap.factor is not None]
        uniform = len(gradients) == len(factors) > tensors / 2 and max(factors) < 1.01 * min(factors)
        if split_matches and uniform and max(factors) < 0.9:
            cause = "The gradient shrinks with the number of parts that the batch is split into: loss() returns a sum."
            return "split_dependent_loss", cause, "Return the batch's mean from loss(), or (sum, count)."
        if split_matches:
            return (
                "split_dependent_loss",
                "The result depends on how the batch is split: the run computes a mean of means, or samples affect "
                "each other. Splitting the batch as the run does reproduces it.",
                "Where samples weigh unequally, as with padded tokens, return (sum, count) from loss().",
            )
        if uniform and (why := world_size_factor(statistics.median(factors), self._run_plan.split.data_size, 0.01)):
            return "world_size_factor", *why
        if (
            self._run_plan.options.clip_norm is not None
            and len(gradients) == len(gaps)
            and 2 * len(gradients) > tensors
        ):
            cause = (
                "The loss is right and most gradients are not, with clipping on: they were probably clipped by "
                "another norm than the global one."
            )
            return "wrong_clipping", cause, "Run again without --clip-norm; if that passes, the clipping is at fault."
        where = "backward" if len(gradients) == len(gaps) else "forward"
        cause = (
            f"The {where} pass computes something else than plain PyTorch does on the CPU. The evidence is ambiguous: "
            "a device kernel, the compiler, a hook, code that depends on the rank, or layers() that are not the "
            "model's forward."
        )
        return (
            "wrong_gradient",
            cause,
            "Start at the last layer listed. Compare with --backend cpu --strategy ddp, and without --compile.",
        )

    def _finding(self, step: int, gaps: list[Gap], code: str, cause: str, advice: str) -> Finding:
        worst = max(
            [gap for gap in gaps if gap.name != "loss"] or gaps, key=lambda gap: gap.error / (gap.tolerance or 1e-300)
        )
        what = (
            "the loss"
            if worst.name == "loss"
            else f"the {'gradient' if worst.name.startswith('grads/') else 'update'} of {worst.name.partition('/')[2]}"
        )
        scale = worst.norm or 1.0
        evidence = (
            f"Against one CPU process on the global batch, {what} is off by {worst.error / scale:.3g} of its size, "
            f"where rounding explains {worst.tolerance / scale:.2g}"
        )
        evidence += f"; it is {worst.factor:.4g} times the reference's." if worst.factor else "."
        names = tensor_names([gap.name for gap in gaps if gap.name != "loss"])
        evidence += (
            f" {counted(len(names), 'tensor')} in all{', and the loss' * any(gap.name == 'loss' for gap in gaps)}."
        )
        return finding(
            self._job.topology, "reference", code, step, list(range(self._job.size)), names, evidence, (cause, advice)
        )
