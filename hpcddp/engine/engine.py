"""The training step, the same for every layout and backend."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from hpcddp.engine.batch import StepBatch, cut_batch
from hpcddp.engine.evaluation import Metrics, evaluate
from hpcddp.engine.further_state import FurtherState
from hpcddp.engine.hooks import Hook
from hpcddp.engine.modes import first_replicas_statistics, module_in_eval_mode
from hpcddp.engine.passes import Passes, derive_seed
from hpcddp.engine.update import Update
from hpcddp.errors import UsageError
from hpcddp.parallel.apply import Split
from hpcddp.parallel.extra_state import extra_state
from hpcddp.tensors.gradient_hooks import GradientHooks
from hpcddp.tensors.nested import batch_rows
from hpcddp.tensors.placement import LocalTensor, settings_tensor


class Engine:
    """A model that `hpcddp.parallelize` has split. Every rank must call each method, in the same order.

    Give each data rank its own part of the global batch. Ranks that share a `data_rank`, as the stages of one
    pipeline do, all take the same batch. docs/library.md lists the members that are public API.
    """

    def __init__(
        self, split: Split, loss: Callable[[Any, Any], Any], schedule: Callable[[int], float] | None, seed: int
    ) -> None:
        self.model: nn.Module = split.model.module
        self.optimizer: Optimizer = split.optimizer.optimizer
        self.data_rank: int = split.model.mesh.data_rank
        self.data_size: int = split.model.mesh.data_size
        self.steps = 0
        self.parallel, self.seed = split.model, seed
        self.passes, self.update = Passes(split, loss), Update(split, schedule)
        self.batch = StepBatch(split.model.backend)  # of the current or last step
        self.mid_step = False  # there are gradients that no step has reduced yet
        self.compute_seconds = 0.0
        self.further_state: dict[str, FurtherState] = {}  # for checkpoints
        self._loss = loss
        self._last_totals: Tensor | None = None
        self._hooks: OrderedDict[int, Hook] = OrderedDict()
        vars(self.optimizer)["hpcddp_engine"] = self  # lets watch(world, engine.model, engine.optimizer) find it
        split.model.backend.end_step()

    def forward_backward(self, inputs: Any, target: Any) -> None:
        """Add a batch's gradient, in as many microbatches as were asked for. Calls accumulate until `step`."""
        model, rows = self.parallel, batch_rows(inputs, target)
        if rows == 0:
            raise UsageError("this batch is empty; give every data rank at least one sample at every step.")
        wanted = model.config.microbatch_count(model.mesh.size)
        count = min(rows, wanted)
        if model.config.strategy == "fsdp" and wanted > 1:  # each forward pass needs every rank
            count = min(model.channel.allgather(count))
        self.forward_backward_parts(cut_batch((inputs, target), count))

    def forward_backward_parts(self, microbatches: Sequence[tuple[Any, Any]]) -> None:
        """`forward_backward` for a batch cut into `(inputs, target)` pairs: under fsdp, as many on each rank."""
        began = time.perf_counter()
        if not self.mid_step:
            self.mid_step, self.batch = True, StepBatch(self.parallel.backend)
            self.update.clear_gradients()
            self._call_hooks("before_step")
            self.update.begin()
        self.parallel.job.progress.mark("forward and backward", self.steps + 1)
        first = len(self.batch.microbatches)
        self.batch.microbatches += microbatches
        self.passes.train(self.batch, range(first, len(self.batch.microbatches)), self.seed_of)
        self.compute_seconds += time.perf_counter() - began

    def step(self) -> None:
        """Reduce the gradients to those of the global batch's mean loss, clip them and update the weights."""
        backend = self.parallel.backend
        self._reduce()
        self.parallel.job.progress.mark("optimizer step")
        if not backend.lazy:
            self._call_hooks("on_gradients")  # an optimizer may change them in place
        self.update.step_optimizer(self.steps + 1, derive_seed(self.seed, self.steps + 1, "optimizer"))
        backend.end_step()
        if backend.lazy:
            self._call_hooks("on_gradients")
        self.steps += 1
        self._call_hooks("after_step")

    def skip(self) -> None:
        """Count a step without taking it, which moves the schedule on."""
        self.steps += 1

    def loss(self) -> float:
        """The last step's mean loss over the global batch. It waits for the device, but not for other ranks."""
        if self._last_totals is None:
            raise UsageError("there is no loss yet; call forward_backward() and step() first.")
        total, count = self._last_totals.cpu().tolist()
        return float(total / (count or 1))

    def grad_norm(self) -> float:
        """The last step's global gradient norm, before clipping."""
        if self.update.norm is None and not self.batch.reduced:
            raise UsageError("the gradients are reduced only by step(); call grad_norm() after that.")
        return float(self.update.gradient_norm().cpu())

    def evaluate(self, batches: Iterable[tuple[Any, Any]], metrics: Metrics | None = None) -> dict[str, float]:
        """`loss`, `samples` and each metric's mean over all data ranks' batches, the same on every rank.

        Ranks may have different numbers of batches, or none. `metrics(output, target)` gives a dict in which each
        value is the batch's mean, or `(sum, count)`.
        """
        if metrics is not None and not callable(metrics):
            raise UsageError("`metrics` is one function; write lambda output, target: {'name': mean, ...}.")
        with nullcontext() if self.mid_step else self.final_weights(), self.eval_mode():
            scores = evaluate(self.parallel, self.passes.predict, self._loss, batches, metrics)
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
            "grads": update.sync.gradients,
            "buffers": model.buffers,
            "optimizer": update.optimizer.state_tensors,
            "settings": lambda: [settings_tensor(self.optimizer, model.everyone)],
        }
        wanted = kinds or list(sources)
        sources["extra_state"] = lambda: model.channel.together(lambda: extra_state(model))
        return [piece for kind in wanted for piece in sources[kind]()]

    def hook_local_gradients(self, seen: Callable[[str, Tensor], None]) -> GradientHooks:
        """Call `seen(name, gradient)` with each gradient of a microbatch's summed loss, before the reduction."""

        def unscaled(name: str, parameter: Tensor, gradient: Tensor) -> None:
            divisor = self.passes.scale.divisor
            seen(name, gradient if divisor == 1 else gradient * divisor)

        return self.parallel.hook_gradients(unscaled)

    def compute_gradients(self) -> None:
        """Reduce and clip as `step` would, but update nothing and call no hook."""
        self._reduce()
        self.parallel.backend.end_step()

    def seed_of(self, microbatch: int, data_rank: int | None = None, step: int | None = None) -> int:
        """Seeding every microbatch afresh makes a resumed run exact without any device's generator state."""
        data_rank = self.data_rank if data_rank is None else data_rank
        return derive_seed(self.seed, step or self.steps + 1, data_rank, microbatch)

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
        with self.update.optimizer_mode.evaluating(has_state=self.steps > 0):
            yield

    def _reduce(self) -> None:
        if not self.mid_step:
            raise UsageError("step() has no gradients to apply; call forward_backward() first.")
        self.mid_step = False
        self.parallel.job.progress.mark("reducing gradients")
        self.update.reduce_and_clip(self.batch, self.passes.scale)
        self._last_totals = self.batch.totals

    def _call_hooks(self, event: str) -> None:
        for hook in list(self._hooks.values()):
            getattr(hook, event)()
