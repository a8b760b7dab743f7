"""examples/contrastive.py against a plain loop with BatchNorm and no gathering."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import hpcddp
from examples.contrastive import Contrastive
from tests.launching import metrics_of
from tests.recovery.examples.gan import BATCH, SEED, STEPS, batches

KILL_AT = 7


def flags(folder):
    sizes = f"--width 8 --steps {STEPS} --global-batch-size {BATCH}"
    return f"--workload examples.contrastive:Contrastive {sizes} --seed {SEED}"


def measure(model, views):
    first, second = model(views).unbind(1)
    scores, labels = first @ second.T / 0.1, torch.arange(len(views))
    return torch.stack([F.cross_entropy(scores, labels), (scores.argmax(1) == labels).float().mean()])


def check(out, folder, ranks):
    workload, lines = Contrastive(8), metrics_of(out)
    torch.manual_seed(SEED)
    model = workload.model()
    model.body[1] = nn.BatchNorm1d(8)
    optimizer = workload.optimizer(model, None)
    scheduler = workload.scheduler(optimizer, STEPS)
    for (views, _), line in zip(batches(workload.dataset()), lines, strict=True):
        optimizer.zero_grad()
        measured = measure(model, views)
        measured[0].backward()
        optimizer.step()
        expected = [*measured.tolist(), *scheduler.get_last_lr()]
        assert [line["loss"], line["train"]["matched"], line["lr"]] == pytest.approx(expected, rel=1e-4)
        scheduler.step()
    torch.testing.assert_close(hpcddp.load_weights(out), model.state_dict(), atol=1e-5, rtol=1e-5)

    held_out = workload.eval_dataset().tensors[0]
    with torch.no_grad():
        means = sum(measure(model.eval(), views) * len(views) for views in held_out.split(BATCH)) / len(held_out)
    assert [lines[-1]["eval"][name] for name in ("loss", "matched")] == pytest.approx(means.tolist(), rel=1e-4)
