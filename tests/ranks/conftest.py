"""These tests run on every rank of one launch; tests/jobs/test_ranks.py makes one launch for each world size.

By hand: mpirun -n 3 python -m pytest tests/ranks -k NAME
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from hpcddp.cli import main
from hpcddp.config.options import Options
from hpcddp.world import join_job
from tests.launching import result_of


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes): the world sizes that a test runs on (default 3)")
    config.job = join_job(Options())
    config.terminal = os.fdopen(os.dup(2), "w")


def pytest_collection_modifyitems(config, items):
    def sizes(item):
        mark = item.get_closest_marker("ranks")
        return mark.args if mark else (3,)

    items[:] = [item for item in items if config.job.size in sizes(item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:  # the other ranks may be waiting for this one
        job = item.config.job
        text = (
            f"\nFAILED on rank {job.rank}: {item.nodeid}\n{report.longreprtext}\n{report.capstdout}{report.capstderr}"
        )
        item.config.terminal.write(text)
        item.config.terminal.flush()
        job.abort(1)
    return report


@pytest.fixture
def job(request):
    return request.config.job


@pytest.fixture
def folder(job):
    """One temporary folder for all ranks."""
    path = Path(job.channel.on_root(tempfile.mkdtemp))
    yield path
    job.channel.barrier()
    if job.rank == 0:
        shutil.rmtree(path)


class Command:
    """Runs a command line in these processes. `output` is what all ranks printed."""

    def __init__(self, job, folder, capsys):
        self.job, self.folder, self.capsys = job, folder, capsys

    def __call__(self, words, *more, out="run", status=0):
        words = words.split()
        at = 1 if words[:1] == ["run"] else 0
        self.out = self.folder / out
        self.job.channel.barrier()
        try:
            found = main([*words[:at], "--backend", "cpu", "--out", str(self.out), *words[at:], *map(str, more)])
        except SystemExit as leaving:
            found = leaving.code
        printed = self.capsys.readouterr()
        self.output = "".join(self.job.channel.allgather(printed.out + printed.err))
        sys.stdout.write(self.output if found != status else "")
        assert found == status
        return self.job.channel.on_root(lambda: result_of(self.out) if (self.out / "result.json").exists() else None)


@pytest.fixture
def command(job, folder, capsys):
    return Command(job, folder, capsys)
