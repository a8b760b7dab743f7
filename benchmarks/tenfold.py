"""Runs of `train` at two sizes in turn. The argument maps names to both sizes' options; rank 0 prints JSON."""

import ctypes
import gc
import json
import os
import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.scale import peak_bytes
from benchmarks.turns import pin, sized
from hpcddp.cli import main
from hpcddp.config.options import Options
from hpcddp.launch.launchers import detect
from hpcddp.world import join_job


def measure(job, options, found):
    """The records are tokenized anew each time."""
    for folder in ("run", *(f"{os.environ['HPCDDP_CACHE']}/{kind}" for kind in ("tokens", "rows"))):
        job.channel.on_root(lambda folder=folder: shutil.rmtree(folder, ignore_errors=True))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    idle, began = psutil.Process().memory_info().rss, time.perf_counter()
    assert main([*options.split(), "--backend", "cpu", "--out", "run"]) == 0
    found["seconds"].append(time.perf_counter() - began)
    found["rise"].append(peak_bytes() - idle)


if __name__ == "__main__":
    pin(detect().rank)
    job, results = join_job(Options()), {}
    for name, sizes in json.loads(sys.argv[1]).items():
        measure(job, sizes[0], defaultdict(list))  # which warms up
        results[name] = [defaultdict(list) for _ in sizes]
        for _ in range(sized(3, 1)):
            for options, found in zip(sizes, results[name]):
                measure(job, options, found)
    if job.rank == 0:
        print("RESULT", json.dumps(results))
