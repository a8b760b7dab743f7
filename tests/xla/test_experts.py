"""Mixtures of experts on real XLA devices."""

import pytest

from tests.xla.test_launches import devices, launch, seen


def test_split_experts_and_the_router_loss_match_without_a_sort_and_compile_in_two_steps(tmp_path):
    results = seen(launch("experts", cwd=tmp_path, HPCDDP_CACHE=tmp_path / "cache", **devices(4)))
    assert results.pop("unwanted") == [] and results
    for found in results.values():
        assert found["kernel"] == "blocks" and found["gap"] < 1e-5
        assert found["losses"] == pytest.approx(found["plain"], abs=1e-5)
        assert len(set(found["compilations"][1:])) == 1
