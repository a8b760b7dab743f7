"""Evaluation that counts every sample once, however unevenly the batches fall on the ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from hpcddp.engine.batch import Batch, loss_sum_and_count
from hpcddp.engine.logged import Sums, logged_values
from hpcddp.engine.user_collectives import checked_collectives
from hpcddp.errors import UsageError
from hpcddp.launch.logs import log
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.tensor.vocabulary import SplitLogits, whole_logits
from hpcddp.tensors.nested import batch_rows, map_leaves, take_rows, tensors_in

Loss = Callable[[Any, Any], Any]
Metrics = Callable[[Any, Any], Mapping[str, Any]]
# Called on every rank after each batch, with its output, target and rows. The rows are 0 on a rank that has run out,
# that does not compute the output, or that has the same one as another.
OnOutputs = Callable[[Any, Any, int], None]


class _Turn(NamedTuple):
    inputs: Any
    target: Any
    rows: int  # 0 on a rank that has run out, which repeats a batch since a sharded forward pass needs every rank
    width: int  # the rows with their padding
    all_rows: list[int]


@dataclass
class _Metric:
    """A batch's mean may be over its rows or over what the loss counts, such as tokens. Both sums are kept."""

    by_rows: np.ndarray = field(default_factory=lambda: np.zeros(2))
    by_count: np.ndarray = field(default_factory=lambda: np.zeros(2))
    fits: set[str] = field(default_factory=lambda: {"rows", "count"})  # what has made two halves add up to the whole

    def add(self, other: "_Metric") -> None:
        self.by_rows, self.by_count = self.by_rows + other.by_rows, self.by_count + other.by_count
        self.fits &= other.fits

    def mean(self, name: str) -> float:
        by_rows, by_count = (total / weight if weight else math.nan for total, weight in (self.by_rows, self.by_count))
        if len(self.fits) != 1 and abs(by_rows - by_count) > 1e-6 * abs(by_rows):
            log.warning(
                f"the metric {name} may be a mean over samples ({by_rows:.5g}, which is reported) or over what the "
                f"loss counts ({by_count:.5g}); return it as (sum, count)."
            )
        return float(by_count if self.fits == {"count"} else by_rows)


def evaluate(
    model: ParallelModel,
    predict: Callable[[Any, Any], Any],
    loss: Loss,
    batches: Iterable[Batch],
    metrics: Metrics | None,
    on_outputs: OnOutputs | None = None,
) -> dict[str, float]:
    """The means over all ranks' batches. `predict` is `Passes.predict`. Every rank must call this."""
    backend, sums = model.backend, defaultdict[str, _Metric](_Metric)
    only_loss, counts = metrics is None and on_outputs is None, model.mesh.index("tensor") == 0
    gives_loss = model.forward_pass.gives_loss and only_loss

    def score(turn: _Turn) -> Any:
        """Returns the output, if it is wanted."""
        with model.precision.autocast(backend.device.type):
            if gives_loss and backend.lazy:
                for name, metric in _measure_by_rows(model, predict, turn):
                    sums[name].add(metric)
                return None
            output = predict(turn.inputs, turn.target if gives_loss else None)
            if backend.lazy and only_loss and any(isinstance(out, SplitLogits) for out in tensors_in(output)):
                for name, metric in _measure_on_device(model, output, turn, loss).items():
                    sums[name].add(metric)
                return None
            if backend.lazy:  # the padding is cut off on the host, where a new shape costs no compilation
                output = whole_logits(output)
                backend.end_step()
                output = map_leaves(lambda out: out.cpu().float() if out.is_floating_point() else out.cpu(), output)
                output = take_rows(output, turn.width, slice(turn.rows))
            if output is None or not turn.rows:
                return None
            target = turn.target if backend.lazy else backend.to_device(turn.target)
            even = len(set(turn.all_rows)) == 1
            with nullcontext() if even else checked_collectives(model, all(turn.all_rows)):
                found = (
                    _of_loss(output, turn.rows) if gives_loss else _measure(output, target, turn.rows, loss, metrics)
                )
                for name, metric in found.items():
                    sums[name].add(metric)
            return on_outputs and whole_logits(output)

    with torch.no_grad(), backend.seeded(0):
        for turn in _in_lockstep(model, batches):
            model.job.progress.mark("evaluation")
            output = model.channel.together(partial(score, turn))
            if on_outputs is not None:
                on_outputs(output, turn.target, turn.rows if counts and output is not None else 0)
    totals = defaultdict[str, _Metric](_Metric)
    for theirs in model.channel.allgather(dict(sums) if counts else {}):
        for name, metric in theirs.items():
            totals[name].add(metric)
    return {name: int(total.by_rows[0]) if name == "samples" else total.mean(name) for name, total in totals.items()}


def _of_loss(value: Any, rows: int) -> dict[str, _Metric]:
    total, count = map(float, loss_sum_and_count(value, rows))
    return {"loss": _exact(total, count), "samples": _exact(rows, 1)} | _other_values(logged_values(value, rows))


