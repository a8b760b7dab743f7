"""Both examples on two XLA devices, with real collectives, against plain PyTorch."""

import copy
import json
import threading
from unittest.mock import patch

import torch
from torch import nn

import hpcddp
from examples.contrastive import Contrastive
from examples.gan import Gan
from hpcddp.parallel.data_ranks import DataRanks, alone
from hpcddp.tensors.nested import take_rows
from tests.oracle import largest_gap
from tests.recovery.examples.gan import batches
from tests.xla import devices

STEPS, ROWS = 5, 8
own = threading.local()


class Clamped(Gan):
    def train_step(self, engine, batch):
        logged = super().train_step(engine, batch)
        with torch.no_grad():
            for weight in engine.model.critic.parameters():
                weight.clamp_(-0.3, 0.3)
        return logged


class Plain:
    def __init__(self, model, optimizers):
        self.model, self.optimizers = model, optimizers

    def backward(self, loss):
        self.model.zero_grad()
        loss.backward()

    def step(self, name):
        self.optimizers[name].step()


def train(world, strategy, workload, start, data):
    engine = hpcddp.parallelize(
        world,
        copy.deepcopy(start),
        strategy=strategy,
        optimizer=lambda model: workload.optimizer(model, None),
        loss=getattr(workload, "loss", None),
        train_step=getattr(workload, "train_step", None),
    )
    own.ranks = engine.data_ranks
    for batch in data:
        world.job.channel.barrier()
        compiled, read = devices.count("CompileTime"), devices.count("TransferFromDeviceTime")
        world.job.channel.barrier()
        engine.train_step(take_rows(batch, 2 * ROWS, slice(world.rank * ROWS, (world.rank + 1) * ROWS)))
    late = [devices.count("CompileTime") - compiled, devices.count("TransferFromDeviceTime") - read]
    world.job.channel.barrier()
    return {name: tensor.cpu() for name, tensor in engine.model.state_dict().items()}, late, engine.metrics()


def train_plainly(workload, start, data):
    model = copy.deepcopy(start)
    if isinstance(workload, Contrastive):
        model.body[1] = nn.BatchNorm1d(8)
    optimizer = workload.optimizer(model, None)
    for inputs, target in data:
        if isinstance(workload, Gan):
            logged = workload.train_step(Plain(model, optimizer), (inputs, target))
            continue
        optimizer.zero_grad()
        with alone():
            logged = workload.loss(model(inputs), target)
        logged.pop("loss").backward()
        optimizer.step()
    return model, {name: value.item() for name, value in logged.items()}


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = {}
    for workload in (Clamped(8), Contrastive(8)):
        data = [take_rows(batch, 17, slice(2 * ROWS)) for batch in batches(workload.dataset(), STEPS)]
        cases[type(workload).__name__] = workload, workload.model(), data
    runs = [(strategy, name) for strategy in ("ddp", "zero1") for name in cases]
    with patch.object(DataRanks, "meant", lambda: own.ranks):  # ranks are threads here, and elsewhere processes
        outcomes = devices.run(lambda world: [train(world, strategy, *cases[name]) for strategy, name in runs])
    seen = {}
    for (strategy, name), (state, late, logged) in zip(runs, outcomes):
        model, values = train_plainly(*cases[name])
        buffers = [(state[key] - buffer).abs().max().item() for key, buffer in model.named_buffers()]
        gaps = [largest_gap(state, model), *buffers, *(abs(logged[key] - values[key]) for key in values)]
        seen[f"{strategy} {name}"] = {"gap": max(gaps), "late": late}
    print("seen", json.dumps(seen))
