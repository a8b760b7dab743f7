from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import Dataset


class Ring(Dataset):
    """Noise, and a point on a ring. hpcddp seeds each sample by its place in the run, so any layout draws the same."""

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        angle = 2 * torch.pi * torch.rand(())
        return torch.randn(8), torch.stack([angle.cos(), angle.sin()])


def mlp(inputs, width, outputs):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, outputs)
    )


@dataclass
class Gan:
    width: int = 64

    def model(self):
        return nn.ModuleDict({"generator": mlp(8, self.width, 2), "critic": mlp(2, self.width, 1)})

    def dataset(self):
        return Ring()

    def optimizer(self, model, lr):
        return {name: torch.optim.Adam(part.parameters(), lr or 0.002, (0.5, 0.99)) for name, part in model.items()}

    def train_step(self, engine, batch):
        generator, critic = engine.model.generator, engine.model.critic
        noise, real = batch
        fake = generator(noise)

        engine.backward(softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean())
        engine.step("critic")

        engine.backward(softplus(-critic(fake)).mean())
        engine.step("generator")
        return {"radius": fake.norm(dim=1).mean()}  # logged; the ring's is 1
