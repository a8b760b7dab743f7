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


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, hidden):
        parts = (layer(hidden).unflatten(2, (-1, 64)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        return self.out(nn.functional.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, hidden):
        hidden = hidden + self.attention(self.attention_norm(hidden))
        return hidden + self.mlp(self.mlp_norm(hidden))


@dataclass
class Blocks:
    """Transformer blocks, with the usual tensor plan."""

    width: int = 256
    depth: int = 4
    context: int = 128

    columns = ("attention.query", "attention.key", "attention.value", "mlp.0")
    rows = ("attention.out", "mlp.2")

    def model(self):
        return nn.Sequential(*(Block(self.width) for _ in range(self.depth)))

    def tensor_plan(self, model):
        return {f"*.{name}": "colwise" for name in self.columns} | {f"*.{name}": "rowwise" for name in self.rows}

    def dataset(self):
        return TensorDataset(*torch.randn(2, 64, self.context, self.width, generator=torch.Generator().manual_seed(0)))

    def loss(self, output, target):
        return nn.functional.mse_loss(output, target)
