"""Hooks on parameters, activations, layers and the whole model, and the model's outer form."""

import torch
from torch import nn

from tests.differential.traits.registry import WIDTH, Apply, Layer, trait

LIMIT = 0.01  # below most elements of a mean loss's gradient


class GradientHooked(Layer):
    muted = False  # by the plain loop, until it has the whole batch's gradient


@trait("layers", refusal="hook")
class GradientMask(GradientHooked):
    def __init__(self):
        super().__init__()
        self.linear.weight.register_hook(lambda grad: None if self.muted else grad * torch.eye(WIDTH))


@trait("layers", refusal="hook")
class GradientClamp(GradientHooked):
    def __init__(self):
        super().__init__()
        self.linear.weight.register_hook(lambda grad: None if self.muted else grad.clamp(-LIMIT, LIMIT))


@trait("layers", refusal="hook")
class AccumulatedGradientClamp(GradientHooked):
    def __init__(self):
        super().__init__()
        self.linear.bias.register_post_accumulate_grad_hook(self.clamp)

    def clamp(self, parameter):
        if not self.muted:
            parameter.grad.clamp_(-LIMIT, LIMIT)


@trait("layers", refusal="hook")
class ActivationGradientClamp(Layer):
    def forward(self, x):
        result = super().forward(x)
        if result.requires_grad:
            result.register_hook(lambda grad: grad.clamp(-LIMIT, LIMIT))
        return result


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return -grad / 2


@trait("layers")
def reversed_gradient():
    return Apply(Reverse.apply)


@trait("layers")
def layer_hooks():
    layer = Layer()
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0] / 2)
    layer.register_forward_hook(lambda module, inputs, output: output + module.linear.bias)
    return layer


@trait("layers")
def backward_hook():
    layer = Layer()
    layer.register_full_backward_pre_hook(lambda module, grads: (grads[0] / 2,))
    return [layer, Layer()]


@trait("model", refusal="hook", clashes="outer_form")
def hook_on_the_model(model):
    model.register_forward_hook(lambda module, inputs, output: output / 2)


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, value):
        return self.inner(value)


class Network(nn.Module):
    """No nn.Sequential, so a pipeline needs the workload's layers()."""

    def __init__(self, layers):
        super().__init__()
        self.body = layers

    def forward(self, x):
        for layer in self.body:
            x = layer(x)
        return x


@trait("model", tags="outer_form", clashes="outer_form")
def own_forward(model):
    return Network(model)


@trait("model", refusal="hook", tags="outer_form", clashes="outer_form")
def hook_on_own_forward(model):
    network = Network(model)
    network.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
    return network
