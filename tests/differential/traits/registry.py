"""What a trait is. To add one, put `@trait(KIND)` on a function or class in any file of this folder.

| Kind | Is given | And |
|---|---|---|
| layers | nothing | returns a module, or a list of them, that takes and gives a (rows, tokens, WIDTH) tensor |
| model | the nn.Sequential | changes it, or returns a model to use in its place |
| groups | the model | returns the optimizer's first argument |
| optimizer | that argument | returns the optimizer |
| stepping | the optimizer and the model | adds hooks or a scheduler |
| workload | the workload | replaces some of its methods |

Rows must not affect each other, and only token 0 is never padding. A layer's `attach(optimizer)` method is called
when the optimizer is built.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

WIDTH = 4
TRAITS = {}
ONE_OF_A_KIND = ("groups", "optimizer")


@dataclass(frozen=True)
class Trait:
    name: str
    kind: str
    apply: Callable
    refusal: str | None
    tags: frozenset[str]
    clashes: frozenset[str]
    tolerance: float

    def fits(self, other):
        return not (self.clashes & other.tags or other.clashes & self.tags)

    def is_named_in(self, message):
        """The trait's layers bear its name, so the path of one of their tensors counts."""
        return self.refusal is not None and bool(re.search(f"{self.name}|{self.refusal}", message, re.I))


def trait(kind, refusal=None, tags="", clashes="", tolerance=1e-9):
    """Register a trait under the name of its function or class.

    `refusal` is a pattern for words that name it in a message; without one, no strategy may refuse it. `clashes` are
    the names or tags of traits, and the options, with which it has no meaning in one process. The tag `one_replica`
    keeps it to layouts with one data rank.
    """

    def register(apply):
        name = re.sub(r"(?<!^)(?=[A-Z])", "_", apply.__name__).lower()
        assert name not in TRAITS, name
        own = {name, kind, *tags.split()}
        excluded = {name, *clashes.split(), *([kind] if kind in ONE_OF_A_KIND else [])}
        TRAITS[name] = Trait(name, kind, apply, refusal, frozenset(own), frozenset(excluded), tolerance)
        return apply

    return register


def linear(**settings):
    return nn.Linear(WIDTH, WIDTH, **settings)


class Layer(nn.Module):
    """A residual layer, for traits to build on."""

    def __init__(self):
        super().__init__()
        self.linear = linear()

    def forward(self, x):
        return x + self.linear(x).tanh()


class Apply(nn.Module):
    """`function(value, *modules)` as a layer that owns those modules."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, value):
        return self.function(value, *self.parts)


def bucket(x, count):
    """A number below `count` for each row, which depends on that row alone."""
    return (x[:, 0, 0].detach().abs() * 37).long() % count
