"""The `cluster` fixture: a real Slurm cluster in network namespaces. See `minicluster` beside this file."""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

MINICLUSTER = Path(__file__).with_name("minicluster")
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}


@dataclass
class Job:
    """A job as Slurm saw it at one moment."""

    id: str
    state: str
    exit_code: int  # 128 + the signal, where one ended the script
    restarts: int
    nodes: str
    excluded: str
    log: str


class Cluster:
    """Jobs get node1 and node2 while those are free; node3 is the spare."""

    nodes = ("node1", "node2", "node3")

    def __init__(self, name):
        self.root = Path("/tmp", name)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH_", "SRUN_"))}
        self.environment = inherited | {
            "HPCDDP_CLUSTER": name,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            # Each node claims 128 CPUs, so Open MPI cannot tell that the ranks share a few.
            "OMPI_MCA_mpi_yield_when_idle": "1",
        }

    def control(self, *words, cwd="/", env=None, check=True, timeout=120):
        """Call `minicluster`. In `env`, None removes a variable."""
        environment = {k: str(v) for k, v in (self.environment | (env or {})).items() if v is not None}
        command = [str(word) for word in (MINICLUSTER, *words)]
        done = subprocess.run(
            command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
        )
        if check and done.returncode:
            pytest.fail(f"{' '.join(command[1:])} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done

    def run(self, *command, host="head", **settings):
        """Run a command on a host and return its CompletedProcess. Takes `cwd`, `env`, `check` and `timeout`."""
        return self.control("on", host, *command, **settings)

    def submit(self, *arguments, cwd, env=None):
        """`sbatch ARGUMENTS` in `cwd`; returns the job's id."""
        return self.run("sbatch", "--parsable", *arguments, cwd=cwd, env=env).stdout.strip()

    def job(self, job_id):
        text = self.run("scontrol", "show", "job", job_id).stdout
        fields = dict(re.findall(r"(\w+)=(\S*)", text))
        status, signal = map(int, fields["ExitCode"].split(":"))
        log = Path(re.search(r"StdOut=(.*)", text)[1])
        nodes, excluded = (fields[key].replace("(null)", "") for key in ("NodeList", "ExcNodeList"))
        return Job(
            id=job_id,
            state=fields["JobState"],
            exit_code=128 + signal if signal else status,
            restarts=int(fields["Restarts"]),
            nodes=nodes,
            excluded=excluded,
            log=log.read_text(errors="replace") if log.exists() else "",
        )

    def wait(self, job_id, until=None, timeout=180):
        """The job once it has ended, or once `until(job)` holds. A requeued job is started without Slurm's delay."""
        deadline = time.monotonic() + timeout
        while True:
            job = self.job(job_id)
            if until(job) if until else job.state in ENDED:
                return job
            if job.state in ENDED or time.monotonic() > deadline:
                pytest.fail(f"gave up waiting for job {job_id}, which is {job.state}:\n{job.log}")
            if job.state == "PENDING" and job.restarts:
                self._start_early(job_id)
            time.sleep(0.2)

    def _start_early(self, job_id):
        # A killed step keeps its PMIx socket for a few seconds, and the next attempt's step needs the same name.
        deadline = time.monotonic() + 15
        while any(self.root.glob(f"node*/stepd.slurm.pmix.{job_id}.*")) and time.monotonic() < deadline:
            time.sleep(0.1)
        # slurmd refuses a launch in the second in which it revoked the job's last credential.
        time.sleep(1)
        self.run("scontrol", "update", f"JobId={job_id}", "StartTime=now", check=False)
        time.sleep(1)

    def sbatch(self, *arguments, cwd, env=None, timeout=180):
        """Submit a job and return it once it has ended, however often it was requeued."""
        return self.wait(self.submit(*arguments, cwd=cwd, env=env), timeout=timeout)

    def signal(self, job_id, name="USR1"):
        """Signal the batch script, as Slurm does ahead of the time limit."""
        self.run("scancel", "--batch", f"--signal={name}", job_id)

    def reset(self):
        """Cancel every job and wait until all nodes are idle."""
        deadline = time.monotonic() + 120
        self.run("scancel", "--partition=compute")
        while True:
            states = dict(line.split() for line in self.run("sinfo", "-h", "-N", "-o", "%N %T").stdout.splitlines())
            if set(states.values()) == {"idle"}:
                return
            if time.monotonic() > deadline:
                pytest.fail(f"the nodes did not return to idle: {states}")
            for node, state in states.items():
                if state.startswith(("down", "drain")):
                    self.run("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)
            time.sleep(0.5)

    @contextmanager
    def loopback_names(self):
        """Each node's own name resolves to 127.0.1.1, as on a stock Debian."""
        with ExitStack() as undo:
            for node in self.nodes:
                hosts = self.root / node / "hosts"
                text = hosts.read_text()
                undo.callback(hosts.write_text, text)
                hosts.write_text(re.sub(rf"(?m)^\S+ {node}$", f"127.0.1.1 {node}", text))
            yield

    @contextmanager
    def private_folder(self, path):
        """Each node has a folder of its own at `path`. Yields, by node, where the test can read it, also afterwards."""
        path = Path(path)
        folders = {node: path.with_name(f"{path.name}-{node}") for node in self.nodes}
        path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as undo:
            for node, folder in folders.items():
                folder.mkdir(exist_ok=True)
                self.run("mount", "--bind", folder, path, host=node)
                undo.callback(self.run, "umount", "--lazy", path, host=node)
            yield folders

    @contextmanager
    def cut_link(self, node):
        """Pull a node's cable. Its processes live on, and Slurm takes it for down after 60 s."""
        self.control("link", node, "down")
        try:
            yield
        finally:
            self.control("link", node, "up")


@pytest.fixture(scope="session")
def cluster():
    cluster = Cluster(f"hpcddp-{os.getpid()}")
    try:
        cluster.control("up")
        yield cluster
    finally:
        cluster.control("down", check=os.geteuid() == 0)


@pytest.fixture(autouse=True)
def idle_nodes(cluster):
    yield
    cluster.reset()
