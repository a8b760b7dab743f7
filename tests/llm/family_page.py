"""Writes docs/families.md from what a sweep found."""

import transformers

from tests.llm.checkpoints import POPULAR

_CELLS = {"matches": "yes", "refused": "refused", "WRONG": "WRONG"}
_INTRODUCTION = """\
# Model families

This page lists the families of transformers {version} that have been tried, by the `model_type` in their
`config.json`. `make test-families` writes it.

For each cell, a tiny checkpoint was saved in its published class and trained for five clipped steps on four CPU ranks.
"yes" means that the export loads in that class, and that every weight is within 1e-5 of what plain transformers reaches
record by record. "refused" means that `train` stops with a message before its first update. A family that is not packed
needs `--no-pack`. Other sizes and other families may work too, since each run tries its own model first.
"""


def page(table, layouts):
    """`table` has each family's outcomes by the name of the layout, and none for a family that was not built."""
    rows = {family: _cells(outcomes, layouts) for family, outcomes in table.items() if outcomes}
    alike = {}
    for family, cells in rows.items():
        alike.setdefault(cells, []).extend([family] * (family not in POPULAR))
    popular = [(family, *cells) for family, cells in rows.items() if family in POPULAR]
    others = [(", ".join(members), *cells) for cells, members in sorted(alike.items(), reverse=True) if members]
    parts = [_INTRODUCTION.format(version=transformers.__version__), _table(popular, layouts)]
    parts += ["## Other families\n", _table(others, layouts)] if others else []
    if missing := [family for family, outcomes in table.items() if not outcomes]:
        parts.append(f"Another {len(missing)} were not tried, as they could not be made so small or train at random.\n")
    return "\n".join(parts)


def _cells(outcomes, layouts):
    packed = all(outcome.packed for outcome in outcomes.values())
    return "yes" if packed else "no", *(_CELLS[outcomes[name].verdict] for name in layouts)


def _table(rows, layouts):
    header = ["Family", "Packed", *(f"`{flags}`" for flags in layouts.values())]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
