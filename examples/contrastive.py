from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import hpcddp


def pairs(count, seed):
    """Two noisy views of each of `count` things. The target is not needed: a pair's place in the batch is its label."""
    generator = torch.Generator().manual_seed(seed)
    views = torch.randn(count, 1, 16, generator=generator) + 0.5 * torch.randn(count, 2, 16, generator=generator)
    return TensorDataset(views, torch.zeros(count))


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, width, bias=False), nn.SyncBatchNorm(width), nn.SiLU())
        self.head = nn.Linear(width, 16)

    def forward(self, views):
        return F.normalize(self.head(self.body(views.flatten(0, 1))).unflatten(0, (-1, 2)), dim=2)


@dataclass
class Contrastive:
    width: int = 64
    temperature: float = 0.1

    def model(self):
        return Encoder(self.width)

    def dataset(self):
        return pairs(4096, seed=0)

    def eval_dataset(self):
        return pairs(500, seed=1)

    def optimizer(self, model, lr):
        return torch.optim.AdamW(model.parameters(), lr or 0.003)

    def scheduler(self, optimizer, steps):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def loss(self, output, target):
        first, second = hpcddp.all_gather(output).unbind(1)  # the global batch, so every other pair is a negative
        scores = first @ second.T / self.temperature
        labels = torch.arange(len(scores), device=scores.device)
        return {"loss": F.cross_entropy(scores, labels), "matched": (scores.argmax(1) == labels).float().mean()}
