"""How the benchmarks start their jobs."""

import json
import shutil
import sys

from tests.launching import ROOT, environment, mpirun, run

PYTHON = sys.executable


def torchrun(module, ranks=2):
    meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1".split()
    return [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *meeting, "-m", module]


def ours():
    return [*mpirun(2), PYTHON, "-m", "benchmarks.ours"]


def as_under_torchrun(module, ranks, address, port):
    """What follows mpirun, for a program that reads torchrun's variables."""
    rank = "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}"
    exports = f"RANK={rank} WORLD_SIZE={ranks} MASTER_ADDR={address} MASTER_PORT={port}"
    return ["sh", "-c", f'{exports} exec "$0" -m {module}', PYTHON]


def inside(scratch, launcher, *arguments, env=None, module="inside"):
    """What a program of this package prints after RESULT."""
    shutil.rmtree(scratch / "run", ignore_errors=True)
    env = (env or environment()) | {"THP_MEM_ALLOC_ENABLE": "1"}  # as `train` sets it before torch is imported
    done = run([*launcher, PYTHON, "-m", f"benchmarks.{module}", *arguments], scratch, env, timeout=900)
    assert done.status == 0, done
    return json.loads(done.output.rpartition("RESULT")[2].splitlines()[0])


def text_file(scratch, megabytes):
    path, line = scratch / f"{megabytes}.txt", (ROOT / "hpcddp/config/options.py").read_bytes()
    path.write_bytes(line * (megabytes * 10**6 // len(line)))
    return path
