"""Curves over steps and bars over ranks, as SVG whose size does not grow with the run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hpcddp.report.markup import Markup, join, tag

MOST_POINTS = 300
MOST_BARS = 256


@dataclass
class Series:
    steps: np.ndarray
    values: np.ndarray  # NaN where the value was not finite
    style: str = "first"
    label: str = ""


@dataclass
class Axis:
    """Values from `low` to `high` onto pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    log: bool = False

    def __call__(self, value: float) -> float:
        low, high, at = (math.log10(v) if self.log else v for v in (self.low, self.high, value))
        return float(self.start + (at - low) / (high - low) * (self.end - self.start))

    def ticks(self, whole: bool = False) -> list[float]:
        if self.log:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            return [10.0**power for power in powers[:: math.ceil(len(powers) / 6)]]
        rough = (self.high - self.low) / 6
        unit = 10.0 ** math.floor(math.log10(rough))
        step = max(float(whole), next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough))
        return [count * step for count in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def short(value: float, digits: int = 4) -> str:
    """`0.0123`, `12.5k`, `3M`."""
    if math.isnan(value):
        return "not finite"
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e3 * size and abs(value) >= 1e4:
            return f"{value / size:.{digits}g}{suffix}"
    return f"{value:.{digits}g}"


def byte_unit(values: np.ndarray) -> tuple[str, int]:
    """The unit that suits these numbers of bytes, and its size."""
    return ("GiB", 1 << 30) if np.nan_to_num(values).max(initial=0) >= 1 << 30 else ("MiB", 1 << 20)


def svg(width: int, height: int, label: str, *parts: object) -> Markup:
    """A picture with a label for screen readers."""
    return tag("svg", *parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=label)


def curve(
    title: str, series: Sequence[Series], steps: tuple[float, float], marks: Mapping[float, str], zero: bool
) -> Markup:
    """`marks` label the steps with a finding. Without `zero` the axis fits the values, on a log scale if need be."""
    x = Axis(steps[0], max(steps[1], steps[0] + 1), 58, 505)
    y = _value_axis(np.concatenate([one.values for one in series]), zero, 186)
    parts = [_grid(x, y), _labels(x, x.ticks(whole=True), 204, lambda tick: short(tick, 7))]
    parts.append(tag("text", "step", x=505, y=220, text_anchor="end"))
    if y.log:
        parts.append(tag("text", "log scale", x=58, y=220))
    for step, label in marks.items():
        parts.append(tag("line", tag("title", label), x1=x(step), x2=x(step), y1=y.end, y2=y.start, class_="mark"))
    parts += [_trace(one, x, y) for one in series]
    return svg(530, 224, title, *parts)


def _value_axis(values: np.ndarray, zero: bool, bottom: int) -> Axis:
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    if not zero and low > 1e-300 and high > 100 * low:
        return Axis(low / 1.3, high * 1.3, bottom, 10, log=True)
    if zero or low == high:  # a constant would otherwise get ticks that differ in the sixth digit
        low, high = min(low, 0.0), max(high, 0.0)
    margin = max(0.06 * (high - low), 1e-3 * abs(high))
    margin = margin if margin > 1e-300 else 1.0
    return Axis(low - margin if low < 0 else max(0.0, low - margin), high + margin, bottom, 10)


def _grid(x: Axis, y: Axis) -> Markup:
    return join(
        tag(
            "g",
            tag("line", x1=x.start, x2=x.end, y1=y(tick), y2=y(tick), class_="grid"),
            tag("text", short(tick, 5), x=x.start - 7, y=y(tick) + 4, text_anchor="end"),
        )
        for tick in y.ticks()
    )


def _labels(x: Axis, ticks: Sequence[float], y: float, name: Callable[[float], str]) -> Markup:
    return join(tag("text", name(tick), x=x(tick), y=y, text_anchor="middle") for tick in ticks)


def _trace(series: Series, x: Axis, y: Axis) -> Markup:
    """The mean of each bucket of steps, over a band from its least to its greatest value, so that no spike is lost."""
    count = min(MOST_POINTS, len(series.steps))
    line, upper, lower, dots, gaps = [], [], [], [], []
    pen = "M"
    for steps, values in zip(np.array_split(series.steps, count), np.array_split(series.values, count)):
        bad = np.isnan(values)
        if bad.any():
            gaps.append(f"M{x(steps[bad][0]):.1f} {y.end}v10")
        if bad.all():
            pen = "M"
            continue
        at, good = x(steps.mean()), values[~bad]
        line.append(f"{pen}{at:.1f} {y(good.mean()):.1f}h0")
        upper.append(f"{at:.1f},{y(good.max()):.1f}")
        lower.append(f"{at:.1f},{y(good.min()):.1f}")
        pen = "L"
        if count <= 60:
            tip = tag("title", f"{series.label}, step {steps[0]:,.0f}: {short(good[0], 6)}")
            dots.append(tag("circle", tip, cx=at, cy=y(good[0]), r=2.5))
    band = tag("polygon", points=" ".join(upper + lower[::-1])) if count < len(series.steps) else None
    not_finite = tag("path", tag("title", "not finite"), d="".join(gaps), class_="gap") if gaps else None
    path = tag("path", tag("title", series.label), d="".join(line))
    return tag("g", band, path, *dots, not_finite, class_=f"trace {series.style}")


def rank_labels(x: Axis, y: float) -> Markup:
    """Ticks at powers of two, since nodes hold such numbers of ranks. Rank r spans r to r + 1 on the axis."""
    size = int(x.high)
    every = 1 << max(0, math.ceil(math.log2(size / 16)))
    return _labels(x, [rank + 0.5 for rank in range(0, size, every)], y, lambda tick: str(int(tick)))


def bars(title: str, layers: Sequence[np.ndarray], flagged: np.ndarray, describe: Callable[[int], str]) -> Markup:
    """One bar per rank, the last layer in front. Where ranks share a bar it shows the one that leads that layer."""
    size = len(flagged)
    x, y = Axis(0, size, 58, min(1080, 58 + 90 * size)), _value_axis(np.concatenate(layers), True, 156)
    parts = [_grid(x, y), rank_labels(x, 174), tag("text", "rank", x=x.end, y=190, text_anchor="end")]
    share = math.ceil(size / MOST_BARS)
    front = np.nan_to_num(layers[-1])
    for first in range(0, size, share):
        rank = first + int(front[first : first + share].argmax())
        left, width = x(first), x(min(size, first + share)) - x(first)
        styles = ["behind"] * (len(layers) - 1) + ["flagged" if flagged[rank] else "first"]
        tops = [y(float(np.nan_to_num(layer[rank]))) for layer in layers]
        rects = (
            tag("rect", x=left + 0.1 * width, y=top, width=0.8 * width, height=max(0.0, y(0) - top), class_=style)
            for top, style in zip(tops, styles)
        )
        parts.append(tag("g", tag("title", describe(rank)), *rects))
    return svg(1100, 194, title, *parts)
