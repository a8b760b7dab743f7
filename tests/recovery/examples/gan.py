"""examples/gan.py against a plain loop, which takes only the samples from hpcddp."""

import pytest
import torch
from torch.nn.functional import softplus

import hpcddp
from examples.gan import Gan
from hpcddp.data.batches import IndexedDataset, StepLoader
from tests.launching import metrics_of
from tests.oracle import largest_gap

KILL_AT = 7
STEPS, BATCH, SEED, CLIP = 10, 17, 5, 0.2


def flags(folder):
    return (
        f"--workload examples.gan:Gan --width 8 --steps {STEPS} --global-batch-size {BATCH} --seed {SEED} "
        f"--clip-norm {CLIP}"
    )


def batches(dataset, steps=STEPS):
    loader = StepLoader(IndexedDataset(dataset, None, SEED, "dataset"), SEED, BATCH, 0, 1, 1)
    return [loader.load(step)[0] for step in range(1, steps + 1)]


def check(out, folder, ranks):
    workload = Gan(8)
    torch.manual_seed(SEED)
    model = workload.model()
    optimizers = workload.optimizer(model, None)

    def update(name, loss):
        model.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model[name].parameters(), CLIP)
        optimizers[name].step()
        return {f"{name}/loss": loss.item(), f"{name}/grad_norm": norm.item(), f"{name}/lr": 0.002}

    for (noise, real), line in zip(batches(workload.dataset()), metrics_of(out), strict=True):
        fake = model.generator(noise)
        logged = update("critic", softplus(-model.critic(real)).mean() + softplus(model.critic(fake.detach())).mean())
        logged |= update("generator", softplus(-model.critic(fake)).mean())
        assert line["train"] == pytest.approx(logged | {"radius": fake.norm(dim=1).mean().item()}, rel=1e-4)
    assert largest_gap(hpcddp.load_weights(out), model) < 1e-5
