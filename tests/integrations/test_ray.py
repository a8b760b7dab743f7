"""Ray starts only in the `under_ray` fixture. Building a trainer starts nothing."""

import json
import os
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ray.train.torch import TorchTrainer
from ray.train.torch.xla import TorchXLAConfig

from hpcddp import ParityError, UsageError, load_weights
from hpcddp.backends.choice import BackendChoice
from hpcddp.integrations import ray as integration
from hpcddp.integrations.ray import torch_trainer
from hpcddp.workloads.mlp import Mlp
from tests.launching import metrics_of


def test_metrics_verdict_and_weights_reach_rays_result(under_ray):
    folder, results, _ = under_ray
    metrics, lines = results["healthy"]["metrics"], metrics_of(folder / "healthy")

    assert (metrics["status"], metrics["world_size"], metrics["checks"]["replicas"]["status"]) == ("ok", 2, "passed")
    assert (metrics["step"], metrics["loss"], metrics["eval"]) == (8, lines[-1]["loss"], lines[-1]["eval"])
    assert json.loads((folder / "healthy.reports").read_text().splitlines()[0]) == lines[0]
    assert json.loads((folder / "healthy" / "config.json").read_text())["launcher"] == "Ray Train"
    stored = Path(results["healthy"]["checkpoint"])
    assert not (stored / "model.h5").is_symlink()
    torch.testing.assert_close(load_weights(stored), load_weights(metrics["out"]), rtol=0, atol=0)


def test_a_failing_verdict_reaches_it_too(under_ray):
    _, results, output = under_ray
    metrics = results["faulty"]["metrics"]

    assert (metrics["status"], metrics["exit_status"]) == ("parity_failed", 3)
    assert [(each["code"], each["step"]) for each in metrics["findings"]] == [("bit_flip", 5)]
    assert not Path(results["faulty"]["checkpoint"], "model.h5").exists()
    assert output.count("hpcddp: parity FAILED") == 1, "from the workers"
    assert output.count("hpcddp: warning: parity FAILED") == output.count("DO NOT USE THIS RUN") == 1, "from fit()"


def test_fit_can_raise_that_verdict(under_ray, monkeypatch):
    results = under_ray[1]
    trainer = torch_trainer(num_workers=2, on_parity_failure="raise")
    monkeypatch.setattr(TorchTrainer, "fit", lambda _: SimpleNamespace(metrics=results["healthy"]["metrics"]))
    assert trainer.fit().metrics["status"] == "ok"
    monkeypatch.setattr(TorchTrainer, "fit", lambda _: SimpleNamespace(metrics=results["faulty"]["metrics"]))
    with pytest.raises(ParityError) as caught:
        trainer.fit()
    assert [(finding.code, finding.step) for finding in caught.value.findings] == [("bit_flip", 5)]


def test_a_usage_error_on_the_workers_is_raised(under_ray):
    folder, results, _ = under_ray
    assert "UsageError" in results["refused"]["error"] and str(folder / "missing") in results["refused"]["error"]


def test_trn1_gets_xla_and_a_neuron_core_for_each_worker():
    trainer = torch_trainer(num_workers=64, instance_type="trn1.32xlarge", precompile=True)

    assert isinstance(trainer.backend_config, TorchXLAConfig) and trainer.backend_config.neuron_parallel_compile
    assert issubclass(trainer.backend_config.backend_cls, TorchXLAConfig().backend_cls)
    assert (trainer.scaling_config.num_workers, trainer.scaling_config.resources_per_worker) == (
        64,
        {"neuron_cores": 1},
    )


@pytest.mark.parametrize(
    ("settings", "group", "gpu"),
    [({}, "gloo", False), ({"backend": "cuda"}, "nccl", True), ({"instance_type": "trn2.48xlarge"}, "neuron", False)],
)
def test_process_groups(settings, group, gpu):
    trainer = torch_trainer(num_workers=4, **settings)
    assert (trainer.backend_config.backend, trainer.scaling_config.use_gpu) == (group, gpu)


def test_an_xla_worker_gets_the_neuron_environment_and_its_nodes_cores(monkeypatch):
    config = torch_trainer(num_workers=2, instance_type="trn1.2xlarge", cacheset="bert").backend_config
    monkeypatch.setattr(os, "environ", {"HOME": "/home/user", "NEURON_RT_VISIBLE_CORES": "1"})
    monkeypatch.setattr(integration, "choose", lambda name, hardware: BackendChoice(name, "", hardware, on_neuron=True))
    monkeypatch.setattr("hpcddp.backends.environment._prepare_process", lambda choice: None)
    monkeypatch.setattr(integration, "_own_cores", lambda: ("here", "1"))
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "192.0.2.8")
    monkeypatch.setattr(integration.network, "interfaces", lambda: {"127.0.0.1": "lo", "192.0.2.8": "ens32"})
    monkeypatch.setattr(integration.network, "listen", lambda address, port: socket.socket())
    monkeypatch.setattr(TorchXLAConfig().backend_cls, "on_start", lambda *_: None)

    def execute(function, *args):
        if function is integration._own_cores:
            return [("here", "1"), ("here", "0"), ("there", "7")]
        return function(*args)

    workers = SimpleNamespace(execute=execute, execute_single=lambda rank, function, *args: function(*args))
    config.backend_cls().on_start(workers, config)

    assert (os.environ["NEURON_RT_VISIBLE_CORES"], os.environ["PJRT_DEVICE"]) == ("0,1", "NEURON")
    assert "/bert/" in os.environ["NEURON_COMPILE_CACHE_URL"]
    assert {os.environ[f"{library}_SOCKET_IFNAME"] for library in ("GLOO", "CCOM", "NCCL")} == {"ens32"}
    assert os.environ["NEURON_RT_ROOT_COMM_ID"].startswith("192.0.2.8:")
    assert os.environ["XLA_DISABLE_FUNCTIONALIZATION"] == "0"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_workers": 0}, "give 1 to"),
        ({"on_parity_failure": "ignore"}, "use 'warn' or 'raise'"),
        ({"step": 3}, "did you mean steps"),
        ({"steps": 2.5}, "not a whole number"),
        ({"strategy": "zero3"}, "not one of ddp"),
        ({"resume": True}, "add --out"),
        ({"transport": "mpi"}, "needs an MPI launcher"),
        ({"precompile": True}, "for the xla backend"),
        ({"backend": "xla"}, "such as instance_type"),
        ({"backend": "cpu", "instance_type": "trn1.2xlarge"}, "drop one"),
        ({"instance_type": "p4d.24xlarge"}, "not a known instance type"),
        ({"instance_type": "trn1.32xlarge", "num_workers": 40}, "all 32 cores"),
        ({"workload": Mlp}, "give an instance"),
        ({"workload": Mlp(), "input_dim": 3}, "set it on the Mlp"),
        ({"workload": "arrays"}, "'data'"),
        ({"input_dim": 0}, "too small"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(UsageError, match=message):
        torch_trainer(**{"num_workers": 2} | settings)
