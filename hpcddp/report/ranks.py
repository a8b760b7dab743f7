"""The section of time and memory by rank."""

import math

import numpy as np

from hpcddp.errors import format_bytes, name_ranks, name_some
from hpcddp.report.charts import MOST_BARS, bars, byte_unit, short
from hpcddp.report.folder import Run, number
from hpcddp.report.markup import Markup, join, legend, tag

# A rank this much slower than the median is beyond the jitter of healthy ones.
STRAGGLER = 1.25


def by_rank(run: Run) -> Markup | None:
    """A bar for each rank, with stragglers marked."""
    hosts = run.ranks.get("hosts") or []
    compute, step, memory = (
        _by_rank(run, key, len(hosts)) for key in ("compute_seconds", "step_seconds", "peak_memory_bytes")
    )

    def who(rank: int) -> str:
        return f"rank {rank} on {hosts[rank]}"

    figures = []
    timed = [("forward and backward", compute), ("whole step", step)]
    if timed := [(label, 1000 * values) for label, values in timed if np.isfinite(values).any()]:
        # Every rank waits for the slowest, so only the time before the reduction tells them apart.
        label, front = timed[0]
        median, slowest = float(np.nanmedian(front)), int(np.nanargmax(front))
        slow = front > STRAGGLER * median
        summary = f"{label}: median {short(median, 3)}, slowest {short(front[slowest], 3)} ({who(slowest)})"
        keys = [("first", label), *(("behind", other) for other, _ in timed[1:])]
        if ranks := np.flatnonzero(slow).tolist():
            where = name_some(list(dict.fromkeys(hosts[rank] for rank in ranks)))
            keys.append(("flagged", f"over {STRAGGLER} times the median: {name_ranks(ranks)} on {where}"))
        chart = bars(
            "Step time by rank",
            [values for _, values in reversed(timed)],
            slow,
            lambda rank: f"{who(rank)}: " + ", ".join(f"{name} {short(ms[rank])} ms" for name, ms in timed),
        )
        figures.append(tag("figure", tag("figcaption", "Step time, ms", tag("span", summary)), chart, legend(*keys)))
    if np.isfinite(memory).any():
        (unit, size), largest = byte_unit(memory), int(np.nanargmax(memory))
        summary = f"largest {format_bytes(memory[largest])} ({who(largest)})"
        chart = bars(
            "Peak memory by rank",
            [memory / size],
            np.zeros(len(hosts), bool),
            lambda rank: f"{who(rank)}: {short(memory[rank] / size)} {unit}",
        )
        figures.append(tag("figure", tag("figcaption", f"Peak memory, {unit}", tag("span", summary)), chart))
    if not figures:
        return None
    share = math.ceil(len(hosts) / MOST_BARS)
    note = tag("p", f"Each bar is the highest of {share} neighbouring ranks.", class_="quiet") if share > 1 else None
    return tag("section", tag("h2", "By rank"), note, join(figures))


def _by_rank(run: Run, key: str, size: int) -> np.ndarray:
    values = np.full(size, np.nan)
    given = [number(value) for value in (run.ranks.get(key) or [])[:size]]
    values[: len(given)] = given
    return values
