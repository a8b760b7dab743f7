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
_OTHERS = "## Other families\n\nThese ran on two ranks.\n"
_LEFT_OUT = "Another {} are left out, as the test cannot make them so small or they draw random numbers in training.\n"


def page(table, layouts):
    """`table` has each family's (verdict, detail, packed) by the name of the layout, and none if it was not built."""
    tried = {family: outcomes for family, outcomes in sorted(table.items()) if outcomes}
    popular = {family: tried[family] for family in POPULAR if family in tried}
    parts = [_INTRODUCTION.format(version=transformers.__version__), _table(popular, layouts, together=False)]
    if others := {family: outcomes for family, outcomes in tried.items() if family not in POPULAR}:
        parts += [_OTHERS, _table(others, layouts, together=True)]
    if len(table) > len(tried):
        parts.append(_LEFT_OUT.format(len(table) - len(tried)))
    return "\n".join(parts)


def _table(families, layouts, together):
    """With `together`, families whose results are alike share a row."""
    columns = [name for name in layouts if all(name in outcomes for outcomes in families.values())]
    members = {}
    for family, outcomes in families.items():
        packed = "yes" if all(packed for _, _, packed in outcomes.values()) else "no"
        cells = packed, *(_CELLS[outcomes[name][0]] for name in columns)
        members.setdefault((cells, together or family), []).append(family)
    rows = [(", ".join(names), *cells) for (cells, _), names in members.items()]
    if together:
        rows.sort(key=lambda row: row[1:], reverse=True)
    header = ["Family", "Packed", *(f"`{layouts[name]}`" for name in columns)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
