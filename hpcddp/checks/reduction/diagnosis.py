"""The audit's closer look: whole tensors against their exact mean, and what explains the gap."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hpcddp.checks.replicas.causes import finding
from hpcddp.errors import Finding
from hpcddp.launch.job import Job
from hpcddp.tensors.host import to_host
from hpcddp.tensors.placement import LocalTensor


@dataclass(frozen=True)
class ExpectedScale:
    """The reduced gradient should be `factor` times the sum of the local ones, over the sum of the `count`s."""

    count: float
    factor: float | None  # None in a user's loop, which may have clipped or unscaled by any amount
    passes: int = 1


@dataclass(frozen=True)
class _Fit:
    name: str
    rank: int
    kind: str  # exact, scaled, edited or wrong
    factor: float
    error: float  # the largest, relative to the largest expected value
    own: bool  # the gap is a multiple of this rank's own gradient


def _fit(job: Job, piece: LocalTensor, mean: Tensor, magnitude: Tensor, local: Tensor, claim: ExpectedScale) -> _Fit:
    found, mean, local = piece.host().double(), mean[piece.box], local[piece.box]
    spacing = torch.finfo(piece.tensor.dtype).eps
    if claim.factor is None:  # a communication hook may have reduced in 16 bits
        for narrow in (torch.bfloat16, torch.float16):
            if torch.equal(found.to(narrow).double(), found):
                spacing = max(spacing, torch.finfo(narrow).eps)
                magnitude = magnitude.clamp(min=torch.finfo(narrow).smallest_normal)
    # Each addition is off by at most half a spacing of the magnitudes summed so far.
    bound = (job.size + 4 * claim.passes + 4) * spacing * magnitude.max().item()

    def near(values: Tensor, factor: float) -> bool:
        return bool((found - values).abs().max() <= abs(factor) * bound)

    claimed = 1.0 if claim.factor is None else claim.factor
    energy, peak = (mean * mean).sum().item(), found.abs().max().item()
    factor = (found * mean).sum().item() / energy if energy else claimed
    if near(claimed * mean, claimed):
        kind, factor = "exact", claimed
    elif factor and near(factor * mean, factor):
        kind = "scaled"
    else:
        edits = (mean.clamp(-peak, peak), mean * (found != 0))  # clipped by value, or masked
        kind = "edited" if claim.factor is None and any(near(each, 1) for each in edits) else "wrong"
    gap = found - claimed * mean
    own = (gap * local).sum() ** 2 > 0.9999 * (gap * gap).sum() * (local * local).sum()
    return _Fit(
        piece.name,
        job.rank,
        kind,
        factor / claimed,
        gap.abs().max().item() / (claimed * mean.abs().max().item() or 1),
        bool(own),
    )


def examine(
    job: Job,
    step: int,
    shapes: dict[str, tuple[int, ...]],
    local: dict[str, Tensor],
    reduced: list[LocalTensor],
    claim: ExpectedScale,
    divisor: float,
    all_tensors: bool,
) -> tuple[list[Finding], list[Finding]]:
    """Findings and warnings for the suspect tensors in `shapes`. Every rank must call it, and gets the same."""
    held, fits = {piece.name: piece for piece in reduced}, []
    for name, shape in shapes.items():
        job.progress.mark("auditing the reduction")
        own = to_host(local[name]).double() if name in local else torch.zeros(shape, dtype=torch.float64)
        mean, magnitude = torch.from_numpy(job.channel.sum(torch.stack([own, own.abs()]).numpy())) / divisor
        if name in held and held[name].host().numel():
            fits.append(_fit(job, held[name], mean, magnitude, own, claim))
    everyone = [fit for theirs in job.channel.gather(fits) for fit in theirs]
    verdict: tuple[list[Finding], list[Finding]] = job.channel.on_root(
        lambda: _judge(job, step, everyone, claim, all_tensors)
    )
    return verdict


def world_size_factor(factor: float, size: int, tolerance: float) -> tuple[str, str] | None:
    """The cause and the advice, where a gradient is off by the number of ranks."""
    if size > 1 and abs(factor / size - 1) < tolerance:
        cause = f"The gradient is too large by the world size, {size}: it was summed over the ranks and not averaged."
        return cause, "Divide by the world size after all_reduce, or reduce with ReduceOp.AVG."
    if size > 1 and abs(factor * size - 1) < tolerance:
        cause = f"The gradient is too small by the world size, {size}: it was averaged twice."
        return cause, "DistributedDataParallel and FSDP average already; remove the second division."
    return None


def _judge(
    job: Job, step: int, fits: list[_Fit], claim: ExpectedScale, all_tensors: bool
) -> tuple[list[Finding], list[Finding]]:
    bad = [fit for fit in fits if fit.kind in ("scaled", "wrong")]
    if not bad:
        return [], []
    everyone, tensors = list(range(job.size)), list(dict.fromkeys(fit.name for fit in bad))

    def report(code: str, ranks: list[int], evidence: str, cause: str, advice: str) -> list[Finding]:
        return [finding(job.topology, "reduction", code, step, ranks, tensors, evidence, (cause, advice))]

    if wrong := [fit for fit in bad if fit.kind == "wrong"]:
        worst = max(wrong, key=lambda fit: fit.error)
        evidence = (
            f"The reduced gradient of {worst.name} is off the mean of the ranks' own by {worst.error:.3g} of its "
            "largest value, far beyond rounding."
        )
        named = sorted({fit.rank for fit in wrong if fit.own})
        if named and len(named) < job.size:
            cause = (
                "The gap is a multiple of those ranks' own gradient: their share was dropped from the reduction, or "
                "misweighted."
            )
            return report(
                "corrupt_contribution",
                named,
                evidence,
                cause,
                "Look for rank-dependent code before the all-reduce; run `hpcddp doctor`.",
            ), []
        cause = (
            "The reduction gave a wrong result, and the same one to every peer. The evidence is ambiguous: a faulty "
            "collective, a lossy communication hook, or code that changes the gradients before or after the reduction."
        )
        return report(
            "wrong_reduction",
            sorted({fit.rank for fit in wrong}),
            evidence,
            cause,
            "Clip only after the reduction. If the script means to add to its gradients, run it without the audit; "
            "if nothing touches them, run `hpcddp doctor`.",
        ), []
    factors = [fit.factor for fit in bad]
    low, high = min(factors), max(factors)
    evidence = (
        f"The reduced gradient is {low:.6g}{f' to {high:.6g}' if high > low * 1.001 else ''} times the mean of the "
        "ranks' own."
    )
    by_name: dict[str, list[float]] = {}
    for fit in fits:
        by_name.setdefault(fit.name, []).append(fit.factor)
    if any(max(each) - min(each) > 1e-3 * abs(max(each)) for each in by_name.values()):
        cause = "Ranks scaled their parts of one gradient by different factors: each clipped by its own shard's norm."
        return report(
            "wrong_clipping",
            everyone,
            evidence,
            cause,
            "Clip by the global norm: pass the sharded parameters themselves to clip_grad_norm_.",
        ), []
    uniform = high - low <= 1e-3 * abs(high)
    accumulated = claim.factor is None and abs(low * claim.passes - 1) < 1e-4  # the mean over accumulated batches
    if uniform and not accumulated and (why := world_size_factor(factors[0], job.size, 1e-5 if high < 1 else 1e-2)):
        return report("world_size_factor", everyone, evidence, *why), []
    if claim.factor is None and low > 0 and high <= 1 and uniform and all_tensors:
        return [], []  # clipped or unscaled
    if claim.factor is None and low > 0 and (high <= 1 or (uniform and all_tensors)):
        cause = (
            "Gradients were rescaled after the reduction. The evidence is ambiguous: clipping by group and "
            "normalising by a count both look like this."
        )
        return [], report(
            "gradient_rescaled",
            everyone,
            evidence,
            cause,
            "If the script does neither, look at its communication hook.",
        )
    cause = "These gradients were scaled by a factor that neither the reduction nor the clipping accounts for."
    return report(
        "gradient_scaled", everyone, evidence, cause, "Look for hooks on these gradients; run `hpcddp doctor`."
    ), []
