"""Workloads with the shapes that XLA's engines find hard."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from tests.workloads import Odd, Padded


@dataclass
class Masked(Padded):
    """Unequal counts, and blocks that take and return dicts, padded to the one length that XLA needs."""

    def collate(self, items):
        target = torch.stack([F.pad(tags, (0, 9 - len(tags)), value=-100) for _, tags in items])
        tokens = torch.stack([F.pad(row, (0, 9 - len(row))) for row, _ in items])
        return {"tokens": tokens, "mask": target >= 0}, target


@dataclass
class Wide(Odd):
    """A plain sequence with a layer large enough to be sharded on its own."""

    def model(self):
        return nn.Sequential(nn.Linear(7, 513), nn.Tanh(), nn.Linear(513, 515), nn.Tanh(), nn.Linear(515, 3))


@dataclass
class Dropping(Odd):
    def model(self):
        layers = [nn.Sequential(nn.Linear(inputs, 13), nn.Tanh(), nn.Dropout(0.3)) for inputs in (7, 13)]
        return nn.Sequential(*layers, nn.Linear(13, 3))


class _Splitting(nn.Linear):
    def forward(self, x):
        query, key, value = super().forward(x).split([4, 1, 1], -1)
        return query * key.tanh() + value


@dataclass
class Fused(Odd):
    """One projection cut into unequal parts, as in attention with grouped queries."""

    def model(self):
        return nn.Sequential(_Splitting(7, 6), nn.Tanh(), nn.Linear(4, 3))
