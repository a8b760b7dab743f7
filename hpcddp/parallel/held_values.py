"""The values that an object or a function holds, outside any module."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from logging import Logger
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LEAVES = (Tensor, np.ndarray, np.generic, torch.Generator, int, float, complex, str, range, slice)


def held_values(value: Any, name: str, with_globals: bool = False, depth: int = 5) -> Iterator[tuple[str, Any]]:
    """Each tensor, array, generator, number and string, with the nearest name that leads to it."""
    if isinstance(value, _LEAVES):
        yield name, value
    elif depth:
        for own, part in _parts(value, with_globals):
            yield from held_values(part, own or name, with_globals, depth - 1)


def _parts(value: Any, with_globals: bool) -> Iterable[tuple[str | None, Any]]:
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, partial):
        value = [value.func, value.args, value.keywords]
    if isinstance(value, dict | list | tuple | deque):
        return [(None, part) for part in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
        owner, names = value.__self__, value.__func__.__code__.co_names
        named = {name: inspect.getattr_static(owner, name, None) for name in names}
        methods = {name: MethodType(part, owner) for name, part in named.items() if isinstance(part, FunctionType)}
        return [(None, value.__func__), *(named | methods).items()]
    if isinstance(value, FunctionType):
        return _named_by(value, with_globals).items()
    if isinstance(value, nn.Module | type | Logger) or inspect.ismodule(value):
        return ()
    return list(getattr(value, "__dict__", {}).items())


def _named_by(function: FunctionType, with_globals: bool) -> dict[str | None, Any]:
    named: dict[str | None, Any] = {None: [function.__defaults__, function.__kwdefaults__]}
    if with_globals:
        named |= {name: function.__globals__.get(name) for name in function.__code__.co_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # an empty one
            named[name] = cell.cell_contents
    return named
