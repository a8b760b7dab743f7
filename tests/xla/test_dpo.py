"""DPO with fixed shapes."""

import math

import pytest
from torch_xla.debug import metrics

import hpcddp
from tests.launching import metrics_of
from tests.llm import tiny
from tests.llm.preferences import CLIP, LR, PAIRS, gap, train_plainly
from tests.xla.test_training import marks  # noqa: F401


def test_dpo_compiles_in_two_steps_and_equals_a_plain_loop(train, marks, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("HPCDDP_CACHE", str(tmp_path / "cache"))
    base, data = tiny.save_model(tmp_path / "base"), tiny.write_lines(PAIRS, tmp_path / "data.jsonl")
    held_out = tiny.write_lines(PAIRS[:5], tmp_path / "held.jsonl")
    rows = len(hpcddp.Llm(base, data, holdout=0, context=96, objective="dpo").rows[0])
    train(
        f"--workload llm --objective dpo --base-model {base} --data {data} --eval-data {held_out} --context 96 "
        f"--steps 5 --batch-size {rows} --optimizer sgd --momentum 0.9 --lr {LR} --clip-norm {CLIP} "
        "--schedule constant --precision fp32"
    )
    assert marks[2][0] == marks[4][0]
    assert set(metrics.executed_fallback_ops()) <= {"aten::_local_scalar_dense"}
    model, losses = train_plainly(base, steps=5)
    assert gap(hpcddp.load_weights(train.out), model) < 1e-5
    last = metrics_of(train.out)[-1]
    assert last["loss"] == pytest.approx(losses[-1], abs=1e-5) and last["eval"]["loss"] < math.log(2) - 0.05
