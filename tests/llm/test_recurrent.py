"""Layers that count or carry a state along their row still give each packed record what it gets alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcddp.cli import main
from hpcddp.workloads.llm import Llm
from hpcddp.workloads.llm.recurrent import RecordRows
from tests.llm.checkpoints import load_published, save_published
from tests.llm.running import training
from tests.llm.tiny import RECORDS, mean_loss, plain_loss, write_lines


@pytest.mark.parametrize(
    "family, changes",
    [("qwen3_5", {}), ("lfm2", {}), ("llama4", {}), ("llama4", {"attention_chunk_size": 64, "floor_scale": 30})],
)
def test_the_model_keeps_the_records_of_a_packed_row_apart(family, changes):
    workload = Llm(save_published("base", family, **changes), write_lines(RECORDS), context=64, holdout=0)
    rows = workload.dataset()
    assert len(rows) < len(RECORDS) / 3 and "attention_mask" not in rows[0][0]
    assert mean_loss(workload, rows) == pytest.approx(plain_loss(load_published("base"), rows), abs=1e-5)


@settings(deadline=None, database=None, derandomize=True)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=30))
def test_each_record_gets_a_row_of_its_own_with_little_padding(lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])
    rows = RecordRows.of(positions[None])
    moved = torch.cat([places.flatten() for places in rows.groups])
    assert moved[rows.back].tolist() == list(range(len(positions)))
    assert sum(len(places) for places in rows.groups) == len(lengths)
    assert all(positions[places[:, 0]].eq(0).all() for places in rows.groups)
    assert len(moved) <= sum(max(length + 8, length * 4 / 3) for length in lengths)


class OwnModel(Llm):
    def model(self):
        return load_published(self.base_model).train()


@pytest.mark.parametrize("family", ["qwen3_5_text", "llama4_text"])
def test_a_model_of_ones_own_that_would_mix_records_is_refused(family, capsys):
    words = training(save_published("base", family))
    assert main([*words, "--workload", f"{__name__}:OwnModel"]) == 2
    assert "add --no-pack" in capsys.readouterr().err
