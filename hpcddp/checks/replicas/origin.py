"""Tracing a NaN that all ranks hold back to the one whose own gradient had it first, or was the outlier before it."""

import math
from dataclasses import replace

from hpcddp.checks.health.mistakes import CAUSES
from hpcddp.checks.health.peaks import culprits
from hpcddp.checks.interval import Moment
from hpcddp.checks.subject import Subject
from hpcddp.errors import Finding

_VAGUE = ("nan_everywhere", "nan_unknown")
_AFTERMATH_STEPS = 50  # in which a huge update may still end in an overflow
_FIRST_NAN = (
    "The forward or backward pass on those ranks left the range of numbers. The evidence is ambiguous: a NaN in their "
    "batch, arithmetic such as log(0) or 0/0 on it, or a device that miscalculated.",
    "Run again with --audit --parity-every 1, which tells a NaN in the data. If it does not come back at this step, "
    "run `hpcddp doctor` on that host.",
)


def with_origin(subject: Subject, found: Finding | None, moment: Moment) -> Finding | None:
    """Every rank must call it. Rank 0 gives the finite check's finding, and gets it back with any culprit."""
    loop = subject.loop
    if loop is None or loop.peaks is None:
        return found
    reports = subject.job.channel.gather((loop.peaks.read(), loop.cohort))
    if found is None or found.code not in _VAGUE:
        return found
    peaks, cohorts = zip(*reports)
    recent = (moment.since or 0) - _AFTERMATH_STEPS
    culprit = next((each for each in culprits(peaks, subject.data_ranks, cohorts) if each.peak.step > recent), None)
    if culprit is None:
        return found
    code = "nan_origin" if culprit.peak.value == math.inf else "gradient_outlier"
    cause, advice = _FIRST_NAN if code == "nan_origin" else CAUSES[code]
    return replace(
        found,
        code=code,
        step=culprit.peak.step,
        ranks=culprit.ranks,
        hosts=subject.job.topology.hosts_of(culprit.ranks),
        evidence=f"{culprit} The check at step {moment.step} found NaN or infinity in what it was reduced into.",
        cause=cause,
        advice=advice,
    )
