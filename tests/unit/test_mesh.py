"""Rank arithmetic and layouts, without a launch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcddp.config.settings import EngineConfig
from hpcddp.errors import UsageError
from hpcddp.mesh import AXES, Mesh
from hpcddp.parallel.tensor.plan import Cut, Section
from hpcddp.tensors.layout import Layout
from hpcddp.tensors.placement import LocalTensor

quickly = settings(max_examples=40, derandomize=True, deadline=None)


@quickly
@given(st.tuples(*[st.integers(1, 3)] * 4), st.sets(st.sampled_from(AXES)))
def test_groups_are_the_slices_of_the_grid(sizes, axes):
    mesh = Mesh(*sizes)
    spanned = [number for number, axis in enumerate(AXES) if axis in axes]
    grid = torch.arange(mesh.size).view(sizes).permute([n for n in range(4) if n not in spanned] + spanned)
    groups = grid.reshape(-1, mesh.count(*axes)).tolist()
    assert [list(ranks) for ranks in mesh.partition(*axes)] == groups
    for group in groups:
        assert [mesh.at(rank).index(*axes) for rank in group] == list(range(len(group)))


@pytest.mark.parametrize(
    "options, sizes",
    [
        ({"strategy": "zero1"}, (8, 1, 1, 1)),
        ({"strategy": "fsdp", "shard_size": 2}, (4, 2, 1, 1)),
        ({"strategy": "pipeline"}, (1, 1, 8, 1)),
        ({"strategy": "pipeline", "tensor_parallel": 2}, (1, 1, 4, 2)),
        ({"strategy": "fsdp", "stages": 2, "tensor_parallel": 2}, (1, 2, 2, 2)),
        ({"balance": [3, 1]}, (4, 1, 2, 1)),
    ],
)
def test_a_strategy_is_a_preset(options, sizes):
    assert EngineConfig(**options).mesh(8, 5) == Mesh(*sizes, rank=5)


def test_stages_must_divide_what_tensor_parallelism_leaves():
    with pytest.raises(UsageError, match="3 stages do not divide 4 groups of 2 tensor ranks; use one of 1, 2, 4"):
        EngineConfig(stages=3, tensor_parallel=2).mesh(8)


@quickly
@given(st.sampled_from([(Section(9),), (Section(8), Section(2, 2), Section(2, 2))]), st.integers(1, 7))
def test_shards_of_slices_cover_each_element_once(sections, shards):
    cut = Cut((sum(section.size for section in sections), 3), 0, sections, 4)
    whole, covered = torch.arange(3.0 * cut.shape[0]).view(cut.shape), torch.zeros(cut.shape)
    for index in range(4):
        sliced = Layout((), cut.shape, cut.spans(index))
        parts = [LocalTensor("", "", whole, sliced.rows(cut.local_shape, n, shards, ())) for n in range(shards)]
        assert torch.equal(
            torch.cat([part.cut(whole) for part in parts]), LocalTensor("", "", whole, sliced).cut(whole)
        )
        for box in (box for part in parts for box in part.boxes if box.first):
            covered[box.whole] += 1
    assert (covered == 1).all()
