"""Where a NaN or an infinity began."""

import os
from dataclasses import dataclass, field

import numpy as np

from hpcddp.checks.interval import Moment
from hpcddp.checks.replicas.causes import finding, tensor_names
from hpcddp.checks.replicas.tables import DigestTables
from hpcddp.errors import Finding, counted, name_ranks, name_some
from hpcddp.launch.topology import Topology


@dataclass
class NanEvidence:
    """What one rank saw at this step, before the reduction spread it."""

    unit: str = "batch row"  # what the numbers below count
    batch: list[int] = field(default_factory=list)
    bad_inputs: list[int] = field(default_factory=list)
    bad_outputs: list[int] = field(default_factory=list)
    bad_loss: bool = False
    bad_gradients: list[str] = field(default_factory=list)
    audited: bool = False


def not_finite(digest_tables: DigestTables) -> tuple[list[str], list[int]]:
    """The keys that are not finite, and the ranks that hold any."""
    keys: dict[str, None] = {}
    ranks: set[int] = set()
    for table in digest_tables.tables:
        keys |= dict.fromkeys(table.tensors[column] for column in np.flatnonzero(~table.finite.all(0)))
        ranks.update(table.ranks[np.logical_not(table.finite.all(1))[table.variant]].tolist())
    return list(keys), sorted(ranks)


def trace(
    topology: Topology, digest_tables: DigestTables, nan_evidence: list[NanEvidence], moment: Moment
) -> Finding | None:
    """Explain a NaN or an infinity from each rank's evidence, if there is one."""
    step, since = moment.step, moment.since
    keys, holders = not_finite(digest_tables)
    if not keys and not any(own.bad_loss for own in nan_evidence):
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
        texts = []
        for rank in ranks[:3]:
            own = nan_evidence[rank]
            numbers = getattr(own, chosen) or own.batch
            if numbers:
                unit = own.unit if len(numbers) == 1 else f"{own.unit}s"
                texts.append(f"rank {rank}: {unit} {name_some(numbers, 16)}")
        return "; ".join(texts)

    unchecked = step - (moment.start if since is None else since) > 1
    skip = f"--skip-steps {step} gets a resumed `train` run past this batch."
    ranks = [rank for rank, own in enumerate(nan_evidence) if own.bad_inputs]
    if ranks:
        seen = f"It came in with the data ({samples(ranks, 'bad_inputs')})."
        return report("nan_input", ranks, seen, "Those samples hold NaN or infinity.", f"Mend or drop them. {skip}")
    forward = [rank for rank, own in enumerate(nan_evidence) if own.bad_loss]
    backward = [rank for rank, own in enumerate(nan_evidence) if own.bad_gradients]
    ranks = forward or backward
    if keys and len(holders) < len(nan_evidence) and not ranks:
        cause = (
            "Only these ranks hold it, so it did not come through the reduction. The evidence is ambiguous: their "
            "own statistics or update overflowed, or their memory is bad."
        )
        return report(
            "nan_local", holders, "", cause, "Look at those tensors in the snapshot, and run `hpcddp doctor`."
        )
    if ranks and len(ranks) < len(nan_evidence):
        where = "loss" if forward else f"own gradient of {nan_evidence[ranks[0]].bad_gradients[0]}"
        listed = samples(ranks, "bad_outputs")
        seen = (
            f"It began in the {where} on {name_ranks(ranks)}{f' ({listed})' if listed else ''}, and the reduction "
            "spread it."
        )
        cause = (
            f"The {'forward' if forward else 'backward'} pass on those samples left the range of numbers, as log(0), "
            "0/0 or the slope of sqrt at 0 do."
        )
        advice = f"Run those samples alone under torch.autograd.detect_anomaly(). {skip}"
        if unchecked and not any(
            0 < len(nan_evidence[rank].bad_outputs) < len(nan_evidence[rank].batch) for rank in ranks
        ):
            cause += (
                " The evidence is ambiguous: no sample stands out and steps went unchecked, so the weights there may "
                "have been bad already."
            )
            advice = f"Run again with --parity-every 1, which tells the two apart. {advice}"
        return report("nan_origin", ranks, seen, cause, advice)
    if ranks or nan_evidence[0].audited or not _in_gradients(keys):
        seen, cause, advice = _on_every_rank(keys, nan_evidence, moment)
        if "--enable-saturate-infinity" in os.environ.get("NEURON_CC_FLAGS", ""):  # hpcddp sets it on trn1 only
            advice += (
                " On trn1, infinities can become NaN, which --enable-saturate-infinity prevents only in transposes; "
                "mask with a large finite number, not -inf."
            )
        if unchecked:
            cause += " The evidence is ambiguous: steps went unchecked, so it may have begun earlier, on one rank."
            advice += " --parity-every 1 finds the first bad step."
        return report("nan_everywhere", list(range(len(nan_evidence))), seen, cause, advice)
    cause = "The evidence is ambiguous: the reduction has spread it, and the ranks' own gradients were not kept."
    advice = "Run again with --audit --parity-every 1, which names the rank where it begins."
    return report("nan_unknown", holders, "", cause, advice)


def _in_gradients(keys: list[str]) -> bool:
    return any(key.startswith("grads/") for key in keys)


def _on_every_rank(keys: list[str], nan_evidence: list[NanEvidence], moment: Moment) -> tuple[str, str, str]:
    """What was seen, its cause and the advice, where no rank stands out."""
    if moment.before_updates and moment.step:
        return "", "The model held it as soon as it was resumed.", "Resume from an earlier checkpoint."
    if moment.before_updates:
        return "", "The model held it before the first update.", "Check its initialisation and the weights it loads."
    if any(own.bad_loss or own.bad_gradients for own in nan_evidence):
        return (
            f"Every rank's own {'loss' if nan_evidence[0].bad_loss else 'gradient'} has it.",
            "No one rank or sample stands out, so the weights have diverged or the arithmetic fails for all data.",
            "Lower the learning rate, warm up or clip.",
        )
    if _in_gradients(keys):
        return (
            "Every rank's own gradient is finite.",
            "It began in the reduction, or in code between that and the update.",
            "Look for a sum that overflows 16 bits, a communication hook, or a division by a norm of zero.",
        )
    return (
        "No gradient holds it.",
        "The optimizer's update or a running statistic overflowed, or other code wrote those tensors.",
        "Lower the learning rate or clip; with 16-bit weights, raise the optimizer's eps.",
    )
