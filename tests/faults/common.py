"""What the faulty and the healthy programs share. They are ordinary torchrun scripts, and know nothing of hpcddp."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.body(x).tanh())


class Keywords(Net):
    """It is called as Hugging Face's models are, and has no dropout module."""

    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout

    def forward(self, *, features):
        return self.head(F.dropout(self.body(features), self.dropout, self.training))


def rank():
    return int(os.environ["RANK"])


def batches(steps=6, seed=None):
    generator = torch.Generator().manual_seed(100 + (rank() if seed is None else seed))
    for step in range(1, steps + 1):
        x = torch.randn(8, 8, generator=generator)
        yield step, x, x[:, :4].sin() * 3


def samples(count):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
    return torch.utils.data.TensorDataset(x, x[:, :4].sin() * 3)


def epoch_of(loader):
    return ((step, x, y) for step, (x, y) in enumerate(loader, 1))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.02, momentum=0.9)


def train(model, optimizer, data=None, before_step=None, loss=F.mse_loss):
    for step, x, y in data or batches():
        optimizer.zero_grad()
        loss(model(x), y).backward()
        if before_step:
            before_step(step)
        optimizer.step()


def sharded(model, shape=None):
    names = ("replica", "shard") if shape else None
    return fully_shard(model, mesh=init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names))


def flip(tensor, index=5, bit=3):
    tensor.detach().view(-1).view(torch.int32)[index] ^= 1 << bit


def run_named(programs):
    dist.init_process_group("gloo")
    try:
        programs[sys.argv[1]]()
    finally:
        dist.destroy_process_group()
