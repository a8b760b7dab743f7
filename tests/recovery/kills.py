"""Kill a job at seeded random moments, resume it each time, and compare with an uninterrupted run.

The whole campaign is `make test-kills`: python -m tests.recovery.kills 25 ddp zero1 fsdp pipeline
"""

import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import h5py
import psutil

from hpcddp.runs.folder import read_lines
from tests.launching import HPCDDP, finish, metrics_of, mpirun, run, started, wait_for

STEPS_PER_KILL = 12


def contents(out):
    with h5py.File(out / "model.h5") as file:
        weights = {(kind, name): each[()].tobytes() for kind in file for name, each in file[kind].items()}
    return weights, [(line["step"], line["loss"]) for line in metrics_of(out)]


def campaign(folder, strategy, kills, seed=0):
    """Returns how many of the kills landed while a checkpoint was being written."""
    flags = (
        f"--backend cpu --workload tests.workloads:Noisy --strategy {strategy} --global-batch-size 20 --optimizer adamw"
    )
    flags += (
        f" --steps {STEPS_PER_KILL * (kills + 2)} --log-interval 1 --parity-every 5 --checkpoint-every 2 --resume --out"
    )
    command, out, rng = [*mpirun(3), *HPCDDP, *flags.split()], folder / "killed", random.Random(f"{strategy} {seed}")
    done = run([*command, folder / "clean"])
    assert done.status == 0, done
    during_saves = 0
    for kill in range(kills):
        with started([*command, out]) as job:
            wait_for(
                lambda n=kill: sum(each["event"] == "start" for each in read_lines(out / "history.jsonl")) > n, job
            )
            ranks = [each for each in psutil.Process(job.pid).children(recursive=True) if "python" in each.name()]
            step = len(read_lines(out / "metrics.jsonl")) + rng.randrange(STEPS_PER_KILL // 2)
            wait_for(lambda step=step: len(read_lines(out / "metrics.jsonl")) >= step, job)
            time.sleep(rng.uniform(0, 0.02))
            while kill % 2 == 0 and not list(out.glob("checkpoints/step-????????.partial")):
                assert job.poll() is None, finish(job)
            for victim in rng.sample(ranks, rng.choice([1, len(ranks)])):
                try:
                    victim.send_signal(signal.SIGKILL)
                except psutil.NoSuchProcess:
                    continue  # the launcher has already ended it
            assert finish(job).status != 0
            psutil.wait_procs(ranks, 30)
        during_saves += bool(list(out.glob("checkpoints/*.partial")))
    done = run([*command, out])
    assert done.status == 0 and "damaged" not in done.output, done
    assert contents(out) == contents(folder / "clean")
    return during_saves


if __name__ == "__main__":
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as scratch:
            saves = campaign(Path(scratch), name, int(sys.argv[1]))
        print(
            f"{name}: {sys.argv[1]} kills, {saves} of them during a save; weights and losses are bit-identical",
            flush=True,
        )
