"""The training step, the same for every layout and backend."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from hpcddp.engine.batch import Batch, Loss, StepBatch, cut_batch
from hpcddp.engine.evaluation import Metrics, OnOutputs, evaluate
from hpcddp.engine.further_state import FurtherState
from hpcddp.engine.hooks import Hook
from hpcddp.engine.logged import StepLog
from hpcddp.engine.modes import first_replicas_statistics, module_in_eval_mode
from hpcddp.engine.own_step import OwnStep, TrainStep
from hpcddp.engine.passes import Passes, derive_seed
from hpcddp.engine.update import Update
from hpcddp.errors import ParityError, UsageError
from hpcddp.parallel.apply import Split
from hpcddp.parallel.extra_state import extra_state
from hpcddp.tensors.gradient_hooks import GradientHooks
from hpcddp.tensors.nested import batch_rows
from hpcddp.tensors.placement import LocalTensor


class Engine:
    """A model that `hpcddp.parallelize` has split. Every rank must call each method, in the same order.

    Give each data rank its own part of the global batch. Ranks that share a `data_rank`, as the stages of one
    pipeline do, all take the same batch. `data_size` is the number of parts, `steps` counts the steps taken, and
    `model`, `optimizer` and the named `optimizers` are this rank's. The public methods are those in docs/api.md.
    """

    def __init__(
        self,
        split: Split,
        loss: Loss | None,
        schedule: Callable[[int], float] | None,
        seed: int,
        train_step: TrainStep | None = None,
    ) -> None:
        self.model: nn.Module = split.model.module
        self.optimizer: Optimizer = split.optimizers[0].optimizer
        self.optimizers: dict[str, Optimizer] = {each.name: each.optimizer for each in split.optimizers}
        self.data_rank: int = split.model.mesh.data_rank
        self.data_size: int = split.model.mesh.data_size
        self.steps = 0
        self.parallel, self.seed = split.model, seed
        self.passes, self.update = Passes(split, loss), Update(split, schedule)
        self.data_ranks = self.passes.data_ranks
        self.batch = StepBatch(split.model.backend)  # of the current or last update
        self.mid_step = False  # there are gradients that no step has reduced yet
        self.compute_seconds = 0.0
        self.further_state: dict[str, FurtherState] = {}  # for checkpoints
        self._train_step, self.own_step = train_step, OwnStep(split, self.passes)
        self._log = self._last_log = StepLog()
        self._last_totals: Tensor | None = None
        self._hooks: OrderedDict[int, Hook] = OrderedDict()
        for optimizer in self.optimizers.values():
            vars(optimizer)["hpcddp_engine"] = self  # lets watch(world, engine.model, engine.optimizer) find it
        split.model.backend.end_step()

    def forward_backward(self, inputs: Any, target: Any, *, loss: Loss | None = None) -> None:
        """Add a batch's gradient, in as many microbatches as were asked for. Calls accumulate until `step`.

        `loss` takes the place of the engine's own for this update. A batch that holds a Python list with a value for
        each sample cannot be cut into microbatches.
        """
        model, rows = self.parallel, batch_rows(inputs, target)
        if rows == 0:
            raise UsageError("this batch is empty; give every data rank at least one sample at every step.")
        wanted = model.config.microbatch_count(model.mesh.size)
        count = min(rows, wanted)
        if model.config.strategy == "fsdp" and wanted > 1:  # each forward pass needs every rank
            count = min(model.channel.allgather(count))
        cut = partial(cut_batch, (inputs, target), count)
        # Only some ranks' batches may be refused. All ranks make an update's first call, and so can refuse together.
        self.forward_backward_parts(
            model.channel.together(cut) if wanted > 1 and not self.mid_step else cut(), loss=loss
        )

    def forward_backward_parts(
        self, microbatches: Sequence[Batch], *, loss: Loss | None = None, final: bool = False
    ) -> None:
        """`forward_backward` for a batch cut into `(inputs, target)` pairs: under fsdp, as many on each rank.

        `final` promises that `step` comes next and nothing reads `grad` before it, so the reduction may begin early.
        """
        with self.own_step.engines_turn():
            began = self._open_batch(loss, by_hand=False)
            first = len(self.batch.microbatches)
            self.batch.microbatches += microbatches
            self.passes.train(self.batch, range(first, len(self.batch.microbatches)), self.seed_of, final)
        self.compute_seconds += time.perf_counter() - began

    def backward(self, loss: Any, *, retain_graph: bool = False) -> None:
        """Inside a `train_step`, this is `loss.backward()` on the global batch: several calls add up their losses.

        `loss` is what a loss function would give for this rank's batch: its mean, `(sum, count)` or a dict.
        """
        rows = self.own_step.batch_for_backward()
        with self.own_step.engines_turn():
            began = self._open_batch(None, by_hand=True)
            self.batch.microbatches = [rows]
            self.passes.backward_by_hand(self.batch, loss, retain_graph)
        self.compute_seconds += time.perf_counter() - began

    def step(self, name: str | None = None) -> None:
        """Reduce the gradients to those of the global batch's mean loss, clip them and update the weights.

        `name` picks one of several optimizers. Another may follow it on the same gradients; the next
        `forward_backward` clears them all.
        """
        backend, update = self.parallel.backend, self.update
        with self.own_step.engines_turn():
            chosen = update.named(name)
            if self.mid_step or not self.batch.can_step(chosen[0].name if name else None):
                self._reduce()
            else:
                self.own_step.check_gradients(chosen[0].members())
                self._begin_update()
                self.batch.hooked = self.batch.hooked | (update.members or set())
            update.clip(self.batch, chosen)
            self.batch.stepping = name
            self.batch.stepped += [stepper.name for stepper in chosen]
            self.parallel.job.progress.mark("optimizer step")
            if not backend.lazy:
                self._call_hooks("on_gradients")  # an optimizer may change them in place
            for stepper in chosen:
                repeat = [len(self._log.updates)] if self._log.updates else []
                stepper.step(self.steps + 1, derive_seed(self.seed, self.steps + 1, "optimizer", *repeat))
            self._log.add(name, self.batch, update.norm, chosen[0].rates.used)
            backend.end_step()
            if backend.lazy:
                self._call_hooks("on_gradients")
        if self.own_step.batch is None:
            self._end_step()
        else:  # the optimizer may have seeded the device alike on all ranks
            backend.reseed(derive_seed(self.seed_of(0), "after", len(self._log.updates)))

    def train_step(self, batch: Batch) -> None:
        """One step on this rank's `(inputs, target)`, by the `train_step` that was given, however many its updates."""
        if self.own_step.batch is not None or self.mid_step:
            raise UsageError("train_step() was called in the middle of a step; call it only between steps.")
        if self._train_step is None:
            self.forward_backward(*batch)
            self.step()
            return
        batch = self.parallel.backend.to_device(batch)
        self.batch = StepBatch(self.parallel.backend)
        self.update.clear_gradients()
        self._begin_update()
        self.update.begin()
        self.parallel.job.progress.mark("train_step()", self.steps + 1)
        with self.own_step.running(batch, derive_seed(self.seed_of(0), "train_step")):
            returned = self._train_step(self, batch)
        if self.mid_step or not self._log.updates:
            raise UsageError(
                "train_step ended without an engine.step() after its last gradients, which would be lost. To train on "
                "more samples at once, raise --global-batch-size and --microbatches."
            )
        if isinstance(returned, Mapping):
            self._log.add_returned(returned, batch_rows(*batch))
        self.parallel.backend.end_step()
        self._end_step()

    def skip(self) -> None:
        """Count a step without taking it, which moves the schedule on."""
        self.update.move_schedulers()
        self.steps += 1

    def loss(self) -> float:
        """The last update's mean loss over the global batch. It waits for the device, but not for other ranks."""
        if self._last_totals is None:
            raise UsageError("there is no loss yet; call forward_backward() and step() first.")
        total, count = self._last_totals.cpu().tolist()
        for part in self.parallel.recomputed:
            part.check_runs_agreed()
        return float(total / (count or 1))

    def metrics(self) -> dict[str, float]:
        """What else the last step measured over the global batch: a dict loss's other values, those that `train_step`
        returned, and for each `step(name)` "NAME/loss", "NAME/grad_norm" and "NAME/lr"."""
        return self._last_log.means(self.parallel)

    def grad_norm(self) -> float:
        """The last step's global gradient norm, before clipping."""
        if self.update.norm is None and not self.batch.reduced:
            raise UsageError("the gradients are reduced only by step(); call grad_norm() after that.")
        return float(self.update.gradient_norm().cpu())

    def evaluate(
        self, batches: Iterable[Batch], metrics: Metrics | None = None, *, on_outputs: OnOutputs | None = None
    ) -> dict[str, float]:
        """`loss`, `samples` and each metric's mean over all data ranks' batches, the same on every rank.

        Ranks may have different numbers of batches, or none. `metrics(output, target)` gives a dict in which each
        value is the batch's mean, or `(sum, count)`. `on_outputs` is for hpcddp itself.
        """
        if metrics is not None and not callable(metrics):
            raise UsageError("`metrics` is one function; write lambda output, target: {'name': mean, ...}.")
        weights = nullcontext() if self.mid_step else self.final_weights()
        with self.own_step.engines_turn(), weights, self.eval_mode(), self.passes.evaluating() as loss:
            scores = evaluate(self.parallel, self.passes.predict, loss, batches, metrics, on_outputs)
            self.update.written.merge_rows()
        return scores

    def add_hook(self, hook: Hook) -> RemovableHandle:
        """Call the hook's methods at every step, after those of earlier hooks, until the handle removes it."""
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    # For hpcddp's own checks and checkpoints.

    def tensors(self, *kinds: str) -> list[LocalTensor]:
        """What this rank holds of these kinds, or else of weights, grads, buffers, optimizer and settings.

        Only for the kind extra_state must every rank call it.
        """
        model, update = self.parallel, self.update
        sources: dict[str, Callable[[], Iterable[LocalTensor]]] = {
            "weights": model.weights,
            "grads": update.gradients,
            "buffers": model.buffers,
            "optimizer": lambda: [piece for each in update.steppers for piece in each.optimizer.state_tensors()],
            "settings": lambda: [each.optimizer.settings() for each in update.steppers],
        }
        wanted = kinds or list(sources)
        sources["extra_state"] = lambda: model.channel.together(lambda: extra_state(model))
        return [piece for kind in wanted for piece in sources[kind]()]

    def hook_local_gradients(self, seen: Callable[[str, Tensor], None]) -> GradientHooks:
        """Call `seen(name, gradient)` with each gradient of a microbatch's summed loss, before the reduction."""

        def unscaled(name: str, parameter: Tensor, gradient: Tensor) -> None:
            divisor = 1 if self.batch.by_hand else self.passes.scale.divisor
            seen(name, gradient if divisor == 1 else gradient * divisor)

        return self.parallel.hook_gradients(unscaled)

    def compute_gradients(self) -> None:
        """Reduce and clip as `step` would, but update nothing and call no hook."""
        self._reduce()
        self.update.clip(self.batch, self.update.steppers)
        self.parallel.backend.end_step()

    def seed_of(self, microbatch: int, data_rank: int | None = None, step: int | None = None) -> int:
        """Seeding every microbatch afresh makes a resumed run exact without any device's generator state."""
        data_rank = self.data_rank if data_rank is None else data_rank
        return derive_seed(self.seed, step or self.steps + 1, data_rank, self.batch.earlier + microbatch)

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """The model in eval mode, with the same running statistics on every replica."""
        with first_replicas_statistics(self.parallel), module_in_eval_mode(self.model):
            self.passes.probing = True
            try:
                yield
            finally:
                self.passes.probing = False

    @contextmanager
    def final_weights(self) -> Iterator[None]:
        """The weights to evaluate and to keep, which under a schedule-free optimizer are not those that train."""
        with self.update.evaluating(has_state=self.steps > 0):
            yield

    def _open_batch(self, loss: Loss | None, by_hand: bool) -> float:
        """Get ready for more gradients, and give the time."""
        if self.mid_step:
            self.own_step.check_gradients()
            self.batch.check_continues(loss, by_hand)
        else:
            self._begin_batch(StepBatch(self.parallel.backend, loss, by_hand))
        self.parallel.job.progress.mark("forward and backward", self.steps + 1)
        return time.perf_counter()

    def _begin_batch(self, batch: StepBatch) -> None:
        inside = self.own_step.batch is not None
        if inside:  # the checks of the update before need its batch and gradients
            self._begin_update()
            batch.earlier = self.batch.earlier + len(self.batch.microbatches)
        self.mid_step, self.batch = True, batch
        self.update.clear_gradients()
        if not inside:
            self._begin_update()
        self.update.begin()

    def _begin_update(self) -> None:
        if self.own_step.batch is None:
            self._log = StepLog()
            self._call_hooks("before_step")
        elif self._log.updates:
            try:
                self._call_hooks("between_updates")
            except ParityError:
                self.steps += 1  # as after any other failed check, the step of the finding is the last one taken
                raise

    def _reduce(self) -> None:
        if not self.mid_step:
            inside = ", or engine.backward(loss) in place of loss.backward()," * (self.own_step.batch is not None)
            raise UsageError(f"step() has no gradients to apply; call forward_backward(){inside} first.")
        self.own_step.check_gradients()
        self.mid_step = False
        self.parallel.job.progress.mark("reducing gradients")
        self.update.reduce(self.batch, self.passes.scale)
        self._last_totals = self.batch.totals

    def _end_step(self) -> None:
        self._last_log = self._log
        self.update.move_schedulers()
        self.steps += 1
        self._call_hooks("after_step")

    def _call_hooks(self, event: str) -> None:
        for hook in list(self._hooks.values()):
            getattr(hook, event)()
