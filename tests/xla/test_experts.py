"""Mixtures of experts on real XLA devices."""

import pytest

from hpcddp.cli import main
from tests.launching import metrics_of, result_of
from tests.llm.routed import SGD_FLAGS, save_mixture
from tests.llm.tiny import RECORDS, write_lines
from tests.xla.test_launches import devices, launch, seen


def test_split_experts_and_the_router_loss_match_without_a_sort_and_compile_in_two_steps(tmp_path):
    results = seen(launch("experts", cwd=tmp_path, HPCDDP_CACHE=tmp_path / "cache", **devices(4)))
    assert results.pop("unwanted") == [] and results
    for found in results.values():
        assert found["kernel"] == "blocks" and found["gap"] < 1e-5
        assert found["losses"] == pytest.approx(found["plain"], abs=1e-5)
        assert len(set(found["compilations"][1:])) == 1


def test_the_command_adapts_experts_in_bf16_and_passes_its_checks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HPCDDP_CACHE", str(tmp_path / "cache"))
    flags = f"--workload llm --base-model {save_mixture('base', 'mixtral')} --data {write_lines(RECORDS)} {SGD_FLAGS}"
    for backend, precision in (("xla", "bf16"), ("cpu", "fp32")):
        assert (
            main(f"{flags} --lora-rank 2 --steps 2 --backend {backend} --precision {precision} --out {backend}".split())
            == 0
        )
    assert result_of("xla")["checks"]["reference"]["status"] == "passed"
    losses = [[line["loss"] for line in metrics_of(backend)] for backend in ("xla", "cpu")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)
