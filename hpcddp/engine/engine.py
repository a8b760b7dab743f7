"""The one interface to every strategy and backend."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hpcddp.engine.evaluation import Metrics, evaluate
from hpcddp.errors import UsageError, counted
from hpcddp.parallel.base import Strategy
from hpcddp.tensors.nested import batch_rows, share, take_rows, tensors_in


class Engine:
    """A model that `hpcddp.parallelize` has split. Every rank must call each method, in the same order.

    Give each data rank its own part of the global batch. The stages of one pipeline share a `data_rank`, and all
    take the same batch.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.model: nn.Module = strategy.model
        self.optimizer: Optimizer = strategy.optimizer
        self.data_rank: int = strategy.data_rank
        self.data_size: int = strategy.data_size
        vars(self.optimizer)["_hpcddp_engine"] = self  # lets watch(world, engine.model, engine.optimizer) find it

    @property
    def steps(self) -> int:
        """Steps taken so far."""
        return self._strategy.steps

    def forward_backward(self, inputs: Any, target: Any) -> None:
        """Add a batch's gradient, in as many microbatches as were asked for. Calls accumulate until `step`."""
        rows = batch_rows(inputs, target)
        split = self._strategy.plan.split
        count = min(rows, split.microbatches)
        if rows == 0:
            raise UsageError("this batch is empty; give every data rank at least one sample at every step.")
        if split.strategy == "fsdp" and split.microbatches > 1:  # each forward pass needs every rank
            count = min(self._strategy.channel.allgather(count))
        if count == 1:
            return self.forward_backward_parts([(inputs, target)])
        if odd := [each for each in tensors_in((inputs, target)) if each.dim() and each.shape[0] != rows]:
            raise UsageError(
                f"a batch of {counted(rows, 'sample')} holds a tensor of shape {tuple(odd[0].shape)}, so it cannot be "
                "cut along the first dimension; cut it yourself and call forward_backward_parts."
            )
        spans = [share(rows, count, index) for index in range(count)]
        self.forward_backward_parts([take_rows((inputs, target), rows, slice(each.start, each.stop)) for each in spans])

    def forward_backward_parts(self, microbatches: Sequence[tuple[Any, Any]]) -> None:
        """`forward_backward` for a batch cut into `(inputs, target)` pairs: under fsdp, as many on each rank."""
        self._strategy.accumulate(microbatches)

    def step(self) -> None:
        """Reduce the gradients to those of the global batch's mean loss, clip them and update the weights."""
        self._strategy.step()

    def skip(self) -> None:
        """Count a step without taking it, which moves the schedule on."""
        self._strategy.steps += 1

    def loss(self) -> float:
        """The last step's mean loss over the global batch. It waits for the device, but not for other ranks."""
        if not self._strategy.batches:
            raise UsageError("there is no loss yet; call forward_backward() and step() first.")
        total, count = self._strategy.totals.cpu().tolist()
        return float(total / (count or 1))

    def grad_norm(self) -> float:
        """The last step's global gradient norm, before clipping."""
        strategy = self._strategy
        if strategy.norm is None:
            strategy.norm = strategy.global_norm()
        return float(strategy.norm.cpu())

    def evaluate(self, batches: Iterable[tuple[Any, Any]], metrics: Metrics | None = None) -> dict[str, float]:
        """`loss`, `samples` and each metric's mean over all data ranks' batches, the same on every rank.

        Ranks may have different numbers of batches, or none. `metrics(output, target)` gives a batch's means.
        """
        if metrics is not None and not callable(metrics):
            raise UsageError("`metrics` is one function; write lambda output, target: {'name': mean, ...}.")
        return evaluate(self._strategy, batches, metrics)
