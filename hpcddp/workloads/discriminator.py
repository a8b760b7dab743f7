"""A DCGAN discriminator: convolutions and batch statistics, at any size."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from hpcddp.errors import UsageError

EVAL_SAMPLES = 128


@dataclass
class Discriminator:
    """A DCGAN discriminator that tells one-channel images of noisy waves from plain noise."""

    image_size: int = field(default=32, metadata={"help": "side of the square images, in pixels; 8 or more"})
    width: int = field(default=16, metadata={"help": "channels of the first convolution; later ones have 2x and 4x"})
    num_samples: int = field(default=1024, metadata={"help": "training images, generated on demand"})

    def __post_init__(self) -> None:
        if self.image_size < 8:
            raise UsageError(
                f"--image-size {self.image_size} is too small: the last convolution needs 4x4 pixels after the image "
                "has been halved; use 8 or more."
            )
        for flag, value in (("--width", self.width), ("--num-samples", self.num_samples)):
            if value < 1:
                raise UsageError(f"{flag} {value} is too small; use 1 or more.")

    def model(self) -> nn.Sequential:
        layers: list[nn.Module] = [nn.Conv2d(1, self.width, 4, stride=2, padding=1, bias=False), nn.LeakyReLU(0.2)]
        channels, side = self.width, self.image_size // 2
        while side >= 8:
            wider = min(2 * channels, 4 * self.width)
            layers += [
                nn.Conv2d(channels, wider, 4, stride=2, padding=1, bias=False),
                nn.BatchNorm2d(wider),
                nn.LeakyReLU(0.2),
            ]
            channels, side = wider, side // 2
        return nn.Sequential(*layers, Score(channels, 1, 4, bias=False))

    def dataset(self) -> "Waves":
        return Waves(self.image_size, range(EVAL_SAMPLES, EVAL_SAMPLES + self.num_samples))

    def eval_dataset(self) -> "Waves":
        return Waves(self.image_size, range(EVAL_SAMPLES))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(output, target)

    def metrics(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"accuracy": ((output > 0) == (target > 0.5)).float().mean()}

    def optimizer(self, model: nn.Module, lr: float | None) -> torch.optim.Adam:
        return torch.optim.Adam(model.parameters(), lr=2e-4 if lr is None else lr)


class Score(nn.Conv2d):
    """The last convolution. Where the image size is no power of two it can leave several logits, which it averages."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).mean(dim=(2, 3))


class Waves(Dataset[tuple[Tensor, Tensor]]):
    """An image for each seed: a plane wave in noise (label 1) for odd seeds, noise of equal variance for even ones."""

    def __init__(self, side: int, seeds: range) -> None:
        self.side = side
        self.seeds = seeds

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        seed = self.seeds[index]
        generator = torch.Generator().manual_seed(seed)
        image = torch.randn(1, self.side, self.side, generator=generator)
        if seed % 2:
            direction, phase = (2 * math.pi * torch.rand(2, generator=generator)).tolist()
            axis = torch.linspace(0, 2 * math.pi, self.side)
            wave = torch.sin(axis[:, None] * math.cos(direction) + axis * math.sin(direction) + phase)
            image = 0.6 * image + 0.8 * math.sqrt(2) * wave
        return image, torch.tensor([float(seed % 2)])
