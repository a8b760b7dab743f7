"""Reading a run's folder in whatever state it is in. What cannot be read becomes a notice on the page."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcddp.errors import UsageError, counted

FORMAT = 1

# The types that the page relies on. A list gives the type of its items, and "*" stands for every key of an object.
FINDING = {"step": int, "ranks": [int], "hosts": [str], "tensors": [str], "module": str}
SHAPES: dict[str, dict[str, Any]] = {
    "config.json": {"hosts": list, "options": dict, "workload": dict},
    "ranks.json": {"hosts": [str], "compute_seconds": list, "step_seconds": list, "peak_memory_bytes": list},
    "result.json": {
        "world_size": int,
        "checks": {"*": {"steps": int, "tensors": int, "bytes": int, "coverage": {"not_compared": [str]}}},
        "findings": [FINDING],
        "warnings": [FINDING],
        "transient": [FINDING],
        "suspect_hosts": [str],
        "error": dict,
    },
}


@dataclass
class Run:
    folder: Path
    name: str
    config: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] = field(default_factory=dict)
    ranks: dict[str, Any] = field(default_factory=dict)
    metrics: list[dict[str, Any]] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def findings(self, key: str) -> list[dict[str, Any]]:
        """Those under `findings`, `warnings` or `transient`."""
        return self.result.get(key) or []


def read_run(folder: Path) -> Run:
    """As much of a run's folder as can be read."""
    if not folder.is_dir():
        state = "is a file" if folder.exists() else "does not exist"
        raise UsageError(f"{folder} {state}; give a run's folder, the one that --out named.")
    if not any((folder / name).exists() for name in ("config.json", "result.json", "metrics.jsonl", "parity")):
        inside = sorted(folder.glob("*/config.json"))
        example = f", such as {inside[-1].parent}" if inside else ", the one that --out named"
        raise UsageError(f"{folder} has no config.json, result.json or metrics.jsonl; give a run's folder{example}.")
    run = Run(folder, folder.resolve().name)
    run.config, run.result, run.ranks = (_read_json(run, f"{name}.json") for name in ("config", "result", "ranks"))
    run.history = _read_lines(run, "history.jsonl")
    for line in _read_lines(run, "metrics.jsonl", needs="step"):
        # After a resume or a rollback the steps go back, and what was logged beyond that point no longer counts.
        while run.metrics and run.metrics[-1]["step"] > line["step"]:
            run.metrics.pop()
        if run.metrics and run.metrics[-1]["step"] == line["step"]:
            line = run.metrics.pop() | line
        run.metrics.append(line)
    return run


def number(value: object) -> float:
    """A value from a JSON file as a float, with NaN for null and for anything else that cannot be plotted."""
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else math.nan


def flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of nested objects, under names with dots."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def as_text(value: object) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _read_bytes(run: Run, name: str) -> bytes | None:
    try:
        return (run.folder / name).read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        run.notices.append(f"{name} could not be read: {error.strerror}.")
        return None


def _parse(data: bytes) -> dict[str, Any] | None:
    try:
        content = json.loads(data.decode())
    except ValueError:
        return None
    return content if isinstance(content, dict) else None


def _read_json(run: Run, name: str) -> dict[str, Any]:
    if (data := _read_bytes(run, name)) is None:
        return {}
    if (content := _parse(data)) is None:
        run.notices.append(f"{name} is not a complete JSON object, and was left out.")
        return {}
    if number(content.get("format")) > FORMAT:
        raise UsageError(
            f"{run.folder / name} has format {content['format']}, newer than the {FORMAT} that this release reads; "
            "upgrade hpcddp."
        )
    for key, shape in SHAPES[name].items():
        if content.get(key) is not None and not _fits(content[key], shape):
            run.notices.append(f"In {name}, `{key}` does not follow the format, and was left out.")
            del content[key]
    return content


def _fits(value: object, shape: Any) -> bool:
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    if not isinstance(shape, dict):
        return isinstance(value, shape)
    if not isinstance(value, dict):
        return False
    if "*" in shape:
        return all(_fits(item, shape["*"]) for item in value.values())
    return all(value.get(key) is None or _fits(value[key], inner) for key, inner in shape.items())


def _read_lines(run: Run, name: str, needs: str | None = None) -> list[dict[str, Any]]:
    *complete, last = (_read_bytes(run, name) or b"").split(b"\n")
    parsed = [_parse(line) for line in complete if line.strip()]
    # A last line without its newline is still being written, which is no damage.
    if (final := _parse(last)) is not None:
        parsed.append(final)
    lines = [line for line in parsed if line is not None and (needs is None or math.isfinite(number(line.get(needs))))]
    if len(lines) < len(parsed):
        run.notices.append(f"{counted(len(parsed) - len(lines), 'unreadable line')} of {name} left out.")
    return lines
