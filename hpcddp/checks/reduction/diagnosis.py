"""The audit's closer look: whole tensors against their exact mean, and what explains the gap."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from hpcddp.checks.replicas.causes import finding
from hpcddp.checks.subject import OwnGradients, Subject
from hpcddp.errors import Finding
from hpcddp.tensors.placement import LocalTensor


@dataclass(frozen=True)
class Suspects:
    """The parameters whose checksums do not add up."""

    names: list[str]
    everything: bool  # no other parameter has a gradient


@dataclass(frozen=True)
class _Whole:
    """One parameter's whole gradient in float64, with complex numbers as pairs."""

    mean: Tensor
    magnitude: Tensor  # the mean of the absolute values
    own: Tensor  # this rank's contribution


@dataclass(frozen=True)
class _Fit:
    """How one rank's part of a reduced gradient relates to the exact mean."""

    name: str
    rank: int
    kind: Literal["exact", "scaled", "edited", "wrong"]
    factor: float
    error: float  # the largest, relative to the largest expected value
    follows_own: bool  # the gap is a multiple of this rank's own gradient


def _wide(local: LocalTensor) -> Tensor:
    values = local.host()
    return (torch.view_as_real(values) if values.is_complex() else values).double()


def _fit(subject: Subject, reduced: LocalTensor, whole: _Whole, own: OwnGradients) -> _Fit:
    found = torch.cat([_wide(reduced)[box.local].flatten() for box in reduced.boxes])
    mean = torch.cat([whole.mean[box.whole].flatten() for box in reduced.boxes])
    contribution = torch.cat([whole.own[box.whole].flatten() for box in reduced.boxes])
    spacing, magnitude = torch.finfo(reduced.tensor.dtype).eps, whole.magnitude.max().item()
    if own.factor is None:  # a communication hook may have reduced in 16 bits
        for narrow in (torch.bfloat16, torch.float16):
            if torch.equal(found.to(narrow).double(), found):
                spacing = max(spacing, torch.finfo(narrow).eps)
                magnitude = max(magnitude, torch.finfo(narrow).smallest_normal)
    # Each addition is off by at most half a spacing of the magnitudes summed so far.
    bound = (subject.job.size + 4 * own.passes + 4) * spacing * magnitude

    def near(values: Tensor, factor: float) -> bool:
        return bool((found - values).abs().max() <= abs(factor) * bound)

    claimed = 1.0 if own.factor is None else own.factor
    energy, peak = (mean * mean).sum().item(), found.abs().max().item()
    factor = (found * mean).sum().item() / energy if energy else claimed
    kind: Literal["exact", "scaled", "edited", "wrong"]
    if near(claimed * mean, claimed):
        kind, factor = "exact", claimed
    elif factor and near(factor * mean, factor):
        kind = "scaled"
    elif own.factor is None and (near(mean.clamp(-peak, peak), 1) or near(mean * (found != 0), 1)):
        kind = "edited"  # clipped by value, or masked
    else:
        kind = "wrong"
    gap = found - claimed * mean
    follows_own = (gap * contribution).sum() ** 2 > 0.9999 * (gap * gap).sum() * (contribution * contribution).sum()
    error = gap.abs().max().item() / (claimed * mean.abs().max().item() or 1)
    return _Fit(reduced.name, subject.job.rank, kind, factor / claimed, error, bool(follows_own))


def examine(
    subject: Subject, step: int, suspects: Suspects, own: OwnGradients, reduced: list[LocalTensor], divisor: float
) -> tuple[list[Finding], list[Finding]]:
    """Findings and warnings about the suspects. Every rank must call it, and gets the same."""
    job, fits = subject.job, []
    complex_here = [local.name for local in reduced if local.tensor.is_complex()]
    complex_names = {name for theirs in job.channel.allgather(complex_here) for name in theirs}
    for name in suspects.names:
        job.progress.mark("auditing the reduction")
        shape = subject.names.shapes[name]
        contribution = torch.zeros((*shape, 2) if name in complex_names else shape, dtype=torch.float64)
        for local in own.tensors:
            if local.name == name and local.peers[0] == job.rank:
                for box in local.boxes:
                    if box.first:
                        contribution[box.whole] = _wide(local)[box.local]
        both = torch.stack([contribution, contribution.abs()]).numpy()
        mean, magnitude = torch.from_numpy(job.channel.sum(both)) / divisor
        whole = _Whole(mean, magnitude, contribution)
        fits += [_fit(subject, local, whole, own) for local in reduced if local.name == name and all(local.sizes)]
    everyone = [fit for theirs in job.channel.gather(fits) for fit in theirs]
    return job.channel.on_root(lambda: _judge(subject, step, everyone, own, suspects.everything))


