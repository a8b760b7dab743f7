"""A module imports only from those above it in docs/architecture.md."""

import ast
import re

import hpcddp
from tests.launching import ROOT


def layers():
    table = (ROOT / "docs/architecture.md").read_text().split("\n\n")[2]
    rows = [re.findall(r"`(\w+)/?`", line.split("|")[1]) for line in table.splitlines()[2:]]
    return [name for row in rows for name in row]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path}: imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_upward():
    order, wrong = layers(), []
    for path in (ROOT / "hpcddp").rglob("*.py"):
        own = path.relative_to(ROOT / "hpcddp").parts[0].removesuffix(".py")
        if own not in ("__init__", "__main__"):
            used = {name.split(".")[1] for name in imported(path) if name.startswith("hpcddp.")} - {"__version__"}
            wrong += [f"{path} imports {name}" for name in used if order.index(name) > order.index(own)]
    assert not wrong


def test_the_public_names_are_those_documented():
    page = (ROOT / "docs/library.md").read_text()
    assert all(getattr(hpcddp, name).__doc__ and f"`{name}" in page for name in hpcddp.__all__)
