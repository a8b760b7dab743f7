"""Each example is killed in the middle and resumed, on 2 and on 3 ranks, and must end as its plain loop does.

A file in examples/ has `KILL_AT`, `flags(folder)` and `check(out, folder, ranks)`. One launch resumes the example that
the launch before it was killed in, and then starts the next.
"""

import json
import os
import signal
import sys
from importlib import import_module
from pathlib import Path

import pytest

from hpcddp.runs.folder import read_lines
from tests.launching import ROOT, metrics_of, mpirun, run

NAMES = sorted(path.stem for path in Path(__file__).with_name("examples").glob("[a-z]*.py"))
ALWAYS = "--backend cpu --transport mpi --checkpoint-every 2 --log-interval 1 --resume --out"


def example(name):
    return import_module(f"tests.recovery.examples.{name}")


@pytest.fixture(scope="module", params=[2, 3], ids="{} ranks".format)
def launched(request, tmp_path_factory):
    """The rank count, and by example its folder, the last step logged before its kill, and its two launches."""
    ranks, runs, before = request.param, {}, []
    for name in [*NAMES, None]:
        commands = [(words, None) for words in before]
        if name is not None:
            folder = tmp_path_factory.mktemp(name)
            before = [[*example(name).flags(folder).split(), *ALWAYS.split(), str(folder / "run")]]
            commands.append((before[0], example(name).KILL_AT))
        done = run([*mpirun(ranks), sys.executable, "-m", "tests.recovery.test_examples", json.dumps(commands)], ROOT)
        if runs:
            runs[list(runs)[-1]].append(done)
        if name is not None:
            logged = read_lines(folder / "run/metrics.jsonl")
            runs[name] = [folder, logged[-1]["step"] if logged else None, done]
    return ranks, runs


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", NAMES)
def test_an_example_survives_a_kill(launched, name):
    ranks, runs = launched
    folder, last_logged, killed, resumed = runs[name]
    assert killed.status != 0 and last_logged == example(name).KILL_AT - 1, killed
    assert f"resumed from {folder}" in resumed.output and metrics_of(folder / "run")[-1]["step"] > last_logged, resumed
    assert read_lines(folder / "run/history.jsonl")[-1]["status"] == "ok", resumed
    example(name).check(folder / "run", folder, ranks)


def train_in_turn(commands):
    """On each rank. The last kills itself once it has taken a command's step `kill_at`."""
    from hpcddp.cli import main
    from hpcddp.training.own_methods import OwnMethods

    take_step = OwnMethods.take_step
    for words, kill_at in commands:
        steps = iter(range(1, 1 << 30))

        def take_step_and_die(own, microbatches, steps=steps, kill_at=kill_at):
            take_step(own, microbatches)
            if next(steps) == kill_at and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
                os.kill(os.getpid(), signal.SIGKILL)

        OwnMethods.take_step = take_step_and_die
        assert main(words) == 0


if __name__ == "__main__":
    train_in_turn(json.loads(sys.argv[1]))
