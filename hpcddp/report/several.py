"""What a page about several runs has beside their curves: each run's verdict, and the settings that differ."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from hpcddp.config.options import Options, flag
from hpcddp.errors import UsageError, counted
from hpcddp.report.curves import run_style
from hpcddp.report.folder import Run, as_text, flatten, read_run
from hpcddp.report.markup import Markup, join, table, tag
from hpcddp.report.verdict import outcome

MOST_RUNS = 24  # as many as `run_style` can tell apart


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Each of these runs once, named by as much of its path as tells it from the others."""
    distinct: dict[Path, Path] = {}
    for folder in folders:
        distinct.setdefault(Path(os.path.realpath(folder)), folder)
    if len(distinct) > MOST_RUNS:
        raise UsageError(f"{len(distinct):,} runs are too many to tell apart in one plot; give at most {MOST_RUNS}.")
    runs = [read_run(folder) for folder in distinct.values()]
    paths = [Path(os.path.abspath(folder)) for folder in distinct.values()]
    for run, path in zip(runs, paths):
        others = [other.parts for other in paths if other != path]
        tails = (path.parts[-length:] for length in range(1, len(path.parts) + 1))
        run.name = str(Path(*next(tail for tail in tails if all(other[-len(tail) :] != tail for other in others))))
    return runs


def verdicts(runs: Sequence[Run]) -> Markup:
    """The page's headline, and a row for each run."""
    rows, tones = [], set()
    headlines: Counter[str] = Counter()
    for label, run in zip(_labels(runs), runs):
        tone, headline, sentence = outcome(run)
        tones.add(tone)
        headlines[headline] += 1
        steps = run.result.get("steps", run.metrics[-1]["step"] if run.metrics else None)
        ranks = run.result.get("world_size", run.config.get("world_size"))
        verdict = join([tag("span", headline, class_=f"badge {tone}"), " ", tag("span", sentence, class_="quiet")])
        numbers = [f"{count:,}" if isinstance(count, int) else None for count in (steps, ranks)]
        rows.append([label, verdict, *numbers, run.result.get("strategy")])
    gravest = next(tone for tone in ("bad", "unsure", "good") if tone in tones)
    summary = " ".join(f"{headline}: {count}." for headline, count in headlines.items())
    lines = [tag("p", "hpcddp", class_="quiet"), tag("h1", counted(len(runs), "run")), tag("p", summary)]
    header = tag("header", *lines, class_=gravest)
    return join([header, table(["Run", "Verdict", "Steps", "Ranks", "Strategy"], rows)])


def differences(runs: Sequence[Run]) -> Markup:
    """The section of the options, and then of the rest of the set-up, in which the runs differ."""
    options = [_options(run) if run.config else None for run in runs]
    setups = [_setup(run) if run.config else None for run in runs]
    # A run from before an option existed did what its default does.
    defaults = {flag(spec.name): spec.default for spec in fields(Options)}
    labels = _labels(runs)
    parts = []
    if rows := _differing(options, defaults):
        parts.append(table(["Option", *labels], rows, "settings"))
    else:
        parts.append(tag("p", "The recorded options are the same.", class_="quiet"))
    if rows := _differing(setups, {}):
        parts.append(table(["Set-up", *labels], rows, "settings"))
    return tag("section", tag("h2", "What differs"), *parts)


def _labels(runs: Sequence[Run]) -> list[Markup]:
    swatches = (tag("i", class_=run_style(position)) for position in range(len(runs)))
    return [tag("b", swatch, run.name, title=run.folder) for swatch, run in zip(swatches, runs)]


def _options(run: Run) -> dict[str, Any]:
    """The core options and the workload's fields, by their flags. Every run has an `--out` of its own."""
    options = {flag(name): value for name, value in (run.config.get("options") or {}).items()}
    for name, value in (run.config.get("workload") or {}).items():
        label = flag(name) if run.config.get("command") == "train" else name  # a script and its arguments have none
        options[f"{label} (the workload's)" if label in options else label] = value
    options.pop("--out", None)
    return options


def _setup(run: Run) -> dict[str, Any]:
    setup = {key: value for key, value in run.config.items() if key not in ("format", "options", "workload", "hosts")}
    return {name: value for name, value in flatten(setup) if not name.startswith("environment.SLURM_JOB_")}


def _differing(settings: Sequence[dict[str, Any] | None], defaults: dict[str, Any]) -> list[Iterable[object]]:
    """A row for each name whose value differs. A run without a config.json, which is None here, has no say."""
    known = [each for each in settings if each is not None]
    rows: list[Iterable[object]] = []
    for name in dict.fromkeys(name for each in known for name in each):
        first, *others = (each.get(name, defaults.get(name)) for each in known)
        if any(other != first for other in others):
            rows.append([name, *(_cell(each or {}, name) for each in settings)])
    return rows


def _cell(settings: dict[str, Any], name: str) -> str:
    if settings.get(name) is None:
        return tag("span", "not given" if name in settings else "not recorded", class_="quiet")
    return as_text(settings[name])
