"""The rows that the benchmarks print."""

import statistics

from benchmarks.turns import ratio

HEADER = "| Measure | Beside | Target | Ratio (quartiles) | | Medians |\n|---|---|---|---|---|---|"
failures = []  # a missed target is none, but a ratio between different results is


def show(measure, beside, target, value, detail=""):
    """`value` is a median with its quartiles, or why there is none. `target` is such as "≤ 0.75", or empty."""
    if isinstance(value, str):
        figure, verdict = value, ""
    else:
        figure = f"{value[0]:.3g}" + (f" ({value[1]:.3g} to {value[2]:.3g})" if value[1] != value[2] else "")
        met = target and (value[0] <= float(target[1:]) if target[0] == "≤" else value[0] >= float(target[1:]))
        verdict = "met" if met else "missed" if target else ""
    print(f"| {measure} | {beside} | {target} | {figure} | {verdict} | {detail} |", flush=True)


def versus(measure, beside, target, ours, theirs, per=1, faster=False, note=""):
    """Two lists of seconds, of which each covers `per` repeats."""
    detail = " against ".join(
        f"{1000 * statistics.median(each) / per:,.{2 if statistics.median(each) / per < 0.1 else 0}f} ms"
        for each in (ours, theirs)
    )
    show(measure, beside, target, ratio(theirs, ours) if faster else ratio(ours, theirs), detail + note)


def same_loss(measure, ours, theirs, allowed):
    """A note for the row. Losses that are further apart than `allowed` fail the run."""
    if abs(ours - theirs) <= allowed:
        return f"; loss {ours:.5g} against {theirs:.5g}"
    failures.append(f"{measure}: the losses differ, {ours:.6g} against {theirs:.6g}")
    return f"; THE LOSSES DIFFER, {ours:.5g} against {theirs:.5g}"


def versus_steps(measure, beside, target, ours, theirs):
    """Two results of a race in which both sides took the same steps on the same samples."""
    note = same_loss(measure, ours.loss, theirs.loss, 1e-3 * abs(theirs.loss))
    versus(measure, beside, target, ours.seconds, theirs.seconds, note=note)
