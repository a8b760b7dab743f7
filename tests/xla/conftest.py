"""The real torch_xla on its CPU device. `make test-xla` builds the environment that these tests need."""

import os

import pytest

from hpcddp.cli import main
from tests.launching import result_of


def pytest_configure():
    # These graphs run a few times each, and optimising their machine code would take most of the suite's time.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.fixture
def train(tmp_path, capsys):
    """Runs `hpcddp train --backend xla` in this process, as a job of one rank."""

    def run(words, out="run", status=0):
        run.out = tmp_path / out
        found = main(["--backend", "xla", "--out", str(run.out), *words.split()])
        run.output = "".join(capsys.readouterr())
        assert found == status, run.output
        return result_of(run.out) if status == 0 else None

    return run
