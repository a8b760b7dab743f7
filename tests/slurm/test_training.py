"""The committed trn1 script with the real trainer, across two nodes."""

import json
import re
from contextlib import contextmanager

import pytest

from hpcddp.cli import main
from hpcddp.integrations.slurm import batch_script
from tests.integrations.planted import SPEC
from tests.launching import ROOT, result_of, wait_for

TRN1 = ROOT / "slurm" / "trn1_2node.sh"
TRAIN = ["--backend", "cpu", "--workload", SPEC, "--steps", "12", "--global-batch-size", "16", "--out", "out"]
EXACTLY = ["--rtol", "0", "--atol", "0"]


def completed(job, out, ranks):
    assert (job.state, job.exit_code) == ("COMPLETED", 0), job.log
    result = result_of(out)
    assert (result["status"], result["world_size"], result["nodes"]) == ("ok", ranks, 2)
    assert result["checks"]["replicas"]["status"] == "passed"
    return json.loads((out / "config.json").read_text())


def compare(first, second, *options):
    return main(["compare", str(first), str(second), *options])


@contextmanager
def decoy_address(cluster):
    """Gives node1 an address that it offers first, and to which no other node has a route."""

    def ip(words):
        cluster.run("ip", *words.split(), host="node1")

    ip("address add 10.79.0.1/32 dev lo")
    try:
        offer = "from hpcddp.launch.network import candidates; print(*candidates(None))"
        assert cluster.run("python3", "-c", offer, host="node1").stdout.split() == ["10.79.0.1", "10.78.0.1"]
        yield
    finally:
        ip("address del 10.79.0.1/32 dev lo")


@pytest.fixture(scope="module")
def clean(cluster, tmp_path_factory):
    """The folder and job of a run under the script's own launcher, on nodes that are hard to address."""
    folder = tmp_path_factory.mktemp("clean")
    with cluster.loopback_names(), decoy_address(cluster):
        # Open MPI makes its own choice of address, which is not under test.
        env = {"OMPI_MCA_btl_tcp_if_include": "eth0"}
        job = cluster.sbatch("--ntasks-per-node=2", TRN1, *TRAIN, cwd=folder, env=env)
    return folder / "out", job


@pytest.fixture(scope="module")
def plain(cluster, tmp_path_factory):
    """The same without PMI, on one rank per node."""
    folder = tmp_path_factory.mktemp("plain")
    with cluster.loopback_names():
        job = cluster.sbatch("--ntasks-per-node=1", TRN1, *TRAIN, cwd=folder, env={"SLURM_MPI_TYPE": "none"})
    return folder / "out", job


def test_two_nodes_train_despite_loopback_names_and_an_unreachable_first_address(clean):
    out, job = clean
    config = completed(job, out, ranks=4)

    assert (config["launcher"], config["hosts"]) == ("srun --mpi=pmix", ["node1", "node2"])
    assert config["environment"]["GLOO_SOCKET_IFNAME"] == "eth0"
    assert "4 ranks on 2 nodes, cpu backend over MPI" in job.log and "warning" not in job.log
    assert result_of(out)["checkpoint"] == 12


def test_plain_srun_starts_from_slurms_variables_and_says_so(clean, plain):
    out, job = plain

    assert completed(job, out, ranks=2)["launcher"] == "srun"
    assert job.log.count("ranks come from Slurm's variables") == 1
    assert compare(clean[0], out) == 0


