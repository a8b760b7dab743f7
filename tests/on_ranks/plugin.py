"""Tests that run on every rank of a launch, and that pytest selects and reports like any other.

A folder of them has this in its conftest.py:

    def pytest_rank_counts():
        return RankCounts(launched=(4, 8), default=(4,))

Plain pytest starts one launch for each rank count that the selected tests need (launch.py). Under mpirun, pytest runs
the tests of that rank count itself (inside.py):

    mpirun -n 3 python -m pytest tests/ranks -k NAME
"""

from collections import defaultdict
from dataclasses import dataclass

import pytest

from hpcddp.launch.exits import launcher_or_none
from tests.on_ranks.launch import LaunchedTest, Launches, NeverLaunched


@dataclass
class RankCounts:
    launched: tuple[int, ...]
    default: tuple[int, ...]  # for a test without a `ranks` mark


class Hooks:
    @pytest.hookspec(firstresult=True)
    def pytest_rank_counts(self):
        """The `RankCounts` of the folder whose conftest.py has this hook."""


def pytest_addhooks(pluginmanager):
    pluginmanager.add_hookspecs(Hooks)


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*counts): the rank counts that a test runs on")
    if launcher_or_none().protocol in ("pmi", "pmix"):
        config.pluginmanager.import_plugin("tests.on_ranks.inside")


def inside_a_launch(config):
    return config.pluginmanager.has_plugin("tests.on_ranks.inside")


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    """One test for each rank count. Those that it did not ask for are dropped once its parameters' marks are known."""
    counts = metafunc.definition.ihook.pytest_rank_counts()
    if counts is not None:
        sizes = [metafunc.config.job.size] if inside_a_launch(metafunc.config) else counts.launched
        metafunc.fixturenames.append("rank_count")
        metafunc.parametrize("rank_count", sizes, ids=[f"ranks{size}" for size in sizes])


def rank_count(item):
    """None for a test that runs in pytest's own process."""
    return item.callspec.params.get("rank_count") if hasattr(item, "callspec") else None


def as_asked(item):
    """The test if it asked for its rank count, and a failing one if it asked for a count that would never run."""
    size = rank_count(item)
    if size is None:
        return [item]
    counts, mark = item.ihook.pytest_rank_counts(), item.get_closest_marker("ranks")
    asked = mark.args if mark else counts.default
    kept = [item] if size in asked else []
    if not inside_a_launch(item.config) and size == counts.launched[0]:
        kept += [NeverLaunched.of(item, count, counts.launched) for count in asked if count not in counts.launched]
    return kept


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    items[:] = [kept for item in items for kept in as_asked(item)]
    yield  # -k and its like make their choice
    if inside_a_launch(config):
        return
    by_size = defaultdict(list)
    for item in items:
        by_size[rank_count(item)].append(item)
    items[:] = by_size.pop(None, [])
    for size, tests in sorted(by_size.items()):
        launches = Launches(size, tests, config.rootpath)
        config.add_cleanup(launches.stop)
        items += [LaunchedTest.of(test, launches) for test in tests]
