from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import TensorDataset


def spirals(count, seed):
    turn = 6 * torch.rand(count, generator=torch.Generator().manual_seed(seed))
    arm = torch.arange(count) % 2
    angle = turn + torch.pi * arm
    return TensorDataset(torch.stack([turn * angle.cos(), turn * angle.sin()], 1), arm)


@dataclass
class Spirals:
    width: int = 64  # becomes --width

    def model(self):
        return nn.Sequential(
            nn.Linear(2, self.width), nn.Tanh(), nn.Linear(self.width, self.width), nn.Tanh(), nn.Linear(self.width, 2)
        )

    def dataset(self):
        return spirals(4096, seed=0)

    def loss(self, output, target):
        return nn.functional.cross_entropy(output, target)

    def eval_dataset(self):
        return spirals(512, seed=1)

    def metrics(self, output, target):
        return {"accuracy": (output.argmax(1) == target).float().mean()}
