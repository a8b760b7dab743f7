"""Two MPI ranks on one node: the compiler runs once, and XLA's CPU device cannot join them."""

import os
import sys

from hpcddp.cli import main
from hpcddp.config.options import Options
from hpcddp.errors import HpcddpError
from hpcddp.world import join_job

if __name__ == "__main__":
    job = join_job(Options())
    status = main(["--backend", "xla", "--out", "run"])

    from hpcddp.training.precompile import compile_graphs

    compile_graphs(job)
    for variable, value in (("STANDIN_FAILED", "2"), ("STANDIN_STATUS", "70")):
        os.environ[variable] = value
        try:
            compile_graphs(job)
        except HpcddpError as error:
            print(f"rank {job.rank} heard: {error}")
    sys.exit(status)
