"""Where a NaN or an infinity began."""

from dataclasses import dataclass, field

import numpy as np

from hpcddp.errors import Finding, counted, name_ranks, name_some
from hpcddp.launch.topology import Topology
from hpcddp.parity.causes import finding, tensor_names
from hpcddp.parity.ledger import Ledger


@dataclass
class Clues:
    """What one rank saw at this step, before the reduction spread it."""

    unit: str = "batch row"  # what the numbers below count
    batch: list[int] = field(default_factory=list)
    bad_inputs: list[int] = field(default_factory=list)
    bad_outputs: list[int] = field(default_factory=list)
    bad_loss: bool = False
    bad_gradients: list[str] = field(default_factory=list)
    audited: bool = False


def not_finite(ledger: Ledger) -> tuple[list[str], list[int]]:
    """The keys that are not finite, and the ranks that hold any."""
    keys: dict[str, None] = {}
    ranks: set[int] = set()
    for table in ledger.tables:
        keys |= dict.fromkeys(table.tensors[column] for column in np.flatnonzero(~table.finite.all(0)))
        ranks.update(table.ranks[np.logical_not(table.finite.all(1))[table.variant]].tolist())
    return list(keys), sorted(ranks)


def trace(topology: Topology, ledger: Ledger, clues: list[Clues], step: int, since: int | None) -> Finding | None:
    keys, holders = not_finite(ledger)
    if not keys and not any(each.bad_loss for each in clues):
        return None
    tensors = tensor_names(keys)
    evidence = (
        f"NaN or infinity in {counted(len(tensors), 'tensor')} on {name_ranks(holders)}"
        if keys
        else "The loss is not finite"
    )
    evidence += f"; all were finite at step {since}." if since else "."

    def report(code: str, ranks: list[int], seen: str, cause: str, advice: str) -> Finding:
        return finding(topology, "finite", code, step, ranks, tensors, f"{evidence} {seen}".strip(), (cause, advice))

    def samples(ranks: list[int], chosen: str) -> str:
        lists = [getattr(clues[rank], chosen) or clues[rank].batch for rank in ranks[:3]]
        return "; ".join(
            f"rank {rank}: {clues[rank].unit}{'s' * (len(each) > 1)} {name_some(each, 16)}"
            for rank, each in zip(ranks, lists)
            if each
        )

    skip = f"--skip-steps {step} gets a resumed `train` run past this batch."
    if ranks := [rank for rank, each in enumerate(clues) if each.bad_inputs]:
        seen = f"It came in with the data ({samples(ranks, 'bad_inputs')})."
        return report("nan_input", ranks, seen, "Those samples hold NaN or infinity.", f"Mend or drop them. {skip}")
    forward = [rank for rank, each in enumerate(clues) if each.bad_loss]
    backward = [rank for rank, each in enumerate(clues) if each.bad_gradients]
    ranks = forward or backward
    if keys and len(holders) < len(clues) and not ranks:
        cause = (
            "Only these ranks hold it, so it did not come through the reduction. The evidence is ambiguous: their "
            "own statistics or update overflowed, or their memory is bad."
        )
        return report(
            "nan_local", holders, "", cause, "Look at those tensors in the snapshot, and run `hpcddp doctor`."
        )
    if ranks and len(ranks) < len(clues):
        where = "loss" if forward else f"own gradient of {clues[ranks[0]].bad_gradients[0]}"
        listed = samples(ranks, "bad_outputs")
        seen = (
            f"It began in the {where} on {name_ranks(ranks)}{f' ({listed})' if listed else ''}, and the reduction "
            "spread it."
        )
        cause = (
            f"The {'forward' if forward else 'backward'} pass on those samples left the range of numbers, as log(0), "
            "0/0 or the slope of sqrt at 0 do."
        )
        return report(
            "nan_origin", ranks, seen, cause, f"Run those samples alone under torch.autograd.detect_anomaly(). {skip}"
        )
    everyone = list(range(len(clues)))
    if ranks or clues[0].audited:
        seen = (
            f"Every rank's own {'loss' if forward else 'gradient'} has it."
            if ranks
            else "Every rank's own gradient is finite."
        )
        cause = (
            "No one rank or sample stands out, so the weights themselves have diverged or the arithmetic fails for all "
            "data. The evidence is ambiguous if steps went unchecked, since it may have begun on one rank earlier."
        )
        return report(
            "nan_everywhere",
            everyone,
            seen,
            cause,
            "Lower the learning rate, warm up or clip; --parity-every 1 finds the first bad step.",
        )
    cause = "The evidence is ambiguous: the reduction has spread it, and the ranks' own gradients were not kept."
    return report(
        "nan_unknown",
        holders,
        "",
        cause,
        "Run again with --audit --parity-every 1, which names the rank where it begins.",
    )
