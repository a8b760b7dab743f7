"""Runs a healthy job, a faulty one and a refused one on a local Ray, and writes what Ray's results held."""

import json
import socket
import sys
import tempfile
from pathlib import Path

import ray
import ray.train

from hpcddp.integrations.ray import torch_trainer
from tests.integrations.planted import SPEC, Planted


def fit(name, workload, **options):
    class Recorder(ray.train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            with open(reports, "a") as file:
                print(json.dumps(metrics[0]), file=file)

    reports = Path(f"{name}.reports").absolute()
    config = ray.train.RunConfig(name=name, storage_path=str(Path("storage").absolute()), callbacks=[Recorder()])
    try:
        result = torch_trainer(workload, run_config=config, out=name, **options).fit()
    except ray.train.TrainingFailedError as error:
        return {"error": str(error)}
    return {"metrics": result.metrics, "checkpoint": result.checkpoint.path}


if __name__ == "__main__":
    # Ray probes cloud metadata addresses as it starts.
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this in a namespace that has only loopback"
    options = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        ray.init(
            num_cpus=2,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=scratch,
        )
        results = {
            "healthy": fit("healthy", Planted(), num_workers=2, **options),
            "faulty": fit("faulty", SPEC, num_workers=2, fault="flip", **options),
            "refused": fit("healthy-again", "mlp", num_workers=1, resume_from="missing"),
        }
        ray.shutdown()
    Path("results.json").write_text(json.dumps(results))
