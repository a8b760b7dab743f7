"""Experts with the attributes of transformers' interface, which hpcddp computes by a kernel of its own and splits."""

import torch
from torch import nn

from tests.differential.traits.registry import WIDTH, trait

COUNT, INNER = 5, 8


class StackedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.has_gate = self.has_bias = self.is_concatenated = True
        self.is_transposed = False
        self.gate_up_proj = nn.Parameter(torch.randn(COUNT, 2 * INNER, WIDTH) / 2)
        self.gate_up_proj_bias = nn.Parameter(torch.randn(COUNT, 2 * INNER))
        self.down_proj = nn.Parameter(torch.randn(COUNT, WIDTH, INNER) / 3)
        self.down_proj_bias = nn.Parameter(torch.randn(COUNT, WIDTH))

    def _apply_gate(self, gate_up):
        gate, up = gate_up.chunk(2, -1)
        return gate.sigmoid() * up

    def forward(self, tokens, choices, weights):
        inner = torch.einsum("tkoi,ti->tko", self.gate_up_proj[choices], tokens) + self.gate_up_proj_bias[choices]
        outputs = torch.einsum("tkoi,tki->tko", self.down_proj[choices], self._apply_gate(inner))
        return ((outputs + self.down_proj_bias[choices]) * weights[..., None]).sum(1)

    forward.__module__ = "transformers.integrations.moe"  # a forward() of the user's own would be left to run


# Under sequence parallelism, all layers between it and the other split ones would get a part of each row.
@trait("layers", clashes="sequence_parallel")
class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, COUNT), StackedExperts()

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(-1).topk(2)
        return x + self.experts(tokens, choices, weights).tanh().view_as(x)
