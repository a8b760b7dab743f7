"""The models that the benchmarks train, which hpcddp and its peers share."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import TensorDataset


@dataclass
class Linears:
    width: int = 1024
    depth: int = 8

    def model(self):
        return nn.Sequential(*(nn.Linear(self.width, self.width) for _ in range(self.depth)))

    def dataset(self):
        return TensorDataset(*torch.randn(2, 512, self.width, generator=torch.Generator().manual_seed(0)))

    def loss(self, output, target):
        return nn.functional.mse_loss(output, target)
