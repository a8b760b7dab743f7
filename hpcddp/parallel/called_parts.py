"""The parts of a model that a user's train_step may call by themselves, such as a generator and its critic."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from hpcddp.parallel.blocks import count_parameters


def called_parts(model: nn.Module) -> list[nn.Module]:
    """The model's children, and those of containers among them, that have weights and share none with the rest."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    parts = [part for part in _callable_children(model) if count_parameters(part)]
    if type(model).forward not in (nn.Module.forward, nn.Sequential.forward):  # which may loop over a Sequential
        parts = [layer for part in parts if type(part) is nn.Sequential for layer in called_parts(part)] + parts
    return [part for part in parts if all(everywhere[key] == count for key, count in uses(part).items())]


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            yield from _callable_children(child)
        else:
            yield child
