"""The sections on how the run went: curves over its steps, and time and memory by rank."""

import math
from typing import Any

import numpy as np

from hpcddp.errors import format_bytes, name_ranks, name_some
from hpcddp.report.charts import MOST_BARS, MOST_POINTS, Series, bars, curve, short
from hpcddp.report.folder import Run, number
from hpcddp.report.markup import Markup, join, legend, tag

# A rank this much slower than the median is beyond the jitter of healthy ones.
STRAGGLER = 1.25


def curves(run: Run) -> Markup:
    """The section of metrics over steps."""
    if not run.metrics:
        why = "No metrics were logged: the run did not reach a logged step, or the loop is a script's own (hpcddp run)."
        return tag("section", tag("h2", "Training"), tag("p", why, class_="quiet"))
    marks = {number(finding.get("step")) for key in ("findings", "transient") for finding in run.findings(key)}
    marks = {step for step in marks if not math.isnan(step)}
    ends = [run.metrics[0]["step"], run.metrics[-1]["step"], *marks]
    evaluations = [line["eval"] | {"step": line["step"]} for line in run.metrics if isinstance(line.get("eval"), dict)]
    scores = dict.fromkeys(key for line in evaluations for key in line if key not in ("step", "loss", "samples"))
    memory = _series(run.metrics, "peak_memory_bytes")
    unit, size = _byte_unit(memory.values)
    plots = [
        ("Loss", [_series(run.metrics, "loss"), _series(evaluations, "loss", "second")], False),
        ("Throughput, samples per second", [_series(run.metrics, "samples_per_second")], True),
        (f"Peak memory of the largest rank, {unit}", [Series(memory.steps, memory.values / size)], True),
        ("Gradient norm", [_series(run.metrics, "grad_norm")], False),
        ("Throughput, tokens per second", [_series(run.metrics, "tokens_per_second")], True),
        ("Learning rate", [_series(run.metrics, "lr")], True),
        *((f"Held-out {key}", [_series(evaluations, key, "second")], False) for key in scores),
    ]
    figures = []
    for title, candidates, zero in plots:
        if series := [one for one in candidates if len(one.steps)]:
            caption = tag("figcaption", title, tag("span", f"last: {short(series[0].values[-1])}"))
            key = legend(("first", "training"), ("second", "held out")) if len(series) > 1 else None
            figures.append(
                tag("figure", caption, curve(title, series, (min(ends), max(ends)), sorted(marks), zero), key)
            )
    notes = [
        "Lines are means over neighbouring steps; bands reach the extremes. " * (len(run.metrics) > MOST_POINTS),
        "A dashed line marks a finding. " * bool(marks),
        "Red ticks mark values that are not finite." * any(np.isnan(s.values).any() for _, ss, _ in plots for s in ss),
    ]
    return tag("section", tag("h2", "Training"), tag("p", *notes, class_="quiet"), tag("div", *figures, class_="plots"))


def _series(lines: list[dict[str, Any]], key: str, style: str = "first") -> Series:
    having = [line for line in lines if key in line]
    steps = np.array([line["step"] for line in having], float)
    return Series(steps, np.array([number(line[key]) for line in having], float), style)


def _byte_unit(values: np.ndarray) -> tuple[str, int]:
    return ("GiB", 1 << 30) if np.nan_to_num(values).max(initial=0) >= 1 << 30 else ("MiB", 1 << 20)


def by_rank(run: Run) -> Markup | None:
    """The section of time and memory by rank."""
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
        (unit, size), largest = _byte_unit(memory), int(np.nanargmax(memory))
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
