"""The doctor's verdict, as a table and as JSON."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from hpcddp.errors import EXIT_PARITY, EXIT_USAGE, counted, format_bytes, name_ranks, name_some

FORMAT = 1
CHECKS = (
    "launcher",
    "versions",
    "devices",
    "efa",
    "memory_lock",
    "open_files",
    "cpu_binding",
    "output",
    "backend",
    "computation",
    "speed",
    "collectives",
)
_ANSWERS = ("computation", "collectives")


@dataclass
class Row:
    check: str
    status: Literal["passed", "warning", "failed", "not_applicable", "not_run"]
    detail: str
    fix: str = ""
    ranks: Sequence[int] = ()  # those at fault


@dataclass(frozen=True)
class Timing:
    """One all-reduce."""

    bytes: int
    seconds: float
    bus_bytes_per_second: float


@dataclass
class Table:
    hosts: list[str]  # of each rank
    slurm_names: list[str]  # of each rank's node, which need not be its host name
    backend: str | None = None
    found: dict[str, Row] = field(default_factory=dict)
    timings: list[Timing] = field(default_factory=list)
    cut_short: int | None = None  # the exit status of a failure that ended the examination

    def add(self, *rows: Row) -> None:
        self.found |= {row.check: row for row in rows}

    @property
    def rows(self) -> list[Row]:
        return [self.found.get(check, Row(check, "not_run", "needs a working backend")) for check in CHECKS]

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row.status == "failed"]

    @property
    def exit_status(self) -> int:
        if self.cut_short is not None:
            return self.cut_short
        if any(row.check in _ANSWERS for row in self.failed):
            return EXIT_PARITY
        return EXIT_USAGE if self.failed else 0

    @property
    def exclude(self) -> list[str]:
        """A fault that every node has says nothing against any one of them."""
        nodes = dict.fromkeys(self.slurm_names)
        blamed = [{self.slurm_names[rank] for rank in row.ranks} for row in self.failed]
        return [node for node in nodes if any(node in each and len(each) < len(nodes) for each in blamed)]

    def hosts_of(self, row: Row) -> list[str]:
        return list(dict.fromkeys(self.hosts[rank] for rank in row.ranks))

    def as_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "exit_status": self.exit_status,
            "world_size": len(self.hosts),
            "nodes": len(set(self.slurm_names)),
            "backend": self.backend,
            "checks": {
                row.check: {
                    "status": row.status,
                    "detail": row.detail,
                    "fix": row.fix or None,
                    "ranks": list(row.ranks),
                    "hosts": self.hosts_of(row),
                }
                for row in self.rows
            },
            "all_reduce": [vars(timing) for timing in self.timings],
            "exclude": self.exclude,
        }

    def __str__(self) -> str:
        lines = [f"{'check':<13}{'status':<9}found"]
        for row in self.rows:
            word = {"failed": "FAILED", "not_applicable": "n/a", "not_run": "not run"}.get(row.status, row.status)
            where = f"{name_ranks(row.ranks)} on {name_some(self.hosts_of(row))}: " if row.ranks else ""
            lines += _wrap(f"{row.check:<13}{word:<9}", where + row.detail)
            lines += _wrap(f"{'':<13}{'fix:':<9}", row.fix)
        if self.timings:
            lines += ["", f"{'all-reduce':>10}{'latency':>13}{'bus bandwidth':>16}"]
            lines += [
                f"{format_bytes(each.bytes):>10}{each.seconds * 1e3:>10.3f} ms"
                f"{format_bytes(each.bus_bytes_per_second) + '/s':>16}"
                for each in self.timings
            ]
        warnings = sum(row.status == "warning" for row in self.rows)
        if self.failed:
            lines += ["", f"NOT READY: {', '.join(row.check for row in self.failed)} failed."]
        else:
            lines += ["", f"Training will work here{', with ' + counted(warnings, 'warning') if warnings else ''}."]
        if self.exclude:
            lines.append(f"Submit again with --exclude={','.join(self.exclude)}")
        return "\n".join(lines)


def _wrap(lead: str, text: str) -> list[str]:
    lines: list[str] = []
    for paragraph in text.splitlines():
        # An indented line is a command, which must stay whole to be pasted.
        width = len(paragraph) if paragraph.startswith(" ") else 96
        lines += textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False)
    return [(" " * len(lead) if number else lead) + line for number, line in enumerate(lines)]
