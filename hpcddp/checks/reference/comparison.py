"""Telling a wrong result from rounding.

Rounding is measured, tensor by tensor: the step is repeated with every weight off by a few spacings, which moves each
result about as far as another order of summation or another device would. Opposite nudges come in pairs, so that an
activation on the very edge of a ReLU is seen on both sides of it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hpcddp.checks.reference.plain import Microbatch, Nudge, PlainModel, StepResult

_SAFETY = 4  # a tolerance is this many times the measured noise
_NUDGE_SPACINGS = (8, 16, 32, 32)


@dataclass(frozen=True)
class Mismatch:
    """A result of the run that rounding does not explain."""

    key: str  # "loss", or a tensor's key such as grads/0.weight
    error: float = math.inf
    tolerance: float = 0.0
    norm: float = 1.0
    factor: float | None = None  # where the run's version is a multiple of the reference's
    unlike: str = ""  # where the two cannot be subtracted


class Comparison:
    """A plain computation of some microbatches, and how far rounding may move each of its results."""

    def __init__(self, plain: PlainModel, batches: Sequence[Microbatch], epsilon: float, evaluating: bool = False):
        """`epsilon` is the spacing of the run's arithmetic."""
        self._plain, self._batches, self._evaluating = plain, batches, evaluating
        inexact = [weight for weight in plain.parameters.values() if weight.is_floating_point() or weight.is_complex()]
        spacing = max(torch.finfo(weight.dtype).eps for weight in inexact)
        in_double = spacing < 1e-10 and epsilon < 1e-6
        self._epsilon = spacing if in_double else max(spacing, epsilon)
        self.exact = plain.compute(batches, evaluating)
        self._noise: dict[str, float] = defaultdict(float)
        self._rounds = 0

    def measure_more(self) -> bool:
        """Widen the tolerances by one more pair of nudges, or say that there are no more."""
        if self._rounds == len(_NUDGE_SPACINGS):
            return False
        size = min(_NUDGE_SPACINGS[self._rounds] * self._epsilon, 2.0**-8)
        exact = _by_key(self.exact)
        for sign in (1, -1):
            nudge = Nudge(self._rounds, sign * size)
            nudged = self._plain.compute(self._batches, self._evaluating, nudge, keep=self.exact.written)
            for key, values in _by_key(nudged).items():
                if key in exact and values.shape == exact[key].shape:
                    self._noise[key] = max(self._noise[key], _norm(_difference(values, exact[key])))
        self._rounds += 1
        return True

    def gradients(self, run: StepResult) -> list[Mismatch]:
        """What is wrong with the run's loss and gradients."""
        found, wanted = _by_key(run), _by_key(self.exact)
        keys = [key for key in wanted | found if key == "loss" or key.startswith("grads/")]
        gradients = self.exact.gradients.values()
        elements = sum(gradient.numel() for gradient in gradients)
        typical = math.sqrt(sum(_norm(gradient) ** 2 for gradient in gradients) / (elements or 1))

        def mismatch(key: str) -> Mismatch | None:
            if key not in found:
                return Mismatch(key, unlike="is None, where plain PyTorch has one")
            if key not in wanted:
                what = "is there" if _norm(found[key]) else "is all zeros"
                return Mismatch(key, unlike=f"{what}, where plain PyTorch has None and its optimizer skips the weight")
            # A gradient that is truly zero holds only noise, whose size the other gradients set.
            floor = min(self._epsilon, 1e-6) * typical * math.sqrt(wanted[key].numel())
            tolerance = _SAFETY * self._noise[key] + 2 * self._epsilon * _norm(wanted[key]) + floor
            return _mismatch(key, _difference(found[key], wanted[key]), wanted[key], tolerance)

        while True:
            if not self._rounds:
                self.measure_more()
            mismatches = [wrong for wrong in map(mismatch, keys) if wrong is not None]
            if not mismatches or not self.measure_more():
                return mismatches

    def state(self, run: Mapping[str, Tensor], plain: Mapping[str, Tensor], keys: Collection[str]) -> list[Mismatch]:
        """What is wrong with the run's weights and buffers after the step."""
        while True:
            compared = [self._changes(key, run[key], plain[key]) for key in keys]
            mismatches = [wrong for wrong in compared if wrong is not None]
            if not any(wrong.key in self.exact.written for wrong in mismatches) or not self.measure_more():
                return mismatches

    def _changes(self, key: str, found: Tensor, wanted: Tensor) -> Mismatch | None:
        if found.shape != wanted.shape:
            return Mismatch(key, unlike=f"has shape {tuple(found.shape)} against {tuple(wanted.shape)}")
        start = self._plain.start.get(key)
        if start is None or start.shape != wanted.shape:
            start = torch.zeros_like(wanted)
        change = _difference(wanted, start)
        tolerance = _SAFETY * self._noise[key]
        if wanted.is_floating_point() or wanted.is_complex():
            # Each weight is rounded once or twice, and its change went through a few dozen operations.
            spacing = torch.finfo(wanted.dtype).eps
            tolerance += 2 * spacing * _norm(start) + 256 * min(spacing, 1e-6) * _norm(change)
            if key in self.exact.written:  # a statistic of the inputs feels no nudge, and is still rounded
                tolerance += min(256 * self._epsilon, 0.03) * _norm(self.exact.written[key])
        return _mismatch(key, _difference(found, wanted), change, tolerance)


def _by_key(result: StepResult) -> dict[str, Tensor]:
    gradients = {f"grads/{name}": gradient for name, gradient in result.gradients.items()}
    return {"loss": torch.tensor(result.loss, dtype=torch.float64), **gradients, **result.written}


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _difference(one: Tensor, other: Tensor) -> Tensor:
    """It is zero where both hold the same infinity, as masks do."""
    one, other = _wide(one), _wide(other)
    return torch.where((one == other) | (one.isnan() & other.isnan()), 0, one - other)


def _norm(tensor: Tensor) -> float:
    """Of the finite elements."""
    return float(torch.linalg.vector_norm(_wide(tensor).nan_to_num(0.0, 0.0, 0.0)))


def _mismatch(key: str, gap: Tensor, wanted: Tensor, tolerance: float) -> Mismatch | None:
    error = _norm(gap) if gap.isfinite().all() else math.inf
    if error <= tolerance:
        return None
    wanted = _wide(wanted)
    found, norm = wanted + gap, _norm(wanted)
    factor = _norm(found) / norm if norm else 0.0
    scaled = factor and _norm(found - factor * wanted) <= max(1, factor) * tolerance
    return Mismatch(key, error, tolerance, norm, factor if scaled else None)
