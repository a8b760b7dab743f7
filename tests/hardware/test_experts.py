"""The experts' kernel on the real device. A run would only warn of one that is dropped, and here that is a failure."""

import shlex

import pytest

from tests.launching import metrics_of, result_of


def test_a_mixture_of_experts_learns_by_the_device_s_kernel_in_bf16_what_it_learns_in_fp32(allocation):
    from tests.llm import routed, tiny

    base = routed.save_mixture(allocation.folder / "base-experts", "qwen3_moe", head_dim=64, router_aux_loss_coef=0.01)
    data = tiny.write_lines(tiny.RECORDS * 40, allocation.folder / "records-experts.jsonl")
    words = f"--workload llm --base-model {shlex.quote(base)} --data {shlex.quote(data)} --context 128 --holdout 0.1"
    wide, narrow = (
        allocation.train(f"experts-{name}", f"{words} --batch-size 2 --steps 8 --lr 0.003 --precision {name}")[0]
        for name in ("fp32", "bf16")
    )
    result = result_of(narrow)
    assert result["kernels"]["experts"] == ("grouped_mm" if allocation.backend in ("cpu", "cuda") else "blocks")
    assert "compiler" not in result["kernels"]["not_used"] and result["warnings"] == []
    assert metrics_of(narrow)[-1]["eval"]["loss"] == pytest.approx(metrics_of(wide)[-1]["eval"]["loss"], rel=0.03)
