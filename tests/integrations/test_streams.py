"""Hugging Face's iterable data sets and torchdata's loader as a workload's stream."""

import json
from dataclasses import dataclass

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import hpcddp
from tests.launching import HPCDDP, mpirun, run


@dataclass
class Records:
    folder: str
    kind: str

    def model(self):
        return nn.Linear(1, 1)

    def loss(self, output, target):
        return nn.functional.mse_loss(output, target)

    def stream(self, index, count):
        files, cache = f"{self.folder}/*.jsonl", f"{self.folder}/.cache"
        records = datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=cache)
        if self.kind == "shuffled":
            records = records.shuffle(seed=0, buffer_size=8)
        records = split_dataset_by_node(records, index, count)
        return StatefulDataLoader(records, batch_size=None, num_workers=2) if self.kind == "loader" else records

    def collate(self, items):
        x = torch.tensor([[float(item["x"])] for item in items])
        return x, x.sin()


@pytest.mark.parametrize("kind, workers", [("plain", 1), ("shuffled", 0), ("loader", 0)])
def test_a_resume_has_the_same_bits(tmp_path, monkeypatch, kind, workers):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "data").mkdir()
    for shard in range(4):
        lines = (json.dumps({"x": shard + row / 16}) + "\n" for row in range(14 + shard))
        (tmp_path / f"data/{shard}.jsonl").write_text("".join(lines))

    def train(flags):
        workload = f"--workload tests.integrations.test_streams:Records --folder data --kind {kind}"
        options = "--backend cpu --global-batch-size 6 --lr 0.05 --epochs 2"
        finished = run([*mpirun(2), *HPCDDP, *f"{workload} {options} {flags}".split()], tmp_path)
        assert finished.status == 0, finished
        return finished.output

    assert "60 samples taken, 2 left over" in train("--checkpoint-every 13 --out whole")
    output = train(f"--resume-from whole/checkpoints/step-00000013 --workers {workers} --out resumed")
    assert ("did not lead back" in output) == (kind == "shuffled") and "other samples" not in output, output
    whole, resumed = (hpcddp.load_weights(tmp_path / name) for name in ("whole", "resumed"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
