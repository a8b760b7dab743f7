"""The batch scripts on a real Slurm, with a stand-in for hpcddp's ranks that ends each attempt as it is told."""

import json
import sys
from pathlib import Path

import pytest

from hpcddp.integrations.slurm import batch_script
from tests.launching import wait_for

TRN1 = Path(__file__).parents[2] / "slurm" / "trn1_2node.sh"

# PLAN has a word for each attempt: `wait` (for a stop request), `kill`, or STATUS[:SUSPECT].
RANK = """
import json, os, pathlib, signal, socket, sys, time

signals = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))  # SIGUSR1 would kill it, like a compiler
rank, attempt = int(os.environ["PMIX_RANK"]), int(os.environ.get("SLURM_RESTART_COUNT", 0))
os.write(1, f"attempt {attempt} rank {rank} on {socket.gethostname()}: {json.dumps(sys.argv[1:])}\\n".encode())
out = pathlib.Path(sys.argv[sys.argv.index("--out") + 1]).absolute()
status, _, suspect = os.environ["PLAN"].split()[attempt].partition(":")
if status == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
while status == "wait" and rank == 0 and not signals and not os.path.exists(os.environ["HPCDDP_STOP_FILE"]):
    time.sleep(0.05)
if rank == 0:
    out.mkdir(parents=True, exist_ok=True)
    if status == "wait":
        status = 75
        (out / "checkpoints" / f"step-{attempt + 1:08}").mkdir(parents=True)
    (out / "result.json").write_text(json.dumps({"exit_status": int(status), "suspect_hosts": suspect.split()}))
    pathlib.Path(os.environ["HPCDDP_STATUS_FILE"]).write_text(json.dumps({"exit_status": int(status), "out": str(out)}))
    os._exit(9 if int(status) else 0)  # so that the launcher's status is of no use
"""


@pytest.fixture
def submit(cluster, tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    python = tmp_path / "bin" / "python3"
    python.parent.mkdir()
    python.write_text(
        f'#!/bin/bash\n[[ $2 == hpcddp ]] && set -- {tmp_path}/rank.py "${{@:3}}"\nexec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)

    def submit(plan, *arguments, script=TRN1, sbatch=()):
        env = {
            "PLAN": plan,
            "PATH": f"{python.parent}:{cluster.environment['PATH']}",
            # The stand-in never initialises MPI.
            "OMPI_MCA_orte_allowed_exit_without_sync": "1",
        }
        return cluster.submit("--ntasks-per-node=2", *sbatch, script, *arguments, cwd=tmp_path, env=env)

    return submit


def started(job):
    return job.log.count("attempt 0 rank") == 4


def arguments_of(job, attempt):
    lines = [line for line in job.log.splitlines() if line.startswith(f"attempt {attempt} rank 0 ")]
    return json.loads(lines[0].partition(": ")[2])


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_a_signalled_job_is_requeued_and_resumes(cluster, submit, tmp_path, launcher):
    script = tmp_path / "job.sh"
    script.write_text(batch_script(nodes=2, launcher=launcher))
    job_id = submit("wait 0", "--backend", "cpu", "a 'b' $c", script=script)
    cluster.wait(job_id, until=started)
    cluster.signal(job_id)
    job = cluster.wait(job_id)

    assert (job.state, job.exit_code, job.restarts) == ("COMPLETED", 0, 1), job.log
    assert "exit status 75: stopped on request; requeueing" in job.log
    defaults, own = ["train", "--backend", "xla", "--out", f"runs/job-{job_id}"], ["--backend", "cpu", "a 'b' $c"]
    assert arguments_of(job, 0) == [*defaults, *own]
    assert arguments_of(job, 1) == [*defaults, "--resume", *own]
    assert "rank 1 on node1" in job.log and "rank 2 on node2" in job.log
    assert not list(tmp_path.glob("slurm-*.json")) and not list(tmp_path.glob("slurm-*.stop"))


def test_a_faulty_host_is_excluded_while_there_is_a_spare_and_three_attempts_are_the_end(cluster, submit):
    job = cluster.wait(submit("3:node1 4:node2 kill"))

    assert (job.state, job.exit_code, job.restarts) == ("FAILED", 1, 2), job.log
    assert (job.excluded, job.nodes) == ("node1", "node[2-3]")
    assert "not excluding node2: partition compute has no spare" in job.log
    assert "giving up after 3 attempts" in job.log


def test_a_usage_error_is_final_and_sbatch_gets_its_text_unchanged(cluster, submit, tmp_path):
    comment = """two words, "it's" #1 \\n $HOME"""
    script = tmp_path / "job.sh"
    script.write_text(batch_script(nodes=2, tasks_per_node=2, sbatch=[f"--comment={comment}"]))
    job = cluster.wait(submit("2", script=script))

    assert (job.state, job.exit_code, job.restarts) == ("FAILED", 2, 0), job.log
    assert f"Comment={comment}" in cluster.run("scontrol", "show", "job", job.id).stdout


def test_a_cancelled_job_stays_cancelled(cluster, submit):
    job_id = submit("wait 0")
    cluster.wait(job_id, until=started)
    cluster.run("scancel", job_id)
    job = cluster.wait(job_id)

    assert (job.state, job.restarts) == ("CANCELLED", 0), job.log
    assert "does not requeue" in job.log


def test_run_is_not_requeued(cluster, submit):
    job = cluster.wait(submit("4:node2", "run", "train.py", "--lr", "1"))

    assert (job.state, job.exit_code, job.restarts) == ("FAILED", 4, 0), job.log
    assert arguments_of(job, 0) == ["run", "--backend", "xla", "--out", f"runs/job-{job.id}", "train.py", "--lr", "1"]
    assert "Requeue=0" in cluster.run("scontrol", "show", "job", job.id).stdout


def test_the_cluster_can_be_made_awkward(cluster, tmp_path):
    def reaches_head(node):
        return (
            cluster.run("timeout", "1", "bash", "-c", ": </dev/tcp/head/6817", host=node, check=False).returncode == 0
        )

    with cluster.loopback_names(), cluster.private_folder(tmp_path / "out") as folders:
        cluster.run("srun", "--nodes=2", "bash", "-c", 'getent hosts "$(hostname)" >out/me', cwd=tmp_path)
    assert (folders["node1"] / "me").read_text().split() == ["127.0.1.1", "node1"]
    assert (folders["node2"] / "me").read_text().split() == ["127.0.1.1", "node2"]
    assert cluster.run("ls", tmp_path / "out", host="node1").stdout == ""
    with cluster.cut_link("node3"):
        assert reaches_head("node2") and not reaches_head("node3")
    wait_for(lambda: reaches_head("node3"), timeout=20)  # the carrier and then ARP each take up to a second
