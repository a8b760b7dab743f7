"""`run` on Lightning, Fabric, Accelerate and Hugging Face's Trainer."""

import pytest

from tests.faults.bits import run_both_ways
from tests.faults.table import programs
from tests.launching import ROOT

FILE = "tests/integrations/frameworks.py"


@pytest.mark.parametrize("flags", ["", "--audit --parity-every 1"], ids=["default", "audit"])
@pytest.mark.parametrize("name", programs(FILE))
def test_a_healthy_program_passes_and_keeps_its_bits(command, name, flags):
    result = run_both_ways(command, flags, ROOT / FILE, name)
    assert result["warnings"] == [] and result["last_verified_step"] == result["steps"] >= 12
    expected = ["health", "finite"]
    if name != "accelerate_local_sgd":
        expected += ["replicas", *["reduction"] * bool(flags)]
    assert {name for name, check in result["checks"].items() if check["status"] == "passed"} == set(expected)


@pytest.mark.parametrize(
    "name, code",
    [
        ("lightning_trainer", "not_in_optimizer"),
        ("fabric", "identical_dropout"),
        ("accelerate_accumulating", "gradients_not_cleared"),
        ("transformers_trainer", "updates_rounded_away"),
    ],
)
def test_a_mistake_is_found_inside_the_framework(command, name, code):
    result = command("run --transport mpi", ROOT / FILE, name, "mistaken")
    assert [found["code"] for found in result["warnings"]] == [code]
