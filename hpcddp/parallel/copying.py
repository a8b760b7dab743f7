"""A copy of a model that does not lead back to the original."""

import copy
import gc
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from hpcddp.tensors.held_values import Search


def copy_model(model: nn.Module, given: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy in which a hook or lambda that closes over a layer uses the copy's, and not the original's.

    `given` has what is to take the place of some of its parts, by their `id`.
    """
    search = Search(lambda value: isinstance(value, FunctionType | partial | dict | list | tuple), 2, most_items=None)
    held = search.held_by(item for module in model.modules() for item in vars(module).items())
    functions = [value for _, value in held if type(value) is FunctionType]
    closures = {id(function): function for function in functions if function.__closure__ or function.__defaults__}
    cells = {id(cell): (cell, CellType()) for function in closures.values() for cell in function.__closure__ or ()}
    memo = dict(given or {})
    for key, function in closures.items():
        own = tuple(cells[id(cell)][1] for cell in function.__closure__ or ())
        twin = memo[key] = FunctionType(function.__code__, function.__globals__, function.__name__, None, own)
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
    copied = copy.deepcopy(model, memo)
    for key, function in closures.items():
        memo[key].__defaults__ = tuple(_counterpart(value, memo) for value in function.__defaults__ or ())
    for cell, fresh in cells.values():
        for value in gc.get_referents(cell):  # a cell may be empty
            fresh.cell_contents = _counterpart(value, memo)
    return copied


def _counterpart(value: Any, memo: dict[int, Any]) -> Any:
    """What is no part of the model stays shared."""
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _counterpart(value.__self__, memo))
    return memo.get(id(value), value)
