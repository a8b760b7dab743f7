"""`llm` in fp8 and under fsdp in bf16, on the real devices. A kernel that is dropped is a failure here."""

import shlex

import pytest

from tests.launching import metrics_of, result_of


def test_llm_learns_in_fp8_and_under_fsdp_what_it_learns_in_bf16(allocation):
    import torch

    from tests.llm import tiny

    base = tiny.save_model(allocation.folder / "base-precision", head_dim=64, max_position_embeddings=512)
    data = tiny.write_lines(tiny.RECORDS * 40, allocation.folder / "records-precision.jsonl")
    words = (
        f"--workload llm --base-model {shlex.quote(base)} --data {shlex.quote(data)} --context 512 --holdout 0.1 "
        "--batch-size 2 --steps 8 --lr 0.003"
    )
    usual, _ = allocation.train("precision-bf16", f"{words} --precision bf16")
    ways = {} if allocation.backend == "xla" else {"fsdp": "--precision bf16 --strategy fsdp"}
    if allocation.backend == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
        ways["fp8"] = "--precision fp8"
    for way, flags in ways.items():
        out, _ = allocation.train(f"precision-{way}", f"{words} {flags}")
        result = result_of(out)
        assert result["warnings"] == [] and result["kernels"].get("products") == ("fp8" if way == "fp8" else None)
        assert metrics_of(out)[-1]["eval"]["loss"] == pytest.approx(metrics_of(usual)[-1]["eval"]["loss"], rel=0.03)
