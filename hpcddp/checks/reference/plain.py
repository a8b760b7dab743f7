"""The reference: one step in plain PyTorch on one CPU. It uses nothing from the engines that it checks."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpcddp.tensors.nested import batch_rows, call

_SAFETY = 4  # a tolerance is this many times the measured noise


@dataclass(frozen=True)
class Part:
    """One forward pass. Running statistics go back to the step's start where `fresh` says that a new rank begins."""

    inputs: Any
    target: Any
    seed: int = 0
    fresh: bool = True


@dataclass
class Outcome:
    loss: float
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class Gap:
    name: str
    error: float
    tolerance: float
    norm: float
    factor: float | None  # where the run's version is a multiple of the reference's


@dataclass(frozen=True)
class Traits:
    torch_random: bool
    other_random: bool
    batch_statistics: bool
    seconds_per_sample: float
    bytes_per_sample: float


def has_batch_statistics(model: nn.Module) -> bool:
    return any(
        isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None)
        for module in model.modules()
    )


class Reference:
    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Any],
        optimizer: torch.optim.Optimizer,
        clip: tuple[float | None, float],
        precision: str,
        epsilon: float,
    ) -> None:
        self.model, self.optimizer, self._loss, self._clip = model, optimizer, loss, clip
        self._bf16 = precision == "bf16"
        self._parameters = dict(model.named_parameters())
        spacing = max(torch.finfo(each.dtype).eps for each in self._parameters.values() if each.is_floating_point())
        self._epsilon = spacing if spacing < 1e-10 and epsilon < 1e-6 else max(spacing, epsilon)
        self._peak_lrs = [float(group["lr"]) for group in optimizer.param_groups]
        self._stepped = False
        self._start: dict[str, Tensor] = {}

    def load(self, state: dict[str, Tensor]) -> None:
        """Start from the run's weights and buffers, keyed as its pieces are."""
        self._start = state
        self._restore("weights")
        self._restore("buffers")

    def load_optimizer(self, tensors: dict[str, Tensor], scalars: dict[str, dict[str, Any]]) -> None:
        if self._stepped:
            self.optimizer.state.clear()
        for name, values in scalars.items():
            self.optimizer.state[self._parameters[name]].update(values)
        for key, tensor in tensors.items():
            name, _, state = key.removeprefix("optimizer/").rpartition(":")
            self.optimizer.state[self._parameters[name]][state] = tensor

    def _restore(self, kind: str) -> None:
        for name, tensor in self._parameters.items() if kind == "weights" else self.model.named_buffers():
            tensor.data.copy_(self._start[f"{kind}/{name}"])

    @contextmanager
    def switched_off(self, off: bool) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        if off:
            self.model.eval()
        yield
        for module, training in modes:
            module.training = training

    def _forward(self, part: Part) -> tuple[Tensor, float]:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16):
            value = self._loss(call(self.model, part.inputs), part.target)
        if isinstance(value, tuple | list):
            return value[0].double().sum(), float(value[1])
        rows = batch_rows(part.inputs, part.target)
        return value.double().sum() * rows, rows

    def traits(self, part: Part, samples: int) -> Traits:
        """Try a small batch, to learn what a whole one will need."""
        saved: dict[int, int] = {}
        weights = {each.data_ptr() for each in self._parameters.values()}

        def note(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided and tensor.data_ptr() not in weights:
                saved[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        def states() -> tuple[bytes, object]:
            return torch.get_rng_state().numpy().tobytes(), (random.getstate(), repr(np.random.get_state()[2]))  # type: ignore[index]

        self.model.zero_grad()  # they may be the run's own tensors
        with torch.random.fork_rng([]):
            before = states()
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                self._forward(part)[0].backward()
            after, began = states(), time.perf_counter()
            self._forward(part)[0].backward()  # the first pass also paid for warming up
        seconds = (time.perf_counter() - began) / samples
        return Traits(
            before[0] != after[0],
            before[1] != after[1],
            has_batch_statistics(self.model),
            seconds,
            sum(saved.values()) / samples,
        )

    def compute(self, parts: Sequence[Part], nudge: tuple[int, float] | None = None) -> Outcome:
        """The loss and clipped gradients. `nudge` is a seed and a relative size by which to disturb the weights."""
        self._restore("weights")
        if nudge is not None:
            generator = torch.Generator().manual_seed(nudge[0])
            for each in self._parameters.values():
                if each.is_floating_point():
                    each.data.mul_(1 + nudge[1] * torch.randn(each.shape, generator=generator, dtype=each.dtype))
        self.model.zero_grad()
        total = count = 0.0
        with torch.random.fork_rng([]):
            for part in parts:
                if part.fresh:
                    self._restore("buffers")
                torch.default_generator.manual_seed(part.seed)
                value, weight = self._forward(part)
                value.backward()
                total, count = total + value.item(), count + weight
        used = {name: each for name, each in self._parameters.items() if each.grad is not None}
        for each in used.values():
            each.grad = each.grad.to_dense() / (count or 1)  # type: ignore[union-attr]
        if self._clip[0] is not None:
            nn.utils.clip_grad_norm_(used.values(), self._clip[0], self._clip[1])
        return Outcome(total / (count or 1), {name: each.grad for name, each in used.items() if each.grad is not None})

    def compare(self, parts: Sequence[Part], run: Outcome) -> list[Gap]:
        """What in the run's outcome is beyond rounding.

        Rounding is measured, tensor by tensor: the step is repeated with every weight off by a few spacings, which
        moves each result about as far as another order of summation or another device would. Opposite nudges come in
        pairs, so that an activation on the very edge of a ReLU is seen on both sides of it.
        """
        exact = self.compute(parts)
        pairs = {"loss": (torch.tensor(run.loss, dtype=torch.float64), torch.tensor(exact.loss, dtype=torch.float64))}
        for name in {**exact.gradients, **run.gradients}:
            zeros = torch.zeros(()).expand(self._parameters[name].shape)
            pairs[f"grads/{name}"] = run.gradients.get(name, zeros), exact.gradients.get(name, zeros)
        elements = sum(each.numel() for each in exact.gradients.values())
        typical = math.sqrt(sum(_norm(each) ** 2 for each in exact.gradients.values()) / (elements or 1))
        noise = dict.fromkeys(pairs, 0.0)
        gaps: list[Gap] = []
        for draw, spacings in enumerate((8, 16, 32, 32)):
            for sign in (1, -1):
                nudged = self.compute(parts, (draw, sign * min(spacings * self._epsilon, 2.0**-8)))
                noise["loss"] = max(noise["loss"], abs(nudged.loss - exact.loss))
                for name, gradient in nudged.gradients.items():
                    key = f"grads/{name}"
                    noise[key] = max(noise[key], _norm(gradient - pairs[key][1])) if key in pairs else 0.0
            # A gradient that is truly zero holds only noise, whose size the other gradients set.
            floors = {
                key: min(self._epsilon, 1e-6) * typical * math.sqrt(pair[1].numel()) for key, pair in pairs.items()
            }
            gaps = [
                gap
                for key, (found, wanted) in pairs.items()
                if (
                    gap := _gap(
                        key, found, wanted, _SAFETY * noise[key] + 2 * self._epsilon * _norm(wanted) + floors[key]
                    )
                )
            ]
            if not gaps:
                break
        return gaps

    def compare_update(self, gradients: dict[str, Tensor], weights: dict[str, Tensor], lr_factor: float) -> list[Gap]:
        """Apply the plain optimizer to the run's own gradients, and compare the change with the run's."""
        self._restore("weights")
        sparse = isinstance(self.optimizer, torch.optim.SparseAdam)
        for name, each in self._parameters.items():
            gradient = gradients.get(name)
            if gradient is not None and not each.is_contiguous():  # autograd would lay it out as the weight is
                gradient = torch.empty_like(each).copy_(gradient)
            each.grad = gradient.to_sparse(1) if sparse and gradient is not None else gradient
        for group, peak in zip(self.optimizer.param_groups, self._peak_lrs):
            group["lr"] = peak * lr_factor
        self.optimizer.step()
        self._stepped = True
        gaps = []
        for name, each in self._parameters.items():
            if each.is_floating_point():
                start, spacing = self._start[f"weights/{name}"].double(), torch.finfo(each.dtype).eps
                wanted = each.detach().double() - start
                # Each weight is rounded once or twice, and its change went through a few dozen operations.
                tolerance = 2 * spacing * _norm(start) + 256 * min(spacing, 1e-6) * _norm(wanted)
                gaps.append(_gap(f"weights/{name}", weights[f"weights/{name}"].double() - start, wanted, tolerance))
        return [gap for gap in gaps if gap]


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.complex128 if tensor.is_complex() else torch.float64))


def _gap(name: str, found: Tensor, wanted: Tensor, tolerance: float) -> Gap | None:
    error, norm = _norm(found - wanted), _norm(wanted)
    if error <= tolerance:
        return None
    factor = _norm(found) / norm if norm else 0.0
    scaled = factor and _norm(found - factor * wanted) <= max(1, factor) * tolerance
    return Gap(name, error, tolerance, norm, factor if scaled else None)
