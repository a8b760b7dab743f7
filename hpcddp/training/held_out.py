"""A workload's metrics on its held-out set: `loss`, `metrics`, `score` and what is derived from them."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from hpcddp.data.batches import seed_generators
from hpcddp.engine.engine import Engine
from hpcddp.errors import UsageError, counted
from hpcddp.tensors.nested import share
from hpcddp.training.outputs import WholeSet, first_with_outputs
from hpcddp.training.run_plan import RunPlan

if TYPE_CHECKING:
    from hpcddp.training.predictions import Predictions


def measure(engine: Engine, run_plan: RunPlan, predictions: "Predictions | None" = None) -> dict[str, float]:
    """The same numbers on every rank, each of which must call it."""
    model, score = engine.parallel, run_plan.method("score")

    def one_pass(whole_batches: bool) -> tuple[dict[str, float], WholeSet]:
        kept = WholeSet(model)
        takers = [*([kept.add] if score else []), *([predictions.add] if predictions else [])]

        def take(output: Any, target: Any, rows: int) -> None:
            for taker in takers:
                taker(output, target, rows)

        if predictions is not None:
            predictions.begin(_shares(run_plan, run_plan.global_batch_size if whole_batches else 1))
        batches = run_plan.evaluation_batches(engine.data_rank, whole_batches)
        return engine.evaluate(batches, run_plan.method("metrics"), on_outputs=take if takers else None), kept

    # What calls all_gather depends on its batch, which must then be one process's.
    gathers = model.channel.any(engine.data_ranks.gathered)
    found, whole = one_pass(gathers)
    if not gathers and model.channel.any(engine.data_ranks.gathered):
        found, whole = one_pass(True)
    if score is not None:
        joined = model.channel.together(whole.joined)
        seed_generators(run_plan.options.seed, "score")  # for a bootstrap, say
        with model.job.progress.long("score()"), torch.no_grad():
            scores = model.channel.together(lambda: joined and _call(score, joined))
        found |= model.channel.broadcast(scores, first_with_outputs(model))  # in place of any mean over batches
    derive = run_plan.method("derived_metrics")
    return found | derive(found) if derive else found


def _shares(run_plan: RunPlan, unit: int) -> list[range]:
    """Each data rank's held-out samples, where they are dealt out in units of this many."""
    assert run_plan.held_out is not None
    size, parts = run_plan.held_out.size, run_plan.mesh.data_size
    units = [share(-(-size // unit), parts, part) for part in range(parts)]
    return [range(size)[each.start * unit : each.stop * unit] for each in units]


def _call(score: Callable[..., Any], joined: tuple[Any, Any]) -> dict[str, float]:
    given = score(*joined)
    if not isinstance(given, Mapping):
        raise UsageError(f"score() gave a {type(given).__name__}; return a dict of numbers, such as {{'auc': ...}}.")
    scores = {}
    for name, value in given.items():
        if name in ("loss", "samples"):
            raise UsageError(f"score() gives {name!r}, which evaluation reports itself; give it another name.")
        total, count = value if isinstance(value, tuple | list) and len(value) == 2 else (value, 1)
        try:
            scores[str(name)] = float(total) / (float(count) or float("nan"))
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"score() gives {name} as no single number; give each number a name of its own.") from None
    return scores


def describe(evaluation: Mapping[str, float], run_plan: RunPlan, digits: int = 5) -> str:
    """The metrics on one line."""
    scores = "  ".join(f"{name} {value:.{digits}g}" for name, value in evaluation.items() if name != "samples")
    own = run_plan.method("hpcddp_held_out_count")
    return f"{scores}  ({(own and own()) or counted(int(evaluation['samples']), 'sample')})"
