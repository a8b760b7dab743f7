"""`--strategy auto`."""

import json

import h5py
import numpy as np
import pytest

from hpcddp.backends.base import Backend
from tests.launching import ROOT

GPT = f"--workload gpt --data {ROOT}/README.md --context 8 --width 32 --optimizer sgd --momentum 0.9 --eval-every 0"


def layout_taken(command):
    history = map(json.loads, (command.out / "history.jsonl").read_text().splitlines())
    return [event for event in history if event["event"] == "layout"][-1]


def weights(command):
    with h5py.File(command.out / "model.h5") as file:
        return np.concatenate([np.ravel(values) for values in file["weights"].values()])


@pytest.mark.ranks(2)
def test_less_memory_changes_the_layout_and_not_the_result(command, monkeypatch):
    def with_memory(size):
        monkeypatch.setattr(Backend, "capacity", lambda _: size)

    auto = f"{GPT} --strategy auto --batch-size 2"
    assert command(f"{auto} --steps 3", out="roomy")["strategy"] == "ddp"
    assert "--strategy auto takes --strategy ddp, which needs about" in command.output
    expected = weights(command)

    with_memory(400_000)
    command(f"{auto} --steps 2", out="tight")
    tight = layout_taken(command)
    assert tight["tensor_parallel"] == 2

    with_memory(1 << 30)
    command(f"{auto} --steps 3 --resume", out="tight")
    assert "keeps the run's layout" in command.output and layout_taken(command)["tensor_parallel"] == 2
    np.testing.assert_allclose(weights(command), expected, atol=1e-6)

    command(f"{auto} --steps 4 --resume --tensor-parallel 1 --microbatches 2", out="tight")
    assert (layout_taken(command)["tensor_parallel"], layout_taken(command)["microbatches"]) == (1, 2)
    assert "global batch 4," in command.output

    with_memory(1000)
    command(auto, out="none", status=2)
    assert command.output.count("no layout fits") == 1
