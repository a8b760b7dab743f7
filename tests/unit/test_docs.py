"""Every command in the docs parses, and their tables and examples match the code. tests/ranks runs the commands."""

import re
import shlex
import sys
from contextlib import suppress

import pytest

from hpcddp.checks.health.mistakes import CAUSES
from hpcddp.cli import COMMANDS, launched, plan
from hpcddp.cli import main as hpcddp
from hpcddp.cli.parser import Parser
from hpcddp.cli.train import make_parser
from hpcddp.config.options import flag
from hpcddp.workloads import loading
from tests.docs import blocks, commands
from tests.faults import table
from tests.launching import ROOT
from tests.pages.__main__ import GENERATED

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
LAUNCHED = ("run", "doctor", "evaluate")
# Of Open MPI, Slurm, TorchX, Neuron's compiler and the benchmarks.
FOREIGN_FLAGS = {"--oversubscribe", "--allow-run-as-root", "--time", "--mem", "--constraint", "--dryrun", "--bf16"}
FOREIGN_FLAGS |= {"--auto-cast", "--enable-saturate-infinity", "--model-type", "--exclude"}


def arguments(line):
    line = re.sub(r'^\w+="(.*)"$', r"\1", line)  # a command kept in a variable
    found = re.search(r"(?:-m hpcddp|^hpcddp|^sbatch .*?slurm/\S+\.sh)( .*|$)", line)
    if found:
        words = shlex.split(re.split(r" [>|] ", found[1])[0], comments=True)
        return words if words[:1] and words[0] in COMMANDS else ["train", *words]
    return None


def flags_in_source(spec):
    """Of an example whose packages may not be installed. A workload that only the reader has gives none."""
    path = ROOT / spec.partition(":")[0]
    fields = re.findall(r"^    (\w+): ", path.read_text(), re.M) if path.is_file() else []
    return {flag(name) for name in fields}


class Parsed(Exception):
    pass


def then_stop(parse):
    """For the commands that would go on to read a run which only the reader has."""

    def parse_and_stop(parser, words):
        parse(parser, words)
        raise Parsed

    return parse_and_stop


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse(page, monkeypatch):
    def parse_only(parse, work):
        parse()
        raise Parsed

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("sys.path", [*sys.path])
    for command in LAUNCHED:
        monkeypatch.setattr(f"hpcddp.cli.{command}.launch", parse_only)
    for command, *words in filter(None, map(arguments, commands(page))):
        if command == "train" and not {"--help", "--version"} & set(words):
            parsed, rest = make_parser().parse_known_args(words)
            spec = launched.options_from(parsed).workload
            if spec in loading.BUILT_IN or spec.startswith("examples/spirals"):
                loading.instantiate(loading.load_class(spec), rest, parsed.set)
            else:
                assert {word.partition("=")[0] for word in rest if word.startswith("--")} <= flags_in_source(spec)
        elif command in LAUNCHED:
            with pytest.raises(Parsed):
                hpcddp([command, *words])
        elif command == "plan":
            plan.load(plan.parse(words)[1])
        elif command == "preview":
            loading.instantiate(loading.load_class("llm"), make_parser().parse_known_args(words)[1], [])
        elif command == "slurm":
            assert hpcddp([command, *words]) == 0
        elif command != "train":
            with monkeypatch.context() as patch, pytest.raises(Parsed):
                patch.setattr(Parser, "parse_args", then_stop(Parser.parse_args))
                patch.setattr(Parser, "parse_intermixed_args", then_stop(Parser.parse_intermixed_args))
                hpcddp([command, *words])


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_code_names_only_pages_that_exist():
    sources = [ROOT / "Makefile", *(path for top in ("hpcddp", "tests") for path in (ROOT / top).rglob("*.py"))]
    assert {page for path in sources for page in re.findall(r"docs/[\w-]+\.md", path.read_text())} <= set(PAGES)


def test_the_readme_lists_every_page():
    assert all(f"({page})" in (ROOT / "README.md").read_text() for page in PAGES[1:])


@pytest.mark.parametrize("page, example", [("own-model", "spirals"), ("library", "own_loop"), ("objectives", "simpo")])
def test_examples_are_shown_whole(page, example):
    assert (ROOT / f"examples/{example}.py").read_text() in blocks(f"docs/{page}.md", "python")


def test_excerpts_are_the_examples_own():
    assert blocks("docs/own-model.md", "yaml") == [(ROOT / "examples/classifier.yaml").read_text()]
    step = next(block for block in blocks("docs/workload-reference.md", "python") if "def train_step" in block)
    assert step.split("    ...\n")[1] in (ROOT / "examples/gan.py").read_text()


def test_every_flag_in_the_text_exists(capsys):
    for words in (*([command] for command in COMMANDS), *(["--workload", name] for name in loading.BUILT_IN)):
        with suppress(SystemExit):
            hpcddp([*words, "--help"])
    ours = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    texts = [re.sub(r"^```.*?^```", "", (ROOT / page).read_text(), flags=re.S | re.M) for page in PAGES]
    assert {word for text in texts for word in re.findall(r"`(--[a-z][\w-]*)", text)} <= ours | FOREIGN_FLAGS


@pytest.mark.parametrize("page", GENERATED)
def test_generated_pages_are_current(page):
    assert (ROOT / page).read_text() == GENERATED[page](), "run `make docs`"


def test_every_cause_is_listed():
    codes = {*re.findall(r"\| `\w+` \| `(\w+)` \|", table.PAGE.read_text()), *CAUSES}
    listed = (ROOT / "docs/findings.md").read_text() + (ROOT / "docs/checks.md").read_text()
    assert {code for code in codes if f"`{code}`" not in listed} == set()