def test_mpirun_with_gloo_and_an_unshared_folder_gives_sruns_result(cluster, clean, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text(batch_script(nodes=2, launcher="mpirun"))
    with cluster.loopback_names(), cluster.private_folder(tmp_path / "out") as folders:
        job = cluster.sbatch("--ntasks-per-node=1", script, *TRAIN, "--transport", "gloo", cwd=tmp_path)

    assert completed(job, folders["node1"], ranks=2)["launcher"] == "Open MPI's mpirun"
    assert "cpu backend over gloo" in job.log
    assert job.log.count("warning: node2 cannot see") == 1
    assert not list(folders["node2"].iterdir()) and not (folders["node1"] / "checkpoints").exists()
    assert compare(clean[0], folders["node1"]) == 0


def test_checkpoints_in_an_unshared_folder_are_refused(cluster, tmp_path):
    with cluster.private_folder(tmp_path / "out"):
        job = cluster.sbatch("--ntasks-per-node=1", TRN1, *TRAIN, "--checkpoint-every", "5", cwd=tmp_path)

    assert (job.state, job.exit_code, job.restarts) == ("FAILED", 2, 0), job.log
    assert job.log.count("error: node2 cannot see") == 1 and "give an --out on a shared file system" in job.log


def test_the_script_never_trains_on_cpus_by_accident(cluster, tmp_path):
    job = cluster.sbatch("--ntasks-per-node=2", TRN1, cwd=tmp_path)

    assert (job.state, job.exit_code, job.restarts) == ("FAILED", 2, 0), job.log
    assert job.log.count("the xla backend needs Neuron devices") == 1 and "use --backend cpu" in job.log
    assert "Traceback" not in job.log and not (tmp_path / "runs").exists()


def test_round_robin_ranks_know_their_place_and_a_host_that_differs_is_reported(cluster, tmp_path):
    fault = ["--fault", "drift_on_node2", "--parity-every", "1"]
    job = cluster.sbatch(
        "--ntasks-per-node=2", TRN1, *TRAIN, *fault, cwd=tmp_path, env={"SLURM_DISTRIBUTION": "cyclic"}
    )

    places = ["0 on node1: 0 2 0", "1 on node2: 0 2 1", "2 on node1: 1 2 0", "3 on node2: 1 2 1"]
    assert sorted(re.findall(r"(?m)^rank (\d on node\d: .*)", job.log)) == places, job.log
    assert (job.state, job.exit_code, job.restarts) == ("FAILED", 3, 0), job.log
    (finding,) = result_of(tmp_path / "out")["findings"]
    assert (finding["code"], finding["step"], finding["tensors"]) == ("host_differs", 5, ["0.weight"])
    assert finding["hosts"] == ["node1", "node2"]  # one against one is a tie
    assert job.log.count("parity FAILED") == 1
    assert main(["compare", str(tmp_path / "out")]) == 3


def test_a_signalled_job_is_requeued_and_ends_with_the_clean_runs_weights(cluster, plain, tmp_path):
    job_id = cluster.submit("--ntasks-per-node=1", TRN1, *TRAIN, "--fault", "await_signal", cwd=tmp_path)
    cluster.wait(job_id, until=lambda job: job.log.count("is waiting") == 2)
    cluster.signal(job_id)
    job = cluster.wait(job_id)

    completed(job, tmp_path / "out", ranks=2)
    assert job.restarts == 1 and "stopped on request after step 6" in job.log
    assert result_of(tmp_path / "out")["resumed_from"].endswith("step-00000006")
    assert compare(plain[0] / "model.h5", tmp_path / "out" / "model.h5", *EXACTLY) == 0


def test_a_cut_link_ends_the_attempt_and_names_the_node(cluster, tmp_path):
    fault = ["--fault", "await_file", "--stall-timeout", "8"]
    job_id = cluster.submit("--ntasks-per-node=1", TRN1, *TRAIN, *fault, cwd=tmp_path)
    cluster.wait(job_id, until=lambda job: job.log.count("is waiting") == 2)
    with cluster.cut_link("node2"):
        (tmp_path / "go").touch()
        # The timeout, two polls of the silent node, and some slack. Slurm itself takes a minute to notice.
        wait_for((tmp_path / "out" / "result.json").exists, timeout=8 + 12)
        result = result_of(tmp_path / "out")
        job = cluster.wait(job_id, until=lambda job: job.excluded)

    (finding,) = result["findings"]
    assert (result["status"], result["suspect_hosts"]) == ("stalled", ["node2"])
    assert (finding["code"], finding["ranks"], finding["hosts"]) == ("unreachable", [1], ["node2"])
    assert "exit status 4: a stall on node2; requeueing" in job.log and job.excluded == "node2"


def test_torchrun_on_two_nodes_restarts_to_the_clean_runs_weights(cluster, plain, tmp_path):
    """The other node need not count the restart, since its own rank did not fail first."""
    script = tmp_path / "job.sh"
    script.write_text(
        "#!/bin/bash\nsrun torchrun --nnodes 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint node1:29400 "
        '-m hpcddp "$@"\n'
    )
    fault = ["--fault", "kill", "--checkpoint-every", "2"]
    job = cluster.sbatch("--nodes=2", "--ntasks-per-node=1", script, *TRAIN, *fault, cwd=tmp_path)

    assert completed(job, tmp_path / "out", ranks=2)["launcher"] == "torchrun"
    assert result_of(tmp_path / "out")["resumed_from"]
    assert compare(plain[0] / "model.h5", tmp_path / "out" / "model.h5", *EXACTLY) == 0
