"""Each column's mean and deviation, and the way to float32 for columns that vary too little for it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hpcddp.errors import UsageError

FLOAT32_MAX = float(np.finfo(np.float32).max)
# A column is centred before the cast if float32's steps at its mean are more than this many deviations.
COARSEST_STEP = 0.01
# Where the nearest float32 is further than this many deviations from the mean, the remainder is kept too.
FURTHEST_MEAN = 4
# Variation below this fraction of the mean is float64's own rounding.
ROUNDING = 64 * np.finfo(np.float64).eps


@dataclass
class Scale:
    """A column is standardised as `(x - mean - remainder) / std`. The tensors are float32."""

    mean: Tensor
    std: Tensor
    origin: Tensor | None = None
    """The mean of each column that is centred on the host, and 0 for the others."""
    remainder: Tensor | None = None

    def to_float32(self, row: np.ndarray) -> Tensor:
        """A row of the file as the model takes it."""
        for part in (self.origin, self.remainder):
            if part is not None:
                row = row.astype(np.float64) - part.numpy()
        return torch.from_numpy(row.astype(np.float32))


def measure_scale(sample: np.ndarray, label: str) -> Scale:
    """The scale of the columns of `sample`. A constant column's deviation is 1."""
    narrow, wide = sample.astype(np.float32), sample.astype(np.float64)
    mean, std = narrow.mean(axis=0, dtype=np.float64), narrow.std(axis=0, dtype=np.float64)
    true_mean, true_std = wide[0] + (wide - wide[0]).mean(axis=0), (wide - wide[0]).std(axis=0)
    rounded = true_mean.astype(np.float32)
    loses_digits = (narrow != wide).any(axis=0) & (true_std > ROUNDING * np.abs(true_mean))
    tiny = np.finfo(np.float32).tiny
    vanishing = np.flatnonzero(loses_digits & (true_std < tiny))
    if len(vanishing):
        raise UsageError(
            f"column {vanishing[0]} (counting from 0) of {label} varies by {true_std[vanishing[0]]:.1e}, which is too "
            "small for float32; save it in a smaller unit, or as its logarithm."
        )
    centred = loses_digits & (np.spacing(np.abs(rounded)) > COARSEST_STEP * true_std)
    mean, std = np.where(centred, rounded, mean), np.where(centred, true_std, std)
    std[std < tiny] = 1
    far = centred & (np.abs(true_mean - rounded) > FURTHEST_MEAN * true_std)
    return Scale(
        _tensor(mean),
        _tensor(std),
        _tensor(np.where(centred, rounded, 0)) if centred.any() else None,
        _tensor(np.where(far, true_mean - rounded, 0)) if far.any() else None,
    )


def _tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))
