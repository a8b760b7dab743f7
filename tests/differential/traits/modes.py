"""Modules that act on train() and eval(), or that change as the steps go by."""

import random

import torch
from torch import nn
from torch.nn import functional as F

from tests.differential.traits.registry import WIDTH, Apply, Layer, linear, trait
from tests.differential.traits.state import normalise


@trait("layers")
def parts_left_in_eval_mode():
    return [Apply(normalise, nn.BatchNorm1d(1).eval()), nn.Dropout(0.5).eval()]


@trait("layers")
def differs_by_mode():
    return Apply(lambda x, drop, layer: x + drop(layer(x)), nn.Dropout(1.0), linear())


@trait("layers", refusal=r"train\(|eval\(")
class MergedInEvalMode(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.randn(WIDTH, WIDTH) / 2, requires_grad=False)
        self.down, self.up = nn.Parameter(torch.randn(2, WIDTH) / 2), nn.Parameter(torch.randn(WIDTH, 2) / 4)
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.base.data += (self.up @ self.down).data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x + F.linear(x, self.base if self.merged else self.base + self.up @ self.down).tanh()


@trait("layers", refusal=r"train\(|eval\(")
class CachedInEvalMode(Layer):
    """Computes a table at its first call in eval mode, and drops it in train()."""

    cache = None

    def train(self, mode=True):
        self.cache = None
        return super().train(mode)

    def forward(self, x):
        if not self.training and self.cache is None:
            self.cache = self.linear.weight.tanh()
        return x + F.linear(x, self.linear.weight.tanh() if self.training else self.cache, self.linear.bias).tanh()


class Timed(Layer):
    """Counts the optimizer's steps, in a buffer so that a resume keeps the count."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))

    def attach(self, optimizer):
        optimizer.register_step_post_hook(lambda *_: self.steps.add_(1))


@trait("layers", refusal="unfr|requires_grad|frozen")
class UnfrozenLater(Timed):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)

    def forward(self, x):
        self.requires_grad_(bool(self.steps >= 2))
        return super().forward(x)


@trait("layers", refusal="requires_grad|frozen")
class FrozenLater(Timed):
    def forward(self, x):
        self.requires_grad_(bool(self.steps < 2))
        return super().forward(x)


@trait("layers", refusal="hook")
class UsedOnEvenSteps(Timed):
    def forward(self, x):
        return x if self.steps % 2 else super().forward(x)


@trait("layers", refusal="group", clashes="resume warmup rate groups optimizer")
class AddedToTheOptimizerLater(Timed):
    """Its weights are not in the optimizer at first."""

    def attach(self, optimizer):
        own = set(self.parameters())
        for group in optimizer.param_groups:
            group["params"] = [weight for weight in group["params"] if weight not in own]

        def add(*_):
            if self.steps == 2:
                optimizer.add_param_group({"params": list(self.parameters()), "lr": 0.01})

        super().attach(optimizer)
        optimizer.register_step_post_hook(add)


@trait("layers")
def draws_from_torch():
    """The numbers have no effect, but the reference check cannot know that, and may take a step in eval mode."""
    layer = Apply(lambda x: x + 0 * torch.rand(()) if layer.training else x)
    return layer


@trait("layers")
def draws_from_python():
    layer = Apply(lambda x: x + 0 * random.random() if layer.training else x)
    return layer
