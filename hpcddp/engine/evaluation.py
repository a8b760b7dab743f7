"""Evaluation that counts every sample once, however unevenly the batches fall on the ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from hpcddp.errors import UsageError
from hpcddp.parallel.base import Batch, Strategy, loss_sum_and_count
from hpcddp.tensors.nested import batch_rows, map_leaves, take_rows, tensors_in

Metrics = Callable[[Any, Any], Mapping[str, Any]]


@contextmanager
def in_eval_mode(strategy: Strategy) -> Iterator[None]:
    """Every replica takes the first one's running statistics, which are those that model.h5 holds. Afterwards each
    has its own back, and each module its own mode, since a frozen part may have been in eval mode all along."""
    modes = [(module, module.training) for module in strategy.model.modules()]
    local = [piece for piece in strategy.buffer_pieces() if piece.name in strategy.local_buffers]
    own = {piece.name: piece.host().clone() for piece in local}
    first: dict[str, torch.Tensor] = {}
    for theirs in strategy.channel.allgather(
        {each.name: own[each.name] for each in local if each.peers[0] == strategy.job.rank}
    ):
        first |= theirs

    def assign(values: dict[str, torch.Tensor]) -> None:
        for piece in strategy.buffer_pieces():
            if piece.name in own:
                piece.assign(values[piece.name])
        strategy.backend.end_step()

    assign(first)
    strategy.model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
    assign(own)


def evaluate(strategy: Strategy, batches: Iterable[Batch], metrics: Metrics | None) -> dict[str, float]:
    backend = strategy.backend
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))  # each with its weight
    with in_eval_mode(strategy), torch.no_grad(), backend.seeded(0):
        for inputs, target, rows, width in _in_lockstep(strategy, batches):
            strategy.job.progress.mark("evaluation")
            with backend.autocast(strategy.plan.precision):
                output = strategy.predict(strategy.to_device(inputs))
                if backend.lazy:  # the padding is cut off on the host, where a new shape costs no compilation
                    backend.end_step()
                    output = map_leaves(
                        lambda each: each.cpu().float() if each.is_floating_point() else each.cpu(), output
                    )
                    output = take_rows(output, width, slice(rows))
                if output is None or not rows:
                    continue
                target = target if backend.lazy else strategy.to_device(target)
                total, count = loss_sum_and_count(strategy.plan.loss(output, target), rows)
                measured = metrics(output, target) if metrics else {}
            if not isinstance(measured, Mapping):
                raise UsageError(f"metrics gave a {type(measured).__name__}; return a dict of the batch's means.")
            sums["loss"] += (float(total), float(count))
            sums["samples"] += (rows, 0)
            for name, mean in measured.items():
                sums[name] += (float(mean) * rows, rows)
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for theirs in strategy.channel.allgather(dict(sums)):
        for name, pair in theirs.items():
            totals[name] += pair
    return {name: float(total / weight) if weight else int(total) for name, (total, weight) in totals.items()}


def _in_lockstep(strategy: Strategy, batches: Iterable[Batch]) -> Iterator[tuple[Any, Any, int, int]]:
    """Each batch with its true and padded length. A rank that has run out repeats one with a true length of 0, since
    a sharded forward pass needs every rank."""
    remaining, last, width = iter(batches), None, 0
    while True:
        batch = next(remaining, None)
        lengths = strategy.channel.allgather((0 if batch is None else batch_rows(*batch), last is None))
        if not any(rows for rows, _ in lengths):
            return
        if any(fresh and not rows for rows, fresh in lengths):
            lender = next(rank for rank, (rows, _) in enumerate(lengths) if rows)
            borrowed = strategy.channel.broadcast(map_leaves(torch.Tensor.cpu, batch), lender)
            last = last or borrowed
        last = batch or last
        assert last is not None
        inputs, have = last[0], batch_rows(*last)
        width = max(width, *(rows for rows, _ in lengths))
        if strategy.backend.lazy and have < width and any(True for _ in tensors_in(inputs)):
            inputs = take_rows(inputs, have, torch.arange(width) % have)
        yield inputs, last[1], lengths[strategy.job.rank][0], width
