"""The tables of docs/faults.md, from what the tests assert. `make docs` rewrites them."""

import ast
import re

from tests.faults import collection
from tests.launching import ROOT

PAGE = ROOT / "docs/faults.md"
HEALTHY_FILES = ("tests/faults/healthy.py", "tests/faults/real.py", "tests/integrations/frameworks.py")


def programs(file):
    """Each healthy program's name and description. The file is not imported, since it may need other packages."""
    functions = [node for node in ast.parse((ROOT / file).read_text()).body if isinstance(node, ast.FunctionDef)]
    return {node.name: text for node in functions if (text := ast.get_docstring(node)) and node.name[0] != "_"}


def _proven(row, *words):
    file, name = row.test.split(":")
    source = (ROOT / f"tests/ranks/{file}.py").read_text()
    assert all(text in source for text in (f"def {name}", *words)), f"{row.test} no longer shows: {row.story}"
    return row


def _row_from_elsewhere(row):
    check, code = row.verdict.split()
    return f"| {_proven(row, check).story} | `{check}` | `{code}` | {collection.MISSED} |"


def tables():
    """Each table's lines, by the name in the comments around it."""
    faults = [*collection.EVERY_FAULT, *collection.MISTAKES, *collection.BETWEEN_CHECKS]
    return {
        "faults": ["| Fault | Check | Cause reported | Hashing against rank 0 |", "|---|---|---|---|"]
        + list(map(collection.row, faults))
        + [_row_from_elsewhere(each) for each in collection.IN_TRAIN],
        "healthy": [f"- {text}" for file in HEALTHY_FILES for text in programs(file).values()],
        "blind spots": ["| Fault | Why |", "|---|---|"]
        + [f"| {spot.story} | {spot.why} |" for spot in collection.BLIND_SPOTS]
        + [f"| {each.story} | {each.verdict} |" for each in map(_proven, collection.BLIND_IN_TRAIN)],
    }


def regenerated(page):
    """The page's text with its tables up to date."""
    for name, lines in tables().items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        table = "\n".join([start, "", *lines, "", end])
        page, count = re.subn(f"{start}.*?{end}", lambda _, table=table: table, page, flags=re.S)
        assert count == 1, f"{PAGE.name} needs {start} and {end} once"
    return page
