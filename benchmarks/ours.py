"""`hpcddp train`, pausing for its turn after each block of steps. Arguments: the block's length, then the options."""

import contextlib
import json
import os
import sys
from pathlib import Path

from benchmarks.turns import Turn, pin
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

    def logged(line):
        if line["step"] % block == 0:
            if job.rank == 0 and (note := os.environ.get("BENCHMARK_NOTE")):
                Path(note).write_text(json.dumps(job.on_failure.__self__.result["parity_every"]))
            turn()

    with job.guard(), open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        startup.train(job, options, lambda: loading.instantiate(loading.load_class(options.workload), rest, []), logged)
