"""`llm` in bf16 and fp8 under the layouts, with every check on."""

import pytest
import torch

import hpcddp
from tests.faults.planting import hook_engines
from tests.llm.tiny import RECORDS, save_model, write_lines

CHECKS = "--audit --replay 1 --parity-every 1 --reference 1"


@pytest.fixture
def flags(job, folder, monkeypatch):
    monkeypatch.setenv("HPCDDP_CACHE", str(folder / "cache"))
    monkeypatch.setattr("hpcddp.backends.base.Backend.has_fp8", lambda backend: True)
    base = job.channel.on_root(lambda: save_model(folder / "base", attention_bias=True))
    data = job.channel.on_root(lambda: write_lines(RECORDS, folder / "data.jsonl"))
    workload = f"--workload llm --base-model {base} --data {data} --context 64 --holdout 0.25"
    return f"{workload} --global-batch-size 8 --schedule constant --lr 0.01 --momentum 0.9"


@pytest.mark.parametrize(
    "layout",
    [
        "bf16 --strategy zero1 --microbatches 2",
        "bf16 --strategy fsdp --tensor-parallel 2 --sequence-parallel --lora-rank 2 --activation-checkpointing",
        "bf16 --strategy fsdp --stages 2 --microbatches 2",
        "fp8 --strategy fsdp --tensor-parallel 2",
    ],
)
def test_every_check_passes(command, flags, layout):
    result = command(f"{flags} {CHECKS} --steps 1 --precision {layout}")
    assert [result["checks"][name]["status"] for name in ("reduction", "replay", "reference")] == ["passed"] * 3
    assert not result["warnings"]


def test_fsdp_gathers_bf16_gives_ddp_s_weights_and_resumes_exactly(command, flags, job, monkeypatch):
    gathered = {}

    def watch(engine):
        block = engine.model.model.layers[1]
        block.mlp.register_forward_hook(
            lambda *_: gathered.update((key, each.dtype) for key, each in block.named_parameters())
        )

    flags += " --precision bf16 --microbatches 2 --reference 0 --replay off"
    for out, more in (
        ("ddp", "--steps 1"),
        ("whole", "--strategy fsdp --steps 2"),
        ("parts", "--strategy fsdp --steps 1"),
    ):
        command(f"{flags} {more}", out=out)
    ddp, fsdp = (hpcddp.load_weights(command.folder / out) for out in ("ddp", "parts"))
    torch.testing.assert_close(fsdp, ddp, rtol=0, atol=1e-7)  # a sum in bf16 would be off by 1e-6 or more
    hook_engines(monkeypatch, before_step=watch)
    command(f"{flags} --strategy fsdp --steps 2 --resume", out="parts")
    whole, parts = (hpcddp.load_weights(command.folder / out) for out in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    assert (
        {key for key, dtype in gathered.items() if dtype == torch.bfloat16}
        == {key for key in gathered if key.endswith("proj.weight")}
        != set()
    )
