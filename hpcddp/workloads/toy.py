"""The smallest workload, whose gradients can be worked out by hand."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from hpcddp.errors import UsageError


@dataclass
class Toy:
    """A 10-10-5 network whose loss is the sum of its outputs. It tests a cluster and learns nothing."""

    num_samples: int = field(default=1024, metadata={"help": "training samples to generate"})
    input_dim: int = field(default=10, metadata={"help": "features in a sample"})

    def __post_init__(self) -> None:
        for flag, value in (("--num-samples", self.num_samples), ("--input-dim", self.input_dim)):
            if value < 1:
                raise UsageError(f"{flag} {value} is too small; use 1 or more.")

    def model(self) -> nn.Sequential:
        return nn.Sequential(nn.Linear(self.input_dim, 10), nn.ReLU(), nn.Linear(10, 5))

    def dataset(self) -> TensorDataset:
        inputs = torch.randn(self.num_samples, self.input_dim, generator=torch.Generator().manual_seed(0))
        return TensorDataset(inputs, torch.zeros(self.num_samples))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return output.sum(dim=1).mean()
