"""An all-reduce over MPI and over gloo."""

import os
import shutil

from benchmarks.commands import inside
from benchmarks.table import show, versus
from tests.launching import ROOT, environment, mpirun, run


def collectives(scratch):
    def rows(where, seconds):
        for size in ("1 KB", "32 MB"):
            versus(
                f"All-reduce of {size} over MPI, {where}", "gloo", "", seconds[f"mpi {size}"], seconds[f"gloo {size}"]
            )

    rows("one node", inside(scratch, mpirun(2), "collectives"))
    if os.geteuid() or not shutil.which("slurmd"):
        return show("All-reduce, two test nodes", "gloo", "", "not measured: needs root and Slurm")
    cluster = ROOT / "tests/slurm/minicluster"
    env = {name: value for name, value in environment().items() if not name.endswith("if_include")}
    try:
        assert run([cluster, "up"]).status == 0
        rows(
            "two test nodes",
            inside(scratch, [cluster, "on", "head", "srun", "--mpi=pmix", "--nodes=2"], "collectives", env=env),
        )
    finally:
        run([cluster, "down"])
