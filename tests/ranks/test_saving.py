"""How much of a checkpoint a rank copies in order to write it while training goes on."""

import threading

import pytest
import torch

import hpcddp
from hpcddp.storage.dcp import RankFile

ODD = "--workload tests.workloads:Odd --optimizer adamw --lr 0.01"


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_split_model_stages_only_a_small_share(command, job, monkeypatch, strategy):
    append, written = RankFile.append, {True: 0, False: 0}

    def counting(file, pieces):
        size = sum(piece.tensor.nbytes for piece in pieces)
        if file.path.parent.name.startswith("step-00000001"):
            written[threading.current_thread() is threading.main_thread()] += size
        append(file, pieces)

    monkeypatch.setattr(RankFile, "append", counting)
    command(f"{ODD} --strategy {strategy} --steps 2 --checkpoint-every 1")
    direct, staged = map(sum, zip(*job.channel.allgather((written[True], written[False]))))
    saved = hpcddp.load_weights(command.out / "checkpoints/step-00000001")
    weights = sum(tensor.nbytes for tensor in saved.values())
    assert direct == 0 if strategy == "ddp" else 0 < staged <= weights / 8
    command(f"{ODD} --strategy {strategy} --steps 1", out="short")
    torch.testing.assert_close(saved, hpcddp.load_weights(command.out), rtol=0, atol=0)