def _measure(output: Any, target: Any, rows: int, loss: Loss, metrics: Metrics | None) -> dict[str, _Metric]:
    found = _of_loss(loss(output, target), rows)
    count = float(found["loss"].by_count[1])
    measured = metrics(output, target) if metrics else {}
    if not isinstance(measured, Mapping):
        raise UsageError(f"metrics gave a {type(measured).__name__}; return a dict of the batch's means.")
    means = {}
    for name, value in measured.items():
        if name in ("loss", "samples"):
            raise _name_is_taken(name)
        if isinstance(value, tuple | list) and len(value) == 2:
            found[name] = _exact(float(value[0]), float(value[1]))
        elif np.ndim(value) == 0 or (isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1):
            mean = means[name] = float(value)
            found[name] = _Metric(np.array([mean * rows, rows]), np.array([mean * count if count else 0, count]))
        else:
            raise UsageError(f"the metric {name} is no single number; return the batch's mean, or (sum, count).")
    if means and metrics and count != rows and rows > 1:
        halves = [take_rows((output, target), rows, cut) for cut in (slice(rows // 2), slice(rows // 2, rows))]
        if all(tensor.dim() == 0 or len(tensor) < rows for tensor in tensors_in(halves)):
            _try_weights(found, means, halves, loss, metrics)
    return found


def _measure_by_rows(
    model: ParallelModel, predict: Callable[[Any, Any], Any], turn: _Turn
) -> Iterator[tuple[str, _Metric]]:
    """On XLA, for a forward pass that gives the loss and makes no whole output.

    The rows that pad a short batch could not be cut from its loss. So each row runs alone, which is always one graph.
    """
    for row in range(max(turn.all_rows)):
        own = slice(row, row + 1) if row < turn.rows else slice(1)
        value = predict(*(take_rows(part, batch_rows(part, None), own) for part in (turn.inputs, turn.target)))
        model.backend.end_step()
        if row < turn.rows:
            yield from _of_loss(map_leaves(torch.Tensor.cpu, value), 1).items()


def _measure_on_device(model: ParallelModel, output: Any, turn: _Turn, loss: Loss) -> dict[str, _Metric]:
    """On XLA, for logits that are split because whole ones would fill the device and the host.

    The loss has collectives, so each rank computes it for every rank's number of rows, and all trace one graph.
    """
    backend, losses = model.backend, {}
    backend.end_step()  # a short batch then compiles only its loss anew
    have = batch_rows(turn.inputs, turn.target)
    for rows in sorted(set(turn.all_rows) - {0}):
        target = backend.to_device(take_rows(turn.target, have, torch.arange(rows) % have))
        with checked_collectives(model):
            value = loss(take_rows(output, turn.width, slice(rows)), target)
        losses[rows] = loss_sum_and_count(value, rows), logged_values(value, rows)
    backend.end_step()
    if not turn.rows:
        return {}
    (total, count), others = map_leaves(torch.Tensor.cpu, losses[turn.rows])
    return {"loss": _exact(float(total), float(count)), "samples": _exact(turn.rows, 1)} | _other_values(others)


def _other_values(sums: Sums) -> dict[str, _Metric]:
    """What a loss function gives beside the loss. A metric of the same name takes its place."""
    if "samples" in sums:
        raise _name_is_taken("samples")
    return {name: _exact(float(total), float(count)) for name, (total, count) in sums.items()}


def _name_is_taken(name: str) -> UsageError:
    return UsageError(f"a metric is called {name!r}, which evaluation reports itself; give it another name.")


def _exact(total: float, count: float) -> _Metric:
    return _Metric(np.array([total, count]), np.array([total, count]))


def _try_weights(
    found: dict[str, _Metric], means: dict[str, float], halves: list[Batch], loss: Loss, metrics: Metrics
) -> None:
    """Rule out each weighting under which the means of a batch's halves do not give the whole batch's."""
    rows = [float(batch_rows(*half)) for half in halves]
    counts = [float(loss_sum_and_count(loss(*half), batch_rows(*half))[1]) for half in halves]
    parts = [metrics(*half) for half in halves]
    for name, mean in means.items():
        for kind, weights in (("rows", rows), ("count", counts)):
            joined = math.fsum(float(part[name]) * weight for part, weight in zip(parts, weights) if weight)
            if not math.isclose(joined, mean * math.fsum(weights), rel_tol=1e-4, abs_tol=1e-9) and any(weights):
                found[name].fits.discard(kind)


def _in_lockstep(model: ParallelModel, batches: Iterable[Batch]) -> Iterator[_Turn]:
    remaining, last, width = iter(batches), None, 0
    while True:
        batch = next(remaining, None)
        lengths = model.channel.allgather((0 if batch is None else batch_rows(*batch), last is None))
        all_rows = [rows for rows, _ in lengths]
        if not any(all_rows):
            return
        if any(fresh and not rows for rows, fresh in lengths):
            lender = next(rank for rank, rows in enumerate(all_rows) if rows)
            borrowed = model.channel.broadcast(map_leaves(torch.Tensor.cpu, batch), lender)
            last = last or borrowed
        last = batch or last
        assert last is not None
        inputs, have = last[0], batch_rows(*last)
        width = max(width, *all_rows)
        if model.backend.lazy and have < width and any(True for _ in tensors_in(inputs)):
            inputs = take_rows(inputs, have, torch.arange(width) % have)
        yield _Turn(inputs, last[1], all_rows[model.mesh.rank], width, all_rows)