def world_size_factor(factor: float, size: int, tolerance: float) -> tuple[str, str] | None:
    """The cause and the advice, where a gradient is off by the number of data ranks."""
    if size > 1 and abs(factor / size - 1) < tolerance:
        cause = f"The gradient is too large by the world size, {size}: it was summed over the ranks and not averaged."
        return cause, "Divide by the world size after all_reduce, or reduce with ReduceOp.AVG."
    if size > 1 and abs(factor * size - 1) < tolerance:
        cause = f"The gradient is too small by the world size, {size}: it was averaged twice."
        return cause, "DistributedDataParallel and FSDP average already; remove the second division."
    return None


# Each cause's code, its explanation, and what to try.
CAUSES = {
    "corrupt_contribution": (
        "The gap is a multiple of those ranks' own gradient: their share was dropped from the reduction, or "
        "misweighted.",
        "Look for rank-dependent code before the all-reduce; run `hpcddp doctor`.",
    ),
    "wrong_reduction": (
        "The reduction gave a wrong result, and the same one to every peer. The evidence is ambiguous: a faulty "
        "collective, a lossy communication hook, or code that changes the gradients before or after the reduction.",
        "Clip only after the reduction. If the script means to add to its gradients, run it without the audit; "
        "if nothing touches them, run `hpcddp doctor`.",
    ),
    "wrong_clipping": (
        "Ranks scaled their parts of one gradient by different factors: each clipped by its own shard's norm.",
        "Clip by the global norm: pass the sharded parameters themselves to clip_grad_norm_.",
    ),
    "gradient_rescaled": (
        "Gradients were rescaled after the reduction. The evidence is ambiguous: clipping by group and "
        "normalising by a count both look like this.",
        "If the script does neither, look at its communication hook.",
    ),
    "gradient_scaled": (
        "These gradients were scaled by a factor that neither the reduction nor the clipping accounts for.",
        "Look for hooks on these gradients; run `hpcddp doctor`.",
    ),
}


def _judge(
    subject: Subject, step: int, fits: list[_Fit], own: OwnGradients, everything: bool
) -> tuple[list[Finding], list[Finding]]:
    job = subject.job
    bad = [fit for fit in fits if fit.kind in ("scaled", "wrong")]
    if not bad:
        return [], []
    all_ranks, tensors = list(range(job.size)), list(dict.fromkeys(fit.name for fit in bad))

    def report(code: str, ranks: list[int], evidence: str, cause: tuple[str, str] | None = None) -> list[Finding]:
        return [finding(job.topology, "reduction", code, step, ranks, tensors, evidence, cause or CAUSES[code])]

    wrong = [fit for fit in bad if fit.kind == "wrong"]
    if wrong:
        worst = max(wrong, key=lambda fit: fit.error)
        evidence = (
            f"The reduced gradient of {worst.name} is off the mean of the ranks' own by {worst.error:.3g} of its "
            "largest value, far beyond rounding."
        )
        named = sorted({fit.rank for fit in wrong if fit.follows_own})
        if named and len(named) < job.size:
            return report("corrupt_contribution", named, evidence), []
        return report("wrong_reduction", sorted({fit.rank for fit in wrong}), evidence), []

    low, high = min(fit.factor for fit in bad), max(fit.factor for fit in bad)
    span = f"{low:.6g} to {high:.6g}" if high > low * 1.001 else f"{low:.6g}"
    evidence = f"The reduced gradient is {span} times the mean of the ranks' own."
    by_name: dict[str, list[float]] = {}
    for fit in fits:
        by_name.setdefault(fit.name, []).append(fit.factor)
    if any(max(factors) - min(factors) > 1e-3 * abs(max(factors)) for factors in by_name.values()):
        return report("wrong_clipping", all_ranks, evidence), []
    in_script = own.factor is None
    uniform = high - low <= 1e-3 * abs(high)
    accumulated = in_script and abs(low * own.passes - 1) < 1e-4  # the mean over accumulated batches
    cause = world_size_factor(bad[0].factor, len(set(subject.data_ranks)), 1e-5 if high < 1 else 1e-2)
    if uniform and not accumulated and cause is not None:
        return report("world_size_factor", all_ranks, evidence, cause), []
    if in_script and low > 0 and high <= 1 and uniform and everything:
        return [], []  # clipped or unscaled
    if in_script and low > 0 and (high <= 1 or (uniform and everything)):
        return [], report("gradient_rescaled", all_ranks, evidence)
    return report("gradient_scaled", all_ranks, evidence), []
