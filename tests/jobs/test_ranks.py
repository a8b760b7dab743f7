"""The launches of tests/on_ranks, on a folder of tests that pass, fail and crash. None of them imports torch."""

import re
import sys

import pytest

from tests.launching import run

CONFTEST = """
pytest_plugins = ["tests.on_ranks.plugin"]

def pytest_rank_counts():
    from tests.on_ranks.plugin import RankCounts
    return RankCounts(launched=(1, 2), default=(2,))
"""

TESTS = """
import os
import pytest
from tests.launching import FailedOnEveryRank

@pytest.fixture(autouse=True)
def note(request, job):
    if job.rank == 0:
        with open("ran", "a") as file:
            print(request.node.originalname, os.getpid(), file=file)
    job.channel.barrier()

def test_fails_on_one_rank(job):
    assert job.rank != 1, "the second rank objects"
    job.channel.barrier()

def test_crashes(job):
    if job.rank == 1:
        print("last words", flush=True)
        os._exit(9)
    job.channel.barrier()

def test_fails_together():
    raise FailedOnEveryRank("all object")

def test_passes(job):
    assert job.channel.allgather(job.rank) == [0, 1]

@pytest.mark.ranks(1, 8)
def test_sizes(job):
    assert job.size == 1
"""


@pytest.fixture
def suite(tmp_path):
    """Runs pytest, and gives its output, each test's outcome, and each test that ran with its rank 0's process."""
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_sample.py").write_text(TESTS)

    def run_pytest(*words):
        done = run([sys.executable, "-m", "pytest", "-v", "-p", "no:hypothesispytest", *words], cwd=tmp_path)
        outcomes = dict(re.findall(r"^test_sample.py::test_(\S+) (PASSED|FAILED)", done.output, re.M))
        return done.output, outcomes, [line.split() for line in (tmp_path / "ran").read_text().splitlines()]

    return run_pytest


def test_each_test_runs_once_and_is_reported_whatever_failed_before_it(suite):
    output, outcomes, ran = suite()
    assert outcomes == {
        "sizes[ranks8]": "FAILED",
        "sizes[ranks1]": "PASSED",
        "fails_on_one_rank[ranks2]": "FAILED",
        "crashes[ranks2]": "FAILED",
        "fails_together[ranks2]": "FAILED",
        "passes[ranks2]": "PASSED",
    }, output
    for words in ("asks for 8 ranks", "on rank 1", "the second rank objects", "last words", "all object"):
        assert words in output
    processes = dict(ran)
    assert len(ran) == len(processes) == 5
    assert processes["test_fails_together"] == processes["test_passes"]


def test_a_selection_runs_only_what_it_names(suite):
    output, outcomes, ran = suite("-k", "passes")
    assert outcomes == {"passes[ranks2]": "PASSED"}, output
    assert [name for name, _ in ran] == ["test_passes"]
