"""`hpcddp doctor` through the committed trn1 script."""

import re

import pytest

from tests.launching import ROOT

DOCTOR = ["--ntasks-per-node=1", ROOT / "slurm" / "trn1_2node.sh", "doctor", "--backend", "cpu"]

# Python imports this first in every process of the job. node2 gets a slow core; node3 a wrong one, and another torch.
FAULTS = """
import os, pathlib, socket, sys, time

if "PMIX_RANK" in os.environ and (host := socket.gethostname()) != "node1":
    from hpcddp.backends import known_answer

    def compute(left, right, healthy=known_answer.compute):
        found = healthy(left, right)
        if host == "node2":
            time.sleep(0.02)
        else:
            found[3, 5] += 1
        return found

    known_answer.compute = compute
    if host == "node3":
        sys.path.insert(0, str(pathlib.Path(__file__).with_name("old")))
"""

BROKEN = """
import os, socket, time

if "PMIX_RANK" in os.environ and socket.gethostname() == "node2":
    from hpcddp.backends import known_answer

    def compute(left, right):
        {action}

    known_answer.compute = compute
"""


def test_a_healthy_allocation_passes(cluster, tmp_path):
    job = cluster.sbatch(*DOCTOR, cwd=tmp_path)

    assert (job.state, job.exit_code) == ("COMPLETED", 0), job.log
    assert re.search(r"launcher +passed +srun --mpi=pmix and .* agree on 2 ranks on 2 nodes", job.log)
    assert re.search(r"collectives +passed", job.log) and "shared" in job.log
    assert job.log.count("Training will work here") == 1 and "--exclude" not in job.log
    assert [path.name for path in tmp_path.iterdir()] == [f"slurm-{job.id}.out"]


def test_planted_faults_are_named(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    package = tmp_path / "old" / "torch-2.9.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: torch\nVersion: 2.9.0\n")
    with cluster.private_folder(tmp_path / "out") as folders:
        job = cluster.sbatch("--nodes=3", *DOCTOR, "--out", "out", cwd=tmp_path, env={"PYTHONPATH": tmp_path})

    assert (job.state, job.exit_code, job.restarts) == ("FAILED", 3, 0), job.log
    text = " ".join(job.log.split())
    assert re.search(r"versions FAILED rank 2 on node3: torch is \S+ on node1, node2 but 2.9.0 on node3 fix:", text)
    assert "computation FAILED rank 2 on node3:" in text and "speed FAILED rank 1 on node2:" in text
    assert "output warning ranks 1-2 on node2, node3: cannot see" in text
    assert "--exclude=node2,node3\n" in job.log
    assert not any(list(folder.iterdir()) for folder in folders.values())


@pytest.mark.parametrize(
    ("action", "status", "row", "exclude"),
    [
        ("raise RuntimeError('no core is free')", 2, r"rank 1 on node2: .* RuntimeError: no core is free", True),
        ("time.sleep(600)", 4, r"start-up did not finish within 15 s .*rank 1: the seeded computation", False),
    ],
    ids=["raises", "hangs"],
)
def test_a_backend_that_fails_on_one_node_still_gives_the_table(cluster, tmp_path, action, status, row, exclude):
    (tmp_path / "sitecustomize.py").write_text(BROKEN.format(action=action))
    job = cluster.sbatch(*DOCTOR, "--startup-timeout", "15", cwd=tmp_path, env={"PYTHONPATH": tmp_path})

    assert (job.state, job.exit_code) == ("FAILED", status), job.log
    assert re.search(f"versions passed .* backend FAILED {row}.* fix: Check", " ".join(job.log.split())), job.log
    assert job.log.count("NOT READY") == 1 and ("--exclude=node2\n" in job.log) == exclude
