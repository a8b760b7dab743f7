"""The workload that a list of traits makes. The command and the plain loop both build theirs from it."""

from collections import OrderedDict
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from hpcddp.data.order import samples_at
from tests.differential.traits.hooks import Block
from tests.differential.traits.registry import TRAITS, WIDTH, Apply, Layer, linear

SAMPLES = 23
TOKENS = 4


@contextmanager
def in_float64():
    """Only while building, so that hpcddp runs with torch's usual default."""
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


class SplitBlock(nn.Module):
    """Half a transformer's block: a norm, and the two layers that tensor parallelism splits."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        layers = {"widen": nn.Linear(WIDTH, 2 * WIDTH), "bend": nn.Tanh(), "narrow": nn.Linear(2 * WIDTH, WIDTH)}
        self.mlp = nn.Sequential(OrderedDict(layers))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


@dataclass
class Generated:
    traits: str = ""  # names, with commas
    blocks: bool = False  # wrap each layer in one class, which makes it a unit of sharding and of recomputation
    held_out: int = 7
    split_blocks: bool = False
    resuming: ClassVar[bool] = False  # no field, since a resume must repeat those

    def __post_init__(self):
        self.chosen = [TRAITS[name] for name in self.traits.split(",") if name]
        self.makers = {trait.name: trait.apply for trait in self.of_kind("layers")}
        for trait in self.of_kind("groups"):
            self.groups = trait.apply
        for trait in self.of_kind("optimizer"):
            self.make_optimizer = trait.apply
        for trait in self.of_kind("workload"):
            trait.apply(self)
        if any("outer_form" in trait.tags for trait in self.chosen):
            self.layers = lambda model: list(model.body)

    def of_kind(self, kind):
        return [trait for trait in self.chosen if trait.kind == kind]

    def model(self):
        with in_float64():
            layers = {"first": self.first()}
            for name, make in self.makers.items():
                made = make()
                for index, layer in enumerate(made if isinstance(made, list) else [made]):
                    layers[f"{name}_{index}"] = layer
            if self.split_blocks:
                layers["split"] = Apply(lambda x, first, second: second(first(x)), SplitBlock(), SplitBlock())
            layers |= {"plain": Layer(), "squash": nn.Tanh(), "last": self.last()}
            if self.blocks:
                layers = {name: Block(layer) for name, layer in layers.items()}
            model = nn.Sequential(OrderedDict(layers))
            for trait in self.of_kind("model"):
                model = trait.apply(getattr(model, "body", model)) or model
        return model

    def optimizer(self, model, lr):
        optimizer = self.make_optimizer(self.groups(model))
        for module in model.modules():
            if hasattr(module, "attach"):
                module.attach(optimizer)
        for trait in self.of_kind("stepping"):
            trait.apply(optimizer, model)
        return optimizer

    def tensor_plan(self, model):
        styles = {"widen": "colwise", "narrow": "rowwise", "experts": "experts"}
        names = {path: path.rpartition(".")[2] for path, _ in model.named_modules()}
        return {path: styles[name] for path, name in names.items() if name in styles}

    def samples(self, count):
        x = torch.randn(count, TOKENS, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(count))
        return TensorDataset(x, self.targets(x))

    def training_samples(self):
        return self.samples(SAMPLES)

    def dataset(self):
        return self.training_samples()

    def eval_dataset(self):
        return self.samples(self.held_out)

    # What traits may replace.

    def order(self, step, batch, seed, data_ranks):
        """For the plain loop: which of the training samples a step takes."""
        return samples_at(np.arange((step - 1) * batch, step * batch), seed, SAMPLES)

    def first(self):
        return linear()

    def last(self):
        return linear()

    def groups(self, model):
        return list(model.parameters())

    def make_optimizer(self, groups):
        """Momentum and decay both tell a gradient of zero from none."""
        sparse = any("sparse" in trait.tags for trait in self.chosen)
        return torch.optim.SGD(groups, lr=0.05, momentum=0.8, weight_decay=0 if sparse else 0.1)

    def targets(self, x):
        return x.sin()

    def prediction(self, output):
        return output

    def weight_of(self, target):
        """What the loss divides by."""
        return len(target)

    def loss(self, output, target):
        return F.mse_loss(self.prediction(output), target)

    def metrics(self, output, target):
        return {"error": (self.prediction(output) - target)[:, 0].abs().mean()}
