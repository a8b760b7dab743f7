"""The page as a whole, and writing it."""

import json
import os
from collections.abc import Iterator
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

from hpcddp import __version__
from hpcddp.errors import UsageError
from hpcddp.report.divergence import divergence
from hpcddp.report.folder import Run, read_run
from hpcddp.report.markup import Markup, pairs, tag
from hpcddp.report.measures import by_rank, curves
from hpcddp.report.verdict import checks, findings, verdict

# The policy makes the browser refuse scripts and the network, whatever text the run's files hold.
HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Write the page, by default into the run's folder, and return its path."""
    out = out or folder / "report.html"
    page = render(read_run(folder))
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


def render(run: Run) -> str:
    """The whole page."""
    sections = [findings(run), divergence(run), checks(run), curves(run), by_rank(run), _setup(run)]
    notices = [tag("p", notice, class_="notice unsure") for notice in run.notices]
    written = f"Written by hpcddp {__version__} on {datetime.now().astimezone():%Y-%m-%d at %H:%M %Z}."
    style = Markup(files("hpcddp.report").joinpath("page.css").read_text(encoding="utf-8"))
    head = tag("head", HEAD, tag("title", f"{run.folder.resolve().name}: hpcddp report"), tag("style", style))
    body = tag("body", verdict(run), *notices, *sections, tag("footer", written, class_="quiet"))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _setup(run: Run) -> Markup | None:
    groups = {key: value for key, value in run.config.items() if isinstance(value, dict)}
    general = {key: value for key, value in run.config.items() if key not in groups and key != "format"}
    general |= {key: run.result[key] for key in ("resumed_from", "skipped_steps") if run.result.get(key)}
    history = [(str(number), json.dumps(event, ensure_ascii=False)) for number, event in enumerate(run.history, 1)]
    parts = [
        tag("details", tag("summary", title.capitalize()), pairs(rows, "rows settings"))
        for title, rows in (
            ("job", list(_flatten(general))),
            *((key, list(_flatten(group))) for key, group in groups.items()),
            ("history", history),
        )
        if rows
    ]
    return tag("section", tag("h2", "Set-up"), *parts) if parts else None


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
