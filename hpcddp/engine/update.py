"""From each rank's summed gradients to updated weights."""

from collections.abc import Callable
from contextlib import nullcontext

from torch import Tensor

from hpcddp.compat import step_hooks
from hpcddp.engine.batch import StepBatch
from hpcddp.engine.clipping import global_norm
from hpcddp.engine.learning_rates import LearningRates
from hpcddp.engine.modes import OptimizerMode
from hpcddp.engine.user_hooks import LossScale, ParameterHooks
from hpcddp.engine.written_weights import WrittenWeights
from hpcddp.mesh import DATA
from hpcddp.parallel.apply import Split
from hpcddp.parallel.optimizer import is_torch_class
from hpcddp.parallel.optimizer_scope import OptimizerScope
from hpcddp.parallel.sparse import SparseGradients


class Update:
    """Every rank must make each call."""

    def __init__(self, split: Split, schedule: Callable[[int], float] | None) -> None:
        model, optimizer = split.model, split.optimizer
        self._model, self._pipeline, self.sync, self.optimizer = model, split.pipeline, split.sync, optimizer
        self._tensor = split.tensor
        self.rates = LearningRates(optimizer.optimizer, optimizer.built, schedule)
        self.optimizer_mode = OptimizerMode(optimizer)
        self.written = WrittenWeights(model)
        self.norm: Tensor | None = None  # of the last reduced gradients, once it has been asked for
        self._hooks = ParameterHooks(model, split.sync)
        self._sparse = SparseGradients(model, optimizer.built)
        self._scope = OptimizerScope(optimizer)
        self._losses = model.backend.group(model.mesh, *DATA, "stage")  # tensor ranks all have the same loss
        self._replicated = split.sync.whole_gradients and model.mesh.data_size == model.mesh.size

    def clear_gradients(self) -> None:
        for parameter in self._model.parameters.values():
            parameter.grad = None

    def begin(self) -> None:
        """Call before a step's first forward pass."""
        self.optimizer_mode.start_training()
        if self._tensor is not None:
            self._tensor.begin_step()
        self._hooks.defer()
        self._sparse.begin()
        self.written.begin()

    def reduce_and_clip(self, batch: StepBatch, scale: LossScale) -> None:
        """Leave the gradients of the global batch's mean loss, as one process would hand them to its optimizer."""
        limit, backend = self._model.config.clip_norm, self._model.backend
        self.written.check()
        if self._pipeline is not None:
            self._pipeline.guard.check()
        batch.totals = batch.local_totals.clone()
        self._losses.all_reduce([batch.totals])
        count = batch.count()
        scale.check(count)
        self.sync.reduce(count if scale.divisor == 1 else count / scale.divisor)
        self._sparse.restore()
        self._hooks.run()
        batch.hooked, batch.reduced, self.norm = self._hooks.hooked, True, None
        # Later, the user's optimizer code may have changed the gradients, and XLA would need a second graph.
        if limit is not None or backend.lazy or self._has_user_code():
            self.gradient_norm()
        if limit is not None:
            batch.clip_factor = (limit / (self.gradient_norm() + 1e-6)).clamp(max=1.0)
            if not backend.on_host or batch.clip_factor.item() != 1:
                self.sync.scale(batch.clip_factor)

    def gradient_norm(self) -> Tensor:
        """The norm of the reduced gradients, before clipping."""
        if self.norm is None:
            self.norm = global_norm(self._model, self.sync.gradients(), self._replicated)
        return self.norm

    def step_optimizer(self, step: int, seed: int) -> None:
        """`seed` is the same on every rank, so that an optimizer that adds noise keeps the replicas equal."""
        self.rates.before_update(step)
        with self._scope.step(), self._model.backend.seeded(seed) if self._has_user_code() else nullcontext():
            self.optimizer.step()

    def _has_user_code(self) -> bool:
        return not is_torch_class(self.optimizer.built) or any(step_hooks(self.optimizer.optimizer))
