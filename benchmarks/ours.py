"""`hpcddp train`, pausing for its turn after each block of steps. Arguments: the block's length, then the options."""

import contextlib
import os
import sys
import time
from types import SimpleNamespace

from benchmarks.turns import Turn, pin
from hpcddp.checks import interval
from hpcddp.cli.launched import options_from
from hpcddp.cli.train import make_parser
from hpcddp.launch.launchers import detect
from hpcddp.training import startup
from hpcddp.workloads import loading
from hpcddp.world import join_job

if __name__ == "__main__":
    pin(detect().rank)
    block, turn = int(sys.argv[1]), Turn()
    parsed, rest = make_parser().parse_known_args([*sys.argv[2:], "--backend", "cpu", "--steps", "1000000000"])
    options = options_from(parsed)
    job = join_job(options)

    from hpcddp.training.metrics import MetricsLogger  # which imports torch, so the environment comes first

    count, paused = MetricsLogger.count, 0.0

    def counted(metrics_logger, seconds):
        global paused
        count(metrics_logger, seconds)
        if metrics_logger._engine.steps % block == 0:
            began = time.perf_counter()
            turn(metrics_logger._record.result.parity_every)
            paused += time.perf_counter() - began

    MetricsLogger.count = counted
    interval.time = SimpleNamespace(perf_counter=lambda: time.perf_counter() - paused)  # pauses are not steps
    with job.guard(), open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        startup.train(job, options, lambda: loading.instantiate(loading.load_class(options.workload), rest, []))
