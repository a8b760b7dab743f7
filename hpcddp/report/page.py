"""The page as a whole, and writing it."""

import os
from collections.abc import Iterable, Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path

from hpcddp import __version__
from hpcddp.errors import UsageError
from hpcddp.report.curves import curves, overlaid_curves
from hpcddp.report.divergence import divergence
from hpcddp.report.folder import Run, as_text, flatten
from hpcddp.report.markup import Markup, pairs, tag
from hpcddp.report.ranks import by_rank
from hpcddp.report.several import differences, read_runs, verdicts
from hpcddp.report.verdict import checks, findings, verdict

# The policy makes the browser refuse scripts and the network, whatever text the run's files hold.
HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def write_report(folders: Sequence[Path], out: Path | None = None) -> Path:
    """Write the page about one run or several, by default into the first one's folder, and return its path."""
    runs = read_runs(folders)
    out = out or folders[0] / ("report.html" if len(runs) == 1 else "comparison.html")
    page = _one_run(runs[0]) if len(runs) == 1 else _several_runs(runs)
    # A browser that reloads the page of a running job never sees half of it.
    partial = out.parent / f".{out.name}.{os.getpid()}"
    try:
        try:
            partial.write_text(page, encoding="utf-8", errors="backslashreplace")
            partial.replace(out)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}; name a file elsewhere with --out.") from None
    return out


def _one_run(run: Run) -> str:
    sections = [findings(run), divergence(run), checks(run), curves(run), by_rank(run), _setup(run)]
    return _page(run.name, verdict(run), run.notices, sections)


def _several_runs(runs: Sequence[Run]) -> str:
    notices = [f"{run.name}: {notice}" for run in runs for notice in run.notices]
    title = ", ".join(run.name for run in runs)
    return _page(title, verdicts(runs), notices, [differences(runs), overlaid_curves(runs)])


def _page(title: str, top: Markup, notices: Iterable[str], sections: Iterable[Markup | None]) -> str:
    shown = [tag("p", notice, class_="notice unsure") for notice in notices]
    written = f"Written by hpcddp {__version__} on {datetime.now().astimezone():%Y-%m-%d at %H:%M %Z}."
    style = Markup(files("hpcddp.report").joinpath("page.css").read_text(encoding="utf-8"))
    head = tag("head", HEAD, tag("title", f"{title}: hpcddp report"), tag("style", style))
    body = tag("body", top, *shown, *sections, tag("footer", written, class_="quiet"))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _setup(run: Run) -> Markup | None:
    groups = {key: value for key, value in run.config.items() if isinstance(value, dict)}
    general = {key: value for key, value in run.config.items() if key not in groups and key != "format"}
    general |= {key: run.result[key] for key in ("resumed_from", "skipped_steps") if run.result.get(key)}
    history = {str(number): as_text(event) for number, event in enumerate(run.history, 1)}
    parts = []
    for title, settings in (("job", general), *groups.items(), ("history", history)):
        if rows := [(name, as_text(value)) for name, value in flatten(settings)]:
            parts.append(tag("details", tag("summary", title.capitalize()), pairs(rows, "rows settings")))
    return tag("section", tag("h2", "Set-up"), *parts) if parts else None
