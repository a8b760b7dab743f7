"""Options and workloads as `train` reads them."""

import json
import sys
from dataclasses import dataclass

import pytest
import torch.distributed as dist

from hpcddp.cli import train_arguments
from hpcddp.config.flags import RESERVED
from hpcddp.workloads import loading
from tests.launching import metrics_of
from tests.workloads import Odd

HERE = "--workload tests.ranks.test_train_options"


@dataclass
class OwnField(Odd):
    log_interval: str = "never"


@dataclass
class Leaves(Odd):
    calls = 0

    def loss(self, output, target):
        self.calls += 1
        if self.calls == 3:
            sys.exit(0)
        return super().loss(output, target)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("epochs, samples, steps", [(1.1, 100, 11), (0.07, 1000, 7), (1.11, 100, 12)])
def test_epochs_count_in_decimal(command, epochs, samples, steps):
    assert command(f"--workload toy --epochs {epochs} --num-samples {samples} --global-batch-size 10")["steps"] == steps


@pytest.mark.ranks(1)
def test_a_later_core_flag_leaves_a_workloads_field_alone(command, monkeypatch):
    for module in (train_arguments, loading):  # as if --log-interval had come after the first release
        monkeypatch.setattr(module, "RESERVED", RESERVED - {"log_interval"})
    command(f"{HERE}:OwnField --steps 2 --log-interval often", out="field")
    config = json.loads((command.out / "config.json").read_text())
    assert (config["workload"]["log_interval"], config["options"]["log_interval"]) == ("often", 10)
    command("--workload toy --steps 2 --log-interval=1 --num-samples 16", out="core")
    assert [line["step"] for line in metrics_of(command.out)] == [1, 2]
    command("--workload toy --log-interval 0", status=2)
    assert "--log-interval 0 is out of range" in command.output


@pytest.mark.ranks(1, 2)
def test_leaving_with_status_0_on_every_rank_is_no_success(command):
    result = command(f"{HERE}:Leaves --steps 5", status=1)
    if dist.is_initialized():  # a crash leaves the group open
        dist.destroy_process_group()
    assert command.output.count("sys.exit(0) was called before the run had finished (step 3") == 1
    assert (result["status"], result["exit_status"], result["steps"]) == ("error", 1, 2)
