"""The side of the pytest that starts launches, and reports what their ranks wrote.

The two sides share a folder. It holds `selected.json`, the tests to run in order, and for the test at position N on
rank R, `N.R.out` with what it printed and `N.R.json` with its outcome.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.launching import environment, mpirun, started

FOLDER_VARIABLE = "HPCDDP_TEST_LAUNCH"
PYTEST = [sys.executable, *"-m pytest -qq --color=no --capture=no -p no:cacheprovider -p no:hypothesispytest".split()]


class Launches:
    """Runs tests on one rank count. After a launch has ended early, the next has only the tests that were left."""

    def __init__(self, size, tests, root):
        self.size, self.root = size, root
        self.files = {test.nodeid: test.path for test in tests}
        self.process, self.cleanup = None, ExitStack()
        self.cannot_start = None

    def start(self, first):
        names = list(self.files)
        self.selected = names[names.index(first) :]
        self.folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
        (self.folder / "selected.json").write_text(json.dumps(self.selected))
        files = dict.fromkeys(self.files[name] for name in self.selected)
        output = self.cleanup.enter_context((self.folder / "launch.out").open("w"))
        env = environment(**{FOLDER_VARIABLE: self.folder})
        self.process = self.cleanup.enter_context(
            started([*mpirun(self.size), *PYTEST, *files], self.root, env, output)
        )

    def stop(self):
        self.cleanup.close()
        self.process = None

    def run(self, test):
        """Wait for a test's outcome on every rank, and raise it here."""
        if self.cannot_start:
            pytest.fail(self.cannot_start, pytrace=False)
        if self.process is None:
            self.start(test.nodeid)
        position = self.selected.index(test.nodeid)
        goes_on = False
        try:
            outcomes = self.wait(position)
            goes_on = len(outcomes) == self.size and not any(outcome["aborts"] for outcome in outcomes)
            test.user_properties += map(tuple, outcomes[0]["properties"] if outcomes else [])
            failures = [outcome["text"] for outcome in outcomes if outcome["outcome"] == "failed"]
            if failures:
                pytest.fail(failures[0], pytrace=False)
            if not goes_on:
                self.fail_unfinished(position)
            if test.nodeid == self.selected[-1]:
                self.check_exit()
            for outcome in outcomes:
                if outcome["outcome"] == "skipped":
                    pytest.skip(outcome["text"])
        finally:
            for rank in range(self.size):
                test.add_report_section("call", f"output of rank {rank}", self.read(f"{position}.{rank}.out"))
            if not goes_on or test.nodeid == self.selected[-1]:
                self.stop()

    def wait(self, position):
        """The outcomes of all ranks, or of those that had one when the launch ended. pytest-timeout ends a hang."""
        paths = [self.folder / f"{position}.{rank}.json" for rank in range(self.size)]
        while self.process.poll() is None and not all(path.exists() for path in paths):
            time.sleep(0.02)
        return [json.loads(path.read_text()) for path in paths if path.exists()]

    def fail_unfinished(self, position):
        ending = f"the launch ended with status {self.process.returncode}"
        if position == 0 and not any(self.folder.glob("0.*.out")):
            self.cannot_start = f"{ending} before its first test:\n{self.read('launch.out')}"
        pytest.fail(self.cannot_start or f"{ending} during this test:\n{self.read('launch.out')}", pytrace=False)

    def check_exit(self):
        try:
            status = self.process.wait(120)
        except subprocess.TimeoutExpired:
            pytest.fail(f"the launch did not end after its last test:\n{self.read('launch.out')}", pytrace=False)
        if status:
            pytest.fail(f"the launch's exit status is {status}:\n{self.read('launch.out')}", pytrace=False)

    def read(self, name):
        path = self.folder / name
        return path.read_text(errors="replace")[-20_000:] if path.exists() else ""


class LaunchedTest(pytest.Item):
    """Takes the place of a test that runs in a launch, under the same name."""

    @classmethod
    def of(cls, test, launches):
        item = cls.from_parent(test.parent, name=test.name)
        item.launches, item.place = launches, test.reportinfo()
        item.own_markers += [mark for mark in test.own_markers if mark.name == "timeout"]
        return item

    def runtest(self):
        self.launches.run(self)

    def reportinfo(self):
        return self.place


class NeverLaunched(pytest.Item):
    """Fails in place of a test that would otherwise never run."""

    @classmethod
    def of(cls, test, size, launched):
        item = cls.from_parent(test.parent, name=test.name.replace(f"ranks{launched[0]}]", f"ranks{size}]"))
        item.message = (
            f"this test asks for {size} ranks, and its folder launches only {launched}; ask for one of those, or add "
            f"{size} to pytest_rank_counts() in the folder's conftest.py."
        )
        return item

    def runtest(self):
        pytest.fail(self.message, pytrace=False)

    def reportinfo(self):
        return self.path, 0, self.name
