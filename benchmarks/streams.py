"""A stream's memory by its length, and the time of a resume by its position."""

import io
import json
import sys
import time
from contextlib import redirect_stdout
from dataclasses import dataclass

import torch
from torch import nn

from benchmarks.turns import ratio
from hpcddp.cli import main
from tests.launching import HPCDDP, metrics_of, run

WIDTH = 8192  # 32 KiB a sample, so that keeping the longer stream's would add 600 MiB
FLAGS = "--workload benchmarks.streams:Streamed --backend cpu --global-batch-size 20 --log-interval 1000".split()
STEPS = 100


class Noise:
    def __init__(self, length):
        self.length, self.place = length, 0

    def __iter__(self):
        while self.place < self.length:
            self.place += 1
            sample = torch.randn(WIDTH, generator=torch.Generator().manual_seed(self.place))
            yield sample, sample[:1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@dataclass
class Streamed:
    length: int = 10**9

    def model(self):
        return nn.Linear(WIDTH, 1)

    def stream(self, index, count):
        return Noise(self.length)

    def loss(self, output, target):
        return nn.functional.mse_loss(output, target) / WIDTH


def rows(scratch):
    """The arguments of `show` for each row."""
    peaks = []
    for steps in (STEPS, 10 * STEPS):
        out = scratch / f"length-{steps}"
        finished = run([*HPCDDP, *FLAGS, "--length", 20 * steps, "--epochs", 1, "--out", out])
        assert finished.status == 0, finished
        peaks.append(metrics_of(out)[-1]["peak_memory_bytes"])
    detail = f"{peaks[1] / 1e6:.0f} MB against {peaks[0] / 1e6:.0f} MB"
    yield "Peak memory, one pass over a stream", "a tenth of its length", "≤ 1.02", ratio(peaks[1:], peaks[:1]), detail

    near, far = json.loads(run([sys.executable, "-m", "benchmarks.streams", scratch]).output.splitlines()[-1])
    detail = f"{1000 * sorted(far)[len(far) // 2]:.0f} ms against {1000 * sorted(near)[len(near) // 2]:.0f} ms"
    yield (
        "Resume and one step, a stream with a `state_dict`",
        "a tenth of the position",
        "≤ 1.1",
        ratio(far, near),
        detail,
    )


def time_resumes(scratch):
    """In one process, since importing torch would hide a difference."""

    def train(*words):
        began = time.perf_counter()
        with redirect_stdout(io.StringIO()):
            assert main([*FLAGS, *map(str, words)]) == 0
        return time.perf_counter() - began

    seconds = {STEPS: [], 10 * STEPS: []}
    for steps in seconds:
        train("--steps", steps, "--out", f"{scratch}/at-{steps}")
    for turn in range(15):
        for steps, times in seconds.items():
            start = f"{scratch}/at-{steps}/checkpoints/step-{steps:08}"
            times.append(train("--steps", steps + 1, "--resume-from", start, "--out", f"{scratch}/{steps}-{turn}"))
    return list(seconds.values())


if __name__ == "__main__":
    print(json.dumps(time_resumes(sys.argv[1])))
