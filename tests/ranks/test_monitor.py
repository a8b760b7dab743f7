"""The one check loop: a check that is plugged in, and what it names after a resume."""

import pytest

from hpcddp.checks import registry
from hpcddp.checks.base import Check, CheckOutcome
from hpcddp.cli import main
from hpcddp.training.trainer import Trainer
from tests.faults import faulty
from tests.faults.common import flip
from tests.faults.planting import at_step

ODD = "--workload tests.workloads:Odd --parity-every 1 --steps 3"


class LargeWeights(Check):
    """As a newcomer would write it: it looks at its own rank alone, and does not communicate."""

    name = "magnitude"
    claim = "below the limit"
    limits = (1e9,) * 3  # by rank

    def after_step(self, step):
        rank, weights = self.subject.job.rank, self.subject.tensors("weights")
        if any(local.tensor.abs().max() > self.limits[rank] for local in weights):
            return CheckOutcome([self.finding("too_large", step, [rank], [], "A weight is large.", "Growth.", "Clip.")])
        return CheckOutcome(tensors=len(weights), bytes=sum(local.tensor.nbytes for local in weights))


@pytest.fixture
def plugged_in(monkeypatch):
    monkeypatch.setattr(registry, "CHECKS", [*registry.CHECKS, f"{__name__}:LargeWeights"])


def test_a_new_check_shows_on_screen_in_the_result_and_in_the_report(command, job, plugged_in):
    status = command(ODD)["checks"]["magnitude"]
    assert (status["status"], status["steps"]) == ("passed", 3)
    assert f"magnitude passed: {status['tensors']} tensors" in command.output
    assert "below the limit at 3 steps" in command.output
    if job.rank == 0:
        assert main(["report", str(command.out)]) == 0
        assert "<b>magnitude</b>" in (command.out / "report.html").read_text()


def test_what_some_ranks_find_ends_a_script_on_all(command, plugged_in, monkeypatch):
    monkeypatch.setattr(LargeWeights, "limits", (1e9, 0, 0))
    result = command("run --transport mpi", faulty.__file__, "bit_flip_in_a_weight", status=3)
    assert [(found["code"], found["step"], found["ranks"]) for found in result["findings"]] == [
        ("too_large", 1, [1, 2])
    ]
    assert result["checks"]["magnitude"]["status"] == "failed"


def test_a_difference_right_after_a_resume_is_not_called_step_0(command, job, monkeypatch):
    command(ODD)
    hook_loading(monkeypatch, lambda engine: job.rank == 1 and engine.model.get_parameter("3.bias").data.add_(1))
    (found,) = command(f"{ODD} --steps 5 --resume", status=3)["findings"]
    assert (found["step"], found["ranks"]) == (3, [1])
    assert "right after resuming from step 3" in found["evidence"]


def test_a_fault_at_the_first_step_after_a_resume_began_there(command, job, monkeypatch):
    command(ODD)
    at_step(monkeypatch, 4, lambda engine: job.rank == 1 and flip(engine.model.get_parameter("1.0.weight")))
    (found,) = command(f"{ODD} --steps 5 --resume", status=3)["findings"]
    assert found["step"] == 4
    assert "since step 3, when they last agreed" in found["evidence"]


def hook_loading(monkeypatch, action):
    run = Trainer.run

    def run_after_action(trainer):
        action(trainer.engine)
        return run(trainer)

    monkeypatch.setattr(Trainer, "run", run_after_action)
