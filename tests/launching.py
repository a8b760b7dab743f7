"""Starting real jobs from tests. Every launch has a deadline, and the parent never initialises MPI."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
HPCDDP = [sys.executable, "-m", "hpcddp"]
JOB_VARIABLES = ("MASTER_", "RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "TORCHELASTIC_")


class FailedOnEveryRank(AssertionError):
    """A test's failure that all ranks raise together, so that the launch can go on to the next test."""


@cache
def mpiexec():
    """MPIEXEC, or the one that the `mpich` wheel put beside Python, or the machine's."""
    beside = Path(sys.executable).with_name("mpiexec")
    program = os.environ.get("MPIEXEC") or (str(beside) if beside.exists() else shutil.which("mpiexec"))
    assert program, "no mpiexec: run `make setup`"
    version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    return (program,) if "HYDRA" in version else (program, "--oversubscribe", "--bind-to", "none")


def mpirun(ranks):
    return [*mpiexec(), "-n", str(ranks)]


def environment(**more):
    quiet = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMP_NUM_THREADS": "1"}
    # Open MPI's own traffic stays on this machine.
    loopback = {"OMPI_MCA_btl_tcp_if_include": "lo", "OMPI_MCA_oob_tcp_if_include": "lo"}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # A test that trains in pytest's own process exports the variables of a one-rank job.
    own = {name: value for name, value in os.environ.items() if not name.startswith(JOB_VARIABLES)}
    return {**own, **quiet, **loopback, "PYTHONPATH": path, **{name: str(value) for name, value in more.items()}}


@dataclass
class Finished:
    status: int
    output: str  # both streams

    def __repr__(self):
        return f"status {self.status}\n{self.output}"


@contextmanager
def started(command, cwd=None, env=None, output=subprocess.PIPE):
    """A running job, all of whose processes are gone afterwards."""
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=env or environment(),
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process)


def kill_tree(process):
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        try:
            member.send_signal(signal.SIGKILL)
        except psutil.NoSuchProcess:
            pass
    process.wait()


def finish(process, timeout=240):
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        kill_tree(process)
        raise AssertionError(f"still running after {timeout} s:\n{process.communicate()[0]}") from None
    return Finished(process.returncode, output)


def run(command, cwd=None, env=None, timeout=240):
    with started(command, cwd, env) as process:
        return finish(process, timeout)


def wait_for(condition, process=None, timeout=180):
    until = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, finish(process)
        assert time.monotonic() < until, "the condition never came true"
        time.sleep(0.02)


def result_of(folder):
    return json.loads((Path(folder) / "result.json").read_text())


def metrics_of(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
