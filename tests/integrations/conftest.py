"""One workload, with the same options, for every launcher."""

import json
import sys

import pytest

from hpcddp.config.options import flag
from tests.integrations.isolation import run_isolated
from tests.integrations.planted import SPEC

OPTIONS = {"backend": "cpu", "steps": 8, "global_batch_size": 16, "parity_every": 1, "log_interval": 2}


@pytest.fixture(scope="session")
def train_options():
    return ["--workload", SPEC, *(str(word) for name, value in OPTIONS.items() for word in (flag(name), value))]


@pytest.fixture(scope="session")
def under_ray(tmp_path_factory):
    """The folder in which `ray_driver` ran, what it found, and what it printed."""
    folder = tmp_path_factory.mktemp("ray")
    driver = [sys.executable, "-m", "tests.integrations.ray_driver", json.dumps(OPTIONS)]
    # The last is what a Ray that was itself started by srun hands down to its workers.
    done = run_isolated(driver, folder, 400, RAY_USAGE_STATS_ENABLED=0, RAY_DEDUP_LOGS=0, SLURM_STEP_NUM_TASKS=3)
    assert done.status == 0, done.output
    return folder, json.loads((folder / "results.json").read_text()), done.output
