"""The rank x tensor map of a divergence: from a snapshot's digests, or from the findings where those show none."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from hpcddp.checks.replicas.vote import vote
from hpcddp.compare.reader import explaining_damage, reading, snapshots_in
from hpcddp.errors import UsageError, counted, name_ranks, name_some
from hpcddp.report.charts import Axis, rank_labels, svg
from hpcddp.report.folder import Run
from hpcddp.report.markup import Markup, legend, tag
from hpcddp.storage.hdf5 import Table, read_tables

MOST_MAPS = 3
MOST_ROWS = 40
MOST_COLUMNS = 128

# In rising order of gravity, since ranks that share a column show the gravest of their states.
UNCOMPARED, AGREES, TIED, TIED_OTHER, DIFFERS, NAMED, NOT_FINITE = range(7)
STATES = [
    ("uncompared", "not compared"),
    ("agrees", "agrees with its peers"),
    ("tied", "no majority: the first camp"),
    ("tied-other", "no majority: the others"),
    ("differs", "differs from the majority"),
    ("named", "named by a finding"),
    ("not-finite", "NaN or infinite"),
]


@dataclass
class Row:
    tensors: list[str]
    states: np.ndarray  # by rank


def divergence(run: Run) -> Markup | None:
    """The section that maps which ranks and tensors differ."""
    findings = [*run.findings("findings"), *run.findings("transient")]
    steps = {finding.get("step") for finding in findings}
    figures: dict[object, Markup] = {}
    for path in snapshots_in(run.folder)[::-1][:MOST_MAPS]:
        try:
            with reading(path) as snapshot, explaining_damage(path):
                tables, hosts = read_tables(snapshot.file), snapshot.hosts()
        except UsageError as error:
            run.notices.append(f"No map was drawn from a snapshot: {error}")
            continue
        rows, summary = _rows_from_digests(tables, snapshot.world_size, snapshot.step in steps)
        if rows:
            figures[snapshot.step] = _figure(
                f"Step {snapshot.step:,}", f"{summary}, in parity/{path.name}", rows, hosts
            )
    unmapped = [f for f in findings if f.get("step") not in figures and f.get("ranks") and f.get("tensors")]
    for step in list(dict.fromkeys(finding.get("step") for finding in unmapped))[: MOST_MAPS - len(figures)]:
        rows = _rows_from_findings([f for f in unmapped if f.get("step") == step], run.result.get("world_size") or 0)
        figures[step] = _figure(f"Step {step}", "from the findings", rows, run.ranks.get("hosts") or [])
    return tag("section", tag("h2", "Divergence"), *figures.values()) if figures else None


def _rows_from_digests(tables: list[Table], world_size: int, alarmed: bool) -> tuple[list[Row], str]:
    # Each tensor's states by variant, for each table that has it. Tensors that fail alike share these bytes.
    patterns: dict[str, list[tuple[int, bytes]]] = defaultdict(list)
    failing: set[str] = set()
    for number, table in enumerate(tables):
        splits = {name: split for split in vote([table]) for name in split.tensors}
        for column, name in enumerate(table.tensors):
            compared = table.compared[column] and len(table.ranks) > 1
            states = np.full(len(table.values), AGREES if compared else UNCOMPARED, np.uint8)
            if split := splits.get(name):
                states[:] = np.where(split.labels == 0, *((TIED, TIED_OTHER) if split.tie else (AGREES, DIFFERS)))
            # A buffer may hold infinities, as masks do, so it counts only at a step where the run itself objected.
            if not table.finite[:, column].all() and (alarmed or not name.startswith("buffers/")):
                states[~table.finite[:, column] & table.values[:, column].any(axis=1)] = NOT_FINITE
            if states.max(initial=0) > AGREES:
                failing.add(name)
            patterns[name].append((number, states.tobytes()))
    if not failing:
        return [], ""

    names = [name for name in patterns if name in failing or len(patterns) <= MOST_ROWS]
    groups = [[name] for name in names]
    if len(names) > MOST_ROWS:
        alike = defaultdict(list)
        for name in names:
            alike[name.partition("/")[0], tuple(patterns[name])].append(name)
        groups = list(alike.values())
    size = max(world_size, *(int(table.ranks.max(initial=0)) + 1 for table in tables))
    rows = []
    for group in groups[:MOST_ROWS]:
        by_rank = np.zeros(size, np.uint8)
        for number, pattern in patterns[group[0]]:
            table = tables[number]
            np.maximum.at(by_rank, table.ranks, np.frombuffer(pattern, np.uint8)[table.variant])
        rows.append(Row(group, by_rank))
    summary = f"{len(failing):,} of {counted(len(patterns), 'tensor')} affected"
    if hidden := sum(map(len, groups[MOST_ROWS:])):
        summary += f" ({hidden:,} not drawn; hpcddp compare --json lists all)"
    return rows, summary


def _rows_from_findings(findings: list[dict[str, Any]], world_size: int) -> list[Row]:
    size = max(world_size, *(max(finding["ranks"]) + 1 for finding in findings))
    apart = sum(len(finding["tensors"]) for finding in findings) <= MOST_ROWS
    rows = []
    for finding in findings[:MOST_ROWS]:
        states = np.zeros(size, np.uint8)
        states[finding["ranks"]] = NAMED
        rows += [Row([name], states) for name in finding["tensors"]] if apart else [Row(finding["tensors"], states)]
    return rows


def _figure(title: str, summary: str, rows: list[Row], hosts: list[str]) -> Markup:
    size = len(rows[0].states)
    labels = [_label(row) for row in rows]
    left = 14 + 7.3 * max(map(len, labels))
    x = Axis(0, size, left, min(900.0, left + 48 * size))
    share = math.ceil(size / MOST_COLUMNS)
    parts = [tag("text", "rank", x=left - 10, y=12, text_anchor="end"), rank_labels(x, 12)]
    for number, (row, label) in enumerate(zip(rows, labels)):
        top = 20 + 19 * number
        faulty = np.flatnonzero(row.states > AGREES).tolist()
        style = "name" if faulty else "name quiet"
        tip = tag("title", name_some(row.tensors, 12))
        parts.append(tag("text", tip, label, x=left - 10, y=top + 13, text_anchor="end", class_=style))
        first = 0
        for state, columns in groupby(np.maximum.reduceat(row.states, np.arange(0, size, share)).tolist()):
            end = min(size, first + share * len(list(columns)))
            ranks = (first + np.flatnonzero(row.states[first:end] == state)).tolist()
            tip = tag("title", f"{_where(ranks, hosts)}: {STATES[state][1]}")
            box = {"x": x(first), "y": top, "width": x(end) - x(first), "height": 17}
            parts.append(tag("rect", tip, **box, class_=STATES[state][0]))
            first = end
        if faulty:
            tip = tag("title", _where(faulty, hosts))
            parts.append(tag("text", tip, _clip(name_ranks(faulty, 2), 30), x=x.end + 10, y=top + 13, class_="culprit"))
    height = 20 + 19 * len(rows)
    # Lines between ranks while they can be told apart, and else between hosts.
    edges = range(1, size) if size <= 64 else [r for r in range(1, min(size, len(hosts))) if hosts[r] != hosts[r - 1]]
    if len(edges) < 64:
        parts.append(tag("path", d="".join(f"M{x(edge):.1f} 20V{height}" for edge in edges), class_="edge"))
    gravest = np.max([row.states for row in rows], axis=0)
    where = _where(np.flatnonzero(gravest > AGREES).tolist(), hosts)
    sharing = f". Each column shows the gravest of {share} neighbouring ranks." if share > 1 else ""
    present = np.unique([row.states for row in rows]).tolist()
    return tag(
        "figure",
        tag("figcaption", f"{title}: {where}", tag("span", summary, sharing)),
        svg(1100, height + 2, "Which ranks diverge in which tensors", *parts),
        legend(*(STATES[state] for state in present)),
        class_="map",
    )


def _label(row: Row) -> str:
    more = f" +{len(row.tensors) - 1:,}" if len(row.tensors) > 1 else ""
    return _clip(row.tensors[0], 44 - len(more)) + more


def _clip(text: str, most: int) -> str:
    """Both ends of a name say more than its middle."""
    return text if len(text) <= most else f"{text[: most // 3]}…{text[most // 3 + 1 - most :]}"


def _where(ranks: list[int], hosts: list[str]) -> str:
    names = list(dict.fromkeys(hosts[rank] for rank in ranks if rank < len(hosts)))
    return name_ranks(ranks, 6) + (f" on {name_some(names, 3)}" if names else "")
