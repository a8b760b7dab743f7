"""Finding the state that the user's code keeps outside a model: in a workload, a closure, a class or a global."""

import itertools
import sys
from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

from hpcddp.compat import forward_hooks
from hpcddp.parallel.module_state import attributes
from hpcddp.tensors.generators import is_generator
from hpcddp.tensors.held_values import Search

_CONTAINERS = (dict, list, tuple, set, deque)
_MOST_OBJECTS, _MOST_ITEMS, _MOST_BYTES = 5000, 4096, 4 << 20  # a workload also holds its data, which these keep out


class OutsideState:
    """It follows the user's own code, from some objects and from a model's layers."""

    def __init__(self, roots: Sequence[object] = (), package: str | None = None) -> None:
        """The workload's `package` counts as the user's, even if it is installed."""
        self._roots, self._package = roots, package
        self._is_users: dict[str | None, bool] = {}

    def is_users(self, code: object) -> bool:
        """Whether a function, class or module is in the workload's package, or in none that is installed."""
        name = code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", None)
        if name not in self._is_users:
            package, file = (name or "builtins").partition(".")[0], getattr(sys.modules.get(name or ""), "__file__", "")
            installed = package in sys.stdlib_module_names or not {"site-packages", "dist-packages"}.isdisjoint(
                Path(file or "").parts
            )
            self._is_users[name] = package not in ("hpcddp", "torch") and (package == self._package or not installed)
        return self._is_users[name]

    def _enters(self, value: object) -> bool:
        kind = type(value)
        if issubclass(kind, (*_CONTAINERS, partial, MethodType, SimpleNamespace)):
            return True
        if issubclass(kind, type | FunctionType):
            return self.is_users(value)
        wraps_data = issubclass(kind, Dataset) and kind.__module__.startswith("torch.")
        return wraps_data or (self.is_users(kind) and not issubclass(kind, nn.Module))

    def reachable(self, model: nn.Module) -> list[Any]:
        """The objects that the user's code in the roots and in this model can get at."""
        roots = list(self._roots)
        for module in model.modules():
            roots += [type(module), *forward_hooks(module), *attributes(module).values()]
        search = Search(self._enters, most_items=64, with_globals=True, with_classes=True)
        found = (value for _, value in search.held_by(("", root) for root in roots))
        return list(itertools.islice((value for value in found if not _is_constant(value)), _MOST_OBJECTS))

    def changeable(self, found: Sequence[Any]) -> list[Any]:
        """What `SavedValues` has to save, so that it can undo that code's changes to the objects that were found."""
        values: list[Any] = []
        for value in found:
            kind = type(value)
            if kind is FunctionType:
                values += [value.__globals__, *(value.__closure__ or ())] if self.is_users(value) else []
            elif kind is ModuleType:
                values += [vars(value)] if self.is_users(value) else []
            elif issubclass(kind, Tensor | np.ndarray):
                on_host = kind is np.ndarray or (kind is Tensor and value.is_cpu and not value.is_sparse)
                values += [value] if on_host and value.nbytes <= _MOST_BYTES else []
            elif issubclass(kind, _CONTAINERS):
                values += [value] if len(value) <= _MOST_ITEMS else []
            elif is_generator(value) or self._enters(value):
                values.append(value)
        return values


def _is_constant(value: object) -> bool:
    return value is None or issubclass(type(value), int | float | str | bytes)
