"""One step's microbatches, and their loss."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcddp.backends.base import Backend
from hpcddp.errors import UsageError, counted
from hpcddp.tensors.nested import batch_rows, non_finite_rows, share, take_rows, tensors_in

Batch = tuple[Any, Any]


def loss_sum_and_count(value: Any, rows: int) -> tuple[Tensor, Tensor | float]:
    """What a loss function returned, as a sum and the count that it is to be divided by."""
    total, count = value if isinstance(value, tuple | list) and len(value) == 2 else (value, None)
    if not isinstance(total, Tensor) or total.numel() != 1:
        found = f"a tensor of shape {tuple(total.shape)}" if isinstance(total, Tensor) else f"a {type(total).__name__}"
        raise UsageError(f"the loss is {found}; return one number as a tensor: the batch's mean, or (sum, count).")
    total = total.reshape(()).to(torch.promote_types(total.dtype, torch.float32))
    return (total * rows, rows) if count is None else (total, count.detach() if isinstance(count, Tensor) else count)


def cut_batch(batch: Batch, count: int) -> list[Batch]:
    """`count` microbatches of consecutive samples."""
    if count == 1:
        return [batch]
    rows = batch_rows(*batch)
    for tensor in tensors_in(batch):
        if tensor.dim() and tensor.shape[0] != rows:
            raise UsageError(
                f"a batch of {counted(rows, 'sample')} holds a tensor of shape {tuple(tensor.shape)}, so it cannot be "
                "cut along the first dimension; cut it yourself and call forward_backward_parts."
            )
    spans = [share(rows, count, index) for index in range(count)]
    return [take_rows(batch, rows, slice(span.start, span.stop)) for span in spans]


class StepBatch:
    """What the current or the last step has seen on this rank."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.microbatches: list[Batch] = []
        self.bad_rows: list[int] = []  # of those microbatches, where the output was not finite
        # The summed loss and its count: this rank's, and once the step is reduced the global batch's.
        self.local_totals = self.totals = self._zeros()
        self.clip_factor: Tensor | float = 1.0
        self.hooked: set[str] = set()  # parameters whose reduced gradient the user's hooks may have changed
        self.reduced = False

    def _zeros(self) -> Tensor:
        return torch.from_numpy(np.zeros(2)) if self._backend.on_host else torch.zeros(2).to(self._backend.device)

    def add_loss(self, value: Any, output: Any, microbatch: int) -> Tensor:
        """Count what the loss function returned for a microbatch, and give it as a sum."""
        rows = batch_rows(*self.microbatches[microbatch])
        total, count = loss_sum_and_count(value, rows)
        if not total.requires_grad:
            raise UsageError(
                "the loss does not depend on any trainable parameter; look for a detach(), an .item() or a "
                "torch.no_grad() between the model's output and the loss."
            )
        if not self._backend.on_host:  # one running tensor, so that every microbatch has the same graph
            count = torch.as_tensor(count, dtype=torch.float32).to(self._backend.device, non_blocking=True)
            self.local_totals = self.local_totals + torch.stack([total.detach().float(), count.reshape(())])
            return total
        number = total.item()
        self.local_totals.numpy()[:] += (number, float(count))
        if not math.isfinite(number):
            before = sum(batch_rows(*batch) for batch in self.microbatches[:microbatch])
            self.bad_rows += [before + row for row in non_finite_rows(output, rows)]
        return total

    def count(self) -> Tensor | float:
        """What the summed gradients are divided by. A batch with nothing to count has zeros, and keeps them."""
        if self._backend.on_host:
            return self.totals[1].item() or 1
        return torch.where(self.totals[1] > 0, self.totals[1], 1.0)
