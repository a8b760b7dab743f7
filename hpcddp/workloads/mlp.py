"""The default workload: a small regression on synthetic data."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from hpcddp.errors import UsageError

OUTPUTS = 5
EVAL_SAMPLES = 256
# Curvature grows with the square of this. At 2, plain SGD shows progress within 50 steps at a learning rate of 0.001
# and is still stable at 0.1.
INPUT_SCALE = 2.0


@dataclass
class Mlp:
    """A 10-128-5 network that learns a fixed affine map by mean squared error."""

    num_samples: int = field(default=1024, metadata={"help": "training samples to generate"})
    input_dim: int = field(default=10, metadata={"help": "features in a sample"})

    def __post_init__(self) -> None:
        for flag, value in (("--num-samples", self.num_samples), ("--input-dim", self.input_dim)):
            if value < 1:
                raise UsageError(f"{flag} {value} is too small; use 1 or more.")

    def model(self) -> nn.Sequential:
        return nn.Sequential(nn.Linear(self.input_dim, 128), nn.ReLU(), nn.Linear(128, OUTPUTS))

    def dataset(self) -> TensorDataset:
        return self._draw(self.num_samples, seed=1)

    def eval_dataset(self) -> TensorDataset:
        return self._draw(EVAL_SAMPLES, seed=2)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return nn.functional.mse_loss(output, target)

    def _draw(self, count: int, seed: int) -> TensorDataset:
        weight = torch.randn(self.input_dim, OUTPUTS, generator=torch.Generator().manual_seed(0))
        inputs = torch.randn(count, self.input_dim, generator=torch.Generator().manual_seed(seed))
        # In float64, so that the thread count, which sets the order of the sums, does not reach the targets' bits.
        targets = inputs.double() @ weight.double() * (0.5 / self.input_dim**0.5) + torch.linspace(-2, 2, OUTPUTS)
        return TensorDataset(inputs * INPUT_SCALE, targets.to(inputs.dtype))
