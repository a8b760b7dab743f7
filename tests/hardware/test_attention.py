"""The real attention kernels. A run would only warn of one that is dropped, and here that is a failure."""

import json
import shlex

import pytest

from tests.launching import metrics_of, result_of

FLASH = {"cuda": "varlen_flash", "neuron": "nki_cte", "xla": "nki_flash"}


def test_the_kernels_agree_with_the_plain_computation(allocation):
    seen = allocation.folder / "attention.json"
    allocation.launch("attention", "-m", "tests.hardware.attention_on_device", allocation.backend, seen)
    for model, choices in json.loads(seen.read_text()).items():
        beyond_flash = "flex" if allocation.backend == "cuda" else None
        wanted = FLASH.get(allocation.backend) if model in ("llama", "window") else beyond_flash
        assert {choice["kernel"] for choice in choices} == {wanted}, (model, choices)


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_llm_learns_by_a_kernel_what_it_learns_by_transformers_attention(allocation, family):
    from tests.llm import tiny

    sizes = {"head_dim": 64, "sliding_window": 9, "max_position_embeddings": 512}
    base = tiny.save_model(allocation.folder / f"base-{family}", family, **sizes)
    data = tiny.write_lines(tiny.RECORDS * 40, allocation.folder / f"records-{family}.jsonl")
    words = (
        f"--workload llm --base-model {shlex.quote(base)} --data {shlex.quote(data)} --context 512 --holdout 0.1 "
        "--batch-size 2 --steps 8 --lr 0.003 --precision bf16 --activation-checkpointing"
    )
    plain, _ = allocation.train(f"{family}-plain", f"{words} --attention eager --no-compile")
    compiled = {"compiled": "--compile"} if allocation.backend in ("cuda", "neuron") else {}
    selective = {"selective": "--keep-activations narrow"} if allocation.backend == "cuda" else {}  # and compiled
    ways = {"kernel": "--no-compile"} | compiled | selective
    for way, flag in ways.items():
        out, _ = allocation.train(f"{family}-{way}", f"{words} {flag}")
        result = result_of(out)
        if family == "mistral":
            assert result["kernels"]["attention"] == FLASH.get(allocation.backend, "by_record"), result["kernels"]
        else:
            assert result["kernels"]["attention"] == ("flex" if allocation.backend == "cuda" else "masked")
        assert result["warnings"] == [] and "compiler" not in result["kernels"]["not_used"], result["kernels"]
        assert bool(result["kernels"].get("compiled")) == (way != "kernel")
        assert metrics_of(out)[-1]["eval"]["loss"] == pytest.approx(metrics_of(plain)[-1]["eval"]["loss"], rel=0.02)
