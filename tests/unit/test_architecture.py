"""The source keeps to the rules of docs/architecture.md."""

import ast
import configparser
import re
import sys
from functools import cache

import pytest

import hpcddp
from tests.launching import ROOT, run


def layers():
    table = (ROOT / "docs/architecture.md").read_text().split("\n\n")[2]
    rows = [re.findall(r"`(\w+)/?`", line.split("|")[1]) for line in table.splitlines()[2:]]
    return [name for row in rows for name in row]


@cache
def nodes(path):
    kinds = ast.Import | ast.ImportFrom | ast.Attribute | ast.Call
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]


def imported(path):
    for node in nodes(path):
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
    page = (ROOT / "docs/api.md").read_text()
    assert all(getattr(hpcddp, name).__doc__ and f"`{name}" in page for name in hpcddp.__all__)


# What the source may not mention, each with the files that may, because Python or torch offers no other way.
OFF_LIMITS = {
    "a test library, or the disassembler": ("unittest mock pytest dis opcode", []),
    "frames": (
        "currentframe _getframe _current_frames inspect.stack inspect.trace walk_stack walk_tb extract_tb tb_frame "
        "f_back f_code f_globals f_locals",
        ["callers.py", "launch/progress.py"],  # the second shows where a stalled rank stands
    ),
    "code objects": ("__code__ getclosurevars", ["callers.py", "tensors/held_values.py", "parallel/copying.py"]),
    "bytecode": ("co_code co_consts", []),
}


def mentioned(path):
    for name in imported(path):
        yield from (name, name.partition(".")[0], name.rpartition(".")[2])
    for node in nodes(path):
        if isinstance(node, ast.Attribute):
            yield from (node.attr, f"{getattr(node.value, 'id', '')}.{node.attr}")
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr"):
            yield getattr(node.args[1], "value", None)


@pytest.mark.parametrize("subject", OFF_LIMITS)
def test_the_source_uses_no_mocks_and_reads_no_frames_or_bytecode(subject):
    names, allowed = OFF_LIMITS[subject]
    found = {name: used for name, mentions in all_mentions().items() if (used := mentions & set(names.split()))}
    assert sorted(found) == sorted(allowed), found


@cache
def all_mentions():
    source = ROOT / "hpcddp"
    return {path.relative_to(source).as_posix(): set(mentioned(path)) for path in source.rglob("*.py")}


def test_the_libraries_that_are_patched_are_capped():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = f"{setup['options']['install_requires']} {setup['options.extras_require']['llm']}".split()
    ranges = dict(re.fullmatch(r"([\w-]+)(.*)", line).groups() for line in lines)
    assert "<" in ranges["torch"] and "<" in ranges["transformers"]


def test_records_become_tokens_without_torch():
    modules = ", ".join(f"hpcddp.corpus.{path.stem}" for path in (ROOT / "hpcddp/corpus").glob("[a-z]*.py"))
    assert run([sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"]).status == 0
