"""One pass over six shards of unequal length."""

import itertools
import random

import torch

import hpcddp
from examples.streamed_pretraining import Pretraining
from tests import oracle
from tests.launching import result_of

KILL_AT = 7
CONTEXT, BATCH = 8, 6


def flags(folder):
    for number in range(6):
        (folder / f"shard-{number}.txt").write_bytes(random.Random(number).randbytes(130 + 11 * number))
    return (
        f"--workload examples/streamed_pretraining.py:Pretraining --shards {folder}/shard-*.txt --context {CONTEXT} "
        f"--width 16 --global-batch-size {BATCH} --epochs 1 --lr 0.1 --momentum 0.9"
    )


def windows(paths):
    for text in (path.read_bytes() for path in paths):
        yield from (list(text[start : start + CONTEXT + 1]) for start in range(0, len(text) - CONTEXT, CONTEXT + 1))


def check(out, folder, ranks):
    workload = Pretraining("", CONTEXT, 16)
    torch.manual_seed(1234)
    model = workload.model()
    optimizer = oracle.sgd(0.1)(model)
    streams = [windows(sorted(folder.glob("shard-*.txt"))[rank::ranks]) for rank in range(ranks)]
    steps = 0
    while len(rows := [row for stream in streams for row in itertools.islice(stream, BATCH // ranks)]) == BATCH:
        tokens = torch.tensor(rows)
        optimizer.zero_grad()
        workload.loss(model(tokens[:, :-1]), tokens[:, 1:]).backward()
        optimizer.step()
        steps += 1
    assert result_of(out)["steps"] == steps > KILL_AT
    assert oracle.largest_gap(hpcddp.load_weights(out), model) < 1e-5
