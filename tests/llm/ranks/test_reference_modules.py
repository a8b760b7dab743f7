"""A split Hugging Face model, compared block by block as one that fits in no process is."""

import pytest

from hpcddp.checks.reference.modules import comparison
from tests.llm.ranks.test_files import LORA, flags  # noqa: F401
from tests.ranks.test_reference_modules import plant, unasked  # noqa: F401

pytestmark = pytest.mark.usefixtures("unasked")


@pytest.fixture
def one_step(flags, monkeypatch):  # noqa: F811
    monkeypatch.setattr(comparison, "_WHOLE_BYTES", 0)
    return f"{flags} --steps 1 --eval-every 0 --checkpoint-every off --cleanup"


@pytest.mark.parametrize(
    "layout",
    [
        "--tensor-parallel 4 --sequence-parallel --precision bf16",
        f"--tensor-parallel 2 --stages 2 {LORA}",
        "--tensor-parallel 2 --strategy fsdp --activation-checkpointing",
    ],
)
def test_every_block_passes(command, one_step, layout):
    result = command(f"{one_step} {layout}")
    assert result["warnings"] == []
    assert not any("layers" in line for line in result["checks"]["reference"]["coverage"]["not_compared"])


@pytest.mark.parametrize(
    "path, direction", [("model.layers.1.mlp.act_fn", "backward"), ("model.layers.0.self_attn.k_proj", "forward")]
)
def test_a_wrong_kernel_is_named(command, one_step, monkeypatch, path, direction):
    plant(monkeypatch, path, direction, error=1.5)
    assert [found["module"] for found in command(f"{one_step} --tensor-parallel 4")["warnings"]] == [path]
