"""Starts each side as a process of its own, within the time that is left of a part, and collects what it measured."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace

from benchmarks.gpu.work import Work
from hpcddp.backends.hardware import package_version
from tests.launching import ROOT, metrics_of, result_of, started

_PART_SECONDS = 570


class RunFailed(Exception):
    pass


@dataclass
class Measured:
    name: str
    rate: float  # tokens a second, without the padding
    peak: int
    first: dict  # the time, loss and gradient norm of the first step
    last: dict
    to_first_step: float  # seconds from the launch
    to_exit: float  # seconds from the last step
    metrics: dict | None = None  # hpcddp's last line
    kernels: object = None


class Bench:
    """One part of the benchmark."""

    def __init__(self, folder, part, small):
        self.folder, self.part, self.small = folder, part, small
        self.device = "cpu" if small else "cuda"
        self._deadline = time.monotonic() + _PART_SECONDS
        (folder / "logs").mkdir(parents=True, exist_ok=True)

    def run(self, name, *words, cwd=None, **variables):
        """Runs `python WORDS` on the first GPU, and returns its output."""
        log = self.folder / "logs" / f"{self.part}-{name}.log"
        env = os.environ | {"HPCDDP_CACHE": str(self.folder / "cache"), **variables}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
        env["CUDA_VISIBLE_DEVICES"] = "" if self.small else env.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        with log.open("w") as output, started([sys.executable, *words], cwd or self.folder, env, output) as process:
            try:
                status = process.wait(max(0, self._deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                raise RunFailed(f"{name} was still running when the part's time was up; see {log}") from None
        text = log.read_text(errors="replace")
        if status:
            last_line = text.strip().rpartition("\n")[2][:200]
            raise RunFailed(f"{name} ended with status {status} ({last_line}); see {log}")
        return text

    def result(self, name, module, *words):
        """Runs a program of this package, and returns what it printed after RESULT."""
        output = self.run(name, "-m", f"benchmarks.gpu.{module}", *words)
        return json.loads(output.rpartition("RESULT")[2].splitlines()[0])

    def work(self, shape, rows, steps, warm_up, **more):
        """Describes some work, and writes its model and records unless an earlier part has."""
        work = Work(str(self.folder / shape), shape, self.device, 2048, rows, steps, warm_up, **more)
        if self.small:
            sizes = {"context": 64, "rows": 2, "steps": min(steps, 12), "warm_up": min(warm_up, 2)}
            shape = "small-experts" if shape == "experts" else "small"
            work = replace(work, folder=str(self.folder / shape), shape=shape, **sizes)
        if not work.path("rows.json").exists():
            self.run("inputs", "-m", "benchmarks.gpu.inputs", json.dumps(asdict(work)))
        return work

    def ours(self, work, *options, name="hpcddp"):
        out = self.folder / "run"
        shutil.rmtree(out, ignore_errors=True)
        measured = self._measure(name, "ours", work, "--out", out, *options)
        measured.metrics, measured.kernels = metrics_of(out)[-1], result_of(out).get("kernels")
        shutil.rmtree(out)
        return measured

    def attentions(self):
        """The peer's ways of attending by record that this machine has, the likeliest to be fastest first."""
        if self.small:
            return ["sdpa"]  # flex attention has no backward pass on a CPU
        flash = {"flash_attn_3": "flash_attention_3", "flash_attn": "flash_attention_2"}
        return [*[name for package, name in flash.items() if package_version(package)][:1], "flex_attention"]

    def peer(self, work, attention):
        return self._measure(f"TRL-{attention}", "peer", work, attention)

    def fastest_peer(self, work):
        return max((self.peer(work, attention) for attention in self.attentions()), key=lambda each: each.rate)

    def _measure(self, name, module, work, *words):
        launched = time.time()
        found = self.result(name, module, json.dumps(asdict(work)), *words)
        ended, first, last = time.time(), found["first"], found["last"]
        tokens = sum(len(record) for batch in work.batches()[work.warm_up : -1] for row in batch for record in row)
        rate = tokens / found["seconds"]
        return Measured(name, rate, found["peak"], first, last, first["time"] - launched, ended - last["time"])
