"""A copy of a model that does not lead back to the original."""

import copy
import gc
from collections.abc import Iterable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn


def copy_model(model: nn.Module) -> nn.Module:
    """`deepcopy` shares functions, so a hook or lambda that closes over a layer would still use the original's."""
    closures: dict[int, FunctionType] = {}
    _find_closures([value for module in model.modules() for value in vars(module).values()], closures)
    cells = {id(cell): (cell, CellType()) for function in closures.values() for cell in function.__closure__ or ()}
    memo: dict[int, Any] = {}
    for key, function in closures.items():
        own = tuple(cells[id(cell)][1] for cell in function.__closure__ or ())
        twin = memo[key] = FunctionType(function.__code__, function.__globals__, function.__name__, None, own)
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
    copied = copy.deepcopy(model, memo)
    for key, function in closures.items():
        memo[key].__defaults__ = tuple(_counterpart(value, memo) for value in function.__defaults__ or ())
    for cell, fresh in cells.values():
        for value in _contents([cell]):
            fresh.cell_contents = _counterpart(value, memo)
    return copied


def _counterpart(value: Any, memo: dict[int, Any]) -> Any:
    """What is no part of the model stays shared."""
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _counterpart(value.__self__, memo))
    return memo.get(id(value), value)


def _contents(cells: Iterable[CellType]) -> list[Any]:
    return [value for cell in cells for value in gc.get_referents(cell)]  # a cell may be empty


def _find_closures(values: Iterable[Any], found: dict[int, FunctionType], depth: int = 3) -> None:
    for value in values if depth else ():
        if type(value) is FunctionType and id(value) not in found and (value.__closure__ or value.__defaults__):
            found[id(value)] = value
            _find_closures(_contents(value.__closure__ or ()), found, depth - 1)
        elif isinstance(value, partial):
            _find_closures([value.func, *value.args], found, depth - 1)
        elif isinstance(value, dict | list | tuple):
            _find_closures(value.values() if isinstance(value, dict) else value, found, depth - 1)
