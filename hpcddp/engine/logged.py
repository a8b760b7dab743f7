"""What a training step has to report: its losses, their parts, and each optimizer's norm and rate."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpcddp.errors import UsageError
from hpcddp.parallel.model import ParallelModel

if TYPE_CHECKING:
    from hpcddp.engine.batch import StepBatch

Number = Tensor | float
Sums = dict[str, tuple[Number, Number]]  # each a sum and its count


class Largest(NamedTuple):
    """A table of sums with one count. Of its sum over the global batch, the largest entry is logged."""

    totals: Tensor
    of: Tensor


def logged_values(value: Any, rows: int) -> Sums:
    """The values beside "loss", where a loss function has returned a dict. Each is a batch's mean or (sum, count)."""
    parts = value.items() if isinstance(value, Mapping) else ()
    return as_sums({name: part for name, part in parts if name != "loss"}, rows, "the loss's")


def as_sums(values: Mapping[str, Any], rows: int, whose: str) -> Sums:
    """Tensors stay on their device, and lose their graph."""

    def number(name: str, part: Any) -> Number:
        if isinstance(part, Tensor) and part.numel() == 1 and not part.is_complex():
            return part.detach().reshape(()).to(torch.promote_types(part.dtype, torch.float32))
        if isinstance(part, int | float | np.integer | np.floating):
            return float(part)
        found = f"a tensor of shape {tuple(part.shape)}" if isinstance(part, Tensor) else f"a {type(part).__name__}"
        raise UsageError(f"{whose} {name!r} is {found}; to be logged, it must be the batch's mean, or (sum, count).")

    sums: Sums = {}
    for name, part in values.items():
        if isinstance(part, Largest):
            sums[str(name)] = part.totals, part.of
        elif isinstance(part, tuple | list) and len(part) == 2:
            sums[str(name)] = number(name, part[0]), number(name, part[1])
        elif part is not None:
            sums[str(name)] = number(name, part) * rows, rows
    return sums


def add_sums(sums: Sums, more: Sums) -> None:
    """Add `more` in place."""
    for name, (total, count) in more.items():
        sums[name] = (sums[name][0] + total, sums[name][1] + count) if name in sums else (total, count)


class _Update(NamedTuple):
    totals: Tensor
    sums: Sums
    norm: Tensor | None
    rate: Number


class StepLog:
    """Nothing is read from the device, or sent to another rank, until a line is logged."""

    def __init__(self) -> None:
        self.updates: list[tuple[str | None, _Update]] = []
        self._returned: Sums = {}

    def add(self, name: str | None, batch: "StepBatch", norm: Tensor | None, rate: Number) -> None:
        """Note an update by the optimizer of this name."""
        self.updates.append((name, _Update(batch.totals, batch.logged, norm, rate)))

    def add_returned(self, values: Mapping[str, Any], rows: int) -> None:
        """Note the dict that train_step has returned."""
        self._returned = as_sums(values, rows, "train_step's")

    def means(self, model: ParallelModel) -> dict[str, float]:
        """Of an optimizer that stepped several times, the last update counts. Every rank must call it."""
        sums: Sums = {}
        means: dict[str, float] = {}
        for name, update in dict(self.updates).items():
            sums |= {f"{name}/{key}" if name else key: pair for key, pair in update.sums.items()}
            if name and update.norm is not None:
                total, count = update.totals.cpu().tolist()
                known = {"loss": total / (count or 1), "grad_norm": update.norm.cpu(), "lr": update.rate}
                means |= {f"{name}/{key}": float(value) for key, value in known.items()}
        return means | _global_means(model, sums | self._returned)


def _global_means(model: ParallelModel, sums: Sums) -> dict[str, float]:
    """Ranks need not all have each name: only a pipeline's last stage has any."""
    own: dict[str, Any] = {
        name: tuple(np.asarray(part.cpu() if isinstance(part, Tensor) else part, float) for part in pair)
        for name, pair in sums.items()
    }
    totals: dict[str, Any] = {}
    for theirs in model.channel.allgather(own if model.mesh.index("tensor") == 0 else {}):
        add_sums(totals, theirs)
    return {name: float(total.max() / (count or 1)) for name, (total, count) in totals.items()}
