"""One workload gives one result, and one fault one finding, whoever starts the ranks. tests/slurm adds srun."""

import json
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hpcddp.cli import main
from tests.integrations.isolation import run_isolated
from tests.launching import HPCDDP, metrics_of, mpirun, result_of, run

TORCHRUN = [sys.executable, *"-m torch.distributed.run --standalone --nproc-per-node 2 -m hpcddp".split()]
TORCHX = "torchx run --scheduler local_cwd --scheduler_args log_dir=logs hpcddp.job --image unused --claim="
FAULT = ["--fault", "flip"]


def launch(launcher, folder, *options):
    options = [*options, "--out", "out"]
    if launcher == "mpirun":
        return run([*mpirun(2), *HPCDDP, *options], folder)
    if launcher == "torchrun":
        return run_isolated([*TORCHRUN, *options], folder)
    return run_isolated([*TORCHX.split(), "--instance_type", "cpu", "--nnodes", "2", "--", *options], folder)


@pytest.fixture(scope="module")
def reference(tmp_path_factory, train_options):
    folder = tmp_path_factory.mktemp("mpirun")
    done = launch("mpirun", folder, *train_options, "--tensorboard")
    assert done.status == 0, done.output
    return folder / "out"


@pytest.mark.parametrize("launcher", ["torchrun", "ray", "torchx"])
def test_the_snapshot_is_mpiruns_bit_for_bit(launcher, reference, train_options, tmp_path, request, capsys):
    if launcher == "ray":
        out = request.getfixturevalue("under_ray")[0] / "healthy"
    else:
        done, out = launch(launcher, tmp_path, *train_options), tmp_path / "out"
        assert done.status == 0, done.output
    snapshots = [str(folder / "parity" / "step-00000008.h5") for folder in (reference, out)]

    assert result_of(out)["world_size"] == 2
    assert main(["compare", *snapshots, "--rtol", "0", "--atol", "0"]) == 0, capsys.readouterr()


@pytest.mark.parametrize("launcher", ["mpirun", "torchrun", "ray", "torchx"])
def test_a_flipped_bit_is_reported(launcher, train_options, tmp_path, request):
    if launcher == "ray":
        out = request.getfixturevalue("under_ray")[0] / "faulty"
    else:
        done, out = launch(launcher, tmp_path, *train_options, *FAULT), tmp_path / "out"
        assert done.status == (3 if launcher == "mpirun" else 1), done.output
        assert done.output.count("parity FAILED") == 1, done.output

    (finding,) = result_of(out)["findings"]
    assert (finding["code"], finding["step"], finding["tensors"]) == ("bit_flip", 5, ["0.weight"])
    assert 1 in finding["ranks"]
    assert main(["compare", str(out)]) == 3


def test_tensorboard_reads_the_runs_metrics(reference):
    events, lines = EventAccumulator(str(reference / "tensorboard")).Reload(), metrics_of(reference)

    assert [event.step for event in events.Scalars("loss")] == [2, 4, 6, 8]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([line["loss"] for line in lines])
    assert events.Scalars("eval/loss")[-1].value == pytest.approx(lines[-1]["eval"]["loss"])
    assert json.loads((reference / "config.json").read_text())["options"]["tensorboard"]
