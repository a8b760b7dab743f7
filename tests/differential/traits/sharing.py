"""One tensor under several names, and weights that are used outside their own module's forward."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from tests.differential.traits.registry import Apply, Layer, linear, trait


@trait("layers")
def tied_weight():
    first, second = Layer(), Layer()
    second.linear.weight = first.linear.weight
    return [first, second]


@trait("layers")
def layer_used_twice():
    layer = Layer()
    return [layer, Layer(), layer]


@trait("layers", refusal="same memory", tags="updated_twice")
def tied_by_memory():
    first, second = Layer(), Layer()
    second.linear.weight = nn.Parameter(first.linear.weight.t())
    return [first, second]


def borrower(owner):
    return Apply(lambda x, own: x + own(F.linear(x, owner.linear.weight.t())).tanh(), linear())


@trait("layers", refusal="another stage|other stage|outside")
def borrowed_weight():
    owner = Layer()
    return [owner, borrower(owner)]


@trait("layers", refusal="another stage|other stage|outside")
def borrowed_frozen_weight():
    owner = Layer().requires_grad_(False)
    return [owner, borrower(owner)]


@trait("layers", refusal="memory", tags="updated_twice")
def overlapping_parameters():
    whole, part = Layer(), Layer()
    part.linear.bias = nn.Parameter(whole.linear.weight.data[1])
    return [whole, part]


@trait("layers", refusal="memory")
class BufferThatViewsAWeight(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("view", self.linear.bias.detach())

    def forward(self, x):
        return super().forward(x) + self.view


@trait("layers", refusal="memory|computed from")
class AttributeThatViewsAWeight(Layer):
    def __init__(self):
        super().__init__()
        self.view = self.linear.bias.detach()

    def forward(self, x):
        return super().forward(x) + self.view


@trait("layers")
def copied_layer():
    layer = Layer()
    return [layer, copy.deepcopy(layer)]


@trait("layers", refusal="outside")
def block_entered_without_a_call():
    return Apply(lambda x, first, second: second.linear(first(x)).tanh(), Layer(), Layer())


@trait("layers", refusal="outside|functional_call")
def called_with_other_weights():
    def blend(x, first, second):
        halved = {name: weight / 2 for name, weight in second.named_parameters()}
        return torch.func.functional_call(second, halved, first(x))

    return Apply(blend, Layer(), Layer())
