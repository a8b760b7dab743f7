"""A tensor that behaves as one on the CPU, but gets its values only when something needs them.

Views, casts, copies, joins, means and writes of numbers are noted in its recipe. Any other operator computes on the
true values, so code that reads or changes weights gets what it would get from plain tensors.
"""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from hpcddp.compat import set_data, tensor_without_storage, written_arguments
from hpcddp.parallel.loading.recipe import Edit, Recipe, View
from hpcddp.storage.joined import JoinedWeight
from hpcddp.storage.safetensors import StoredWeight

_COPIES = ("aten._to_copy.default", "aten.clone.default")
_STACKS = ("aten.cat.default", "aten.stack.default")
_JOINS = (*_STACKS, "aten.mean.dim")
_DRAWS = ("aten.normal_.default", "aten.uniform_.default")
_OVERWRITES = (*_DRAWS, "aten.zero_.default", "aten.fill_.Scalar")
_FLOAT_BITS = {torch.float16: 16, torch.bfloat16: 16, torch.float32: 32, torch.float64: 64}


class CannotDefer(RuntimeError):
    """The model must be built again, with more of its values in memory."""


@dataclass
class Scope:
    """The deferred tensors of one build."""

    keeps: bool  # values that no recipe gives; a rank that will be sent them can do without
    used: bool = False
    failure: str | None = None  # noted, since the user's code may catch the exception
    alive: "weakref.WeakValueDictionary[int, Deferred]" = field(default_factory=weakref.WeakValueDictionary)

    def fail(self, reason: str) -> NoReturn:
        self.failure = reason
        raise CannotDefer(reason)


@dataclass(eq=False)
class Memory:
    """What a deferred tensor shares with its views: a recipe, or values, or neither once they are dropped."""

    scope: Scope
    recipe: Recipe | None = None
    values: Tensor | None = None

    def read(self) -> Tensor:
        if self.values is not None:
            return self.values
        if self.recipe is None:
            self.scope.fail("it reads a weight that it has changed")
        return self.recipe.values()

    def hold(self) -> Tensor:
        """Keep the values from now on, so that they can be written."""
        self.values, self.recipe = self.read(), None
        return self.values


class Deferred(Tensor):
    memory: Memory

    def __new__(cls, memory: Memory, view: View, device: torch.device | str = "cpu") -> "Deferred":
        tensor: Deferred = tensor_without_storage(cls, *view, device)
        tensor.memory = memory
        memory.scope.used = True
        memory.scope.alive[id(tensor)] = tensor
        return tensor

    def __init__(self, *_: object) -> None:
        pass

    def read(self) -> Tensor:
        """Its values, for now."""
        return View.of(self).on(self.memory.read())

    def hold(self) -> Tensor:
        """Its values, in memory that it goes on sharing."""
        return View.of(self).on(self.memory.hold())

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(operator, args, kwargs or {})

    # What follows reaches a tensor's memory without an operator.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, Deferred):
            scope = self.memory.scope
            if values.layout != torch.strided:
                scope.fail("it makes a weight sparse")
            memory = Memory(scope, values=values.detach() if scope.keeps and not values.is_meta else None)
            values = Deferred(memory, View.of(values), "cpu" if values.is_meta else values.device)
        set_data(self, values)
        self.memory = values.memory

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, nn.Parameter):
            return nn.Parameter(copied, self.requires_grad)
        vars(copied).update(copy.deepcopy({key: value for key, value in vars(self).items() if key != "memory"}, memo))
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = self.hold().requires_grad_(self.requires_grad)
        return (nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values).__reduce_ex__(
            protocol
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.hold().__dlpack__(*args, **kwargs)

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.hold().numpy(force=force)

    def data_ptr(self) -> int:
        return self.hold().data_ptr()

    def untyped_storage(self) -> Any:
        return self.hold().untyped_storage()


def defer(scope: Scope, recipe: Recipe) -> Deferred:
    """A tensor with the values that the recipe gives."""
    return Deferred(Memory(scope, recipe), recipe.view)


def _dispatch(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, tensors = str(operator), _tensors([args, kwargs])
    deferred = [tensor for tensor in tensors if isinstance(tensor, Deferred)]
    first = deferred[0]
    if torch.Tag.inplace_view in operator.tags or torch.is_inference_mode_enabled() or first.is_complex():
        first.memory.scope.fail(f"it calls {name} on a weight")
    if operator.is_view:
        views = _call(operator, args, kwargs, _on_meta)
        return _map(views, lambda view: Deferred(first.memory, View.of(view), first.device))
    have_recipes = len(deferred) == len(tensors) and all(tensor.memory.recipe for tensor in deferred)
    written = _tensors(written_arguments(operator, args, kwargs))
    if written:
        random = torch.Tag.nondeterministic_seeded in operator.tags
        repeatable = not random or (name in _DRAWS and kwargs.get("generator") is None)
        if have_recipes and len(tensors) == 1 and args[0] is first and repeatable:
            return _note_write(operator, args, kwargs)
        return _write(operator, args, kwargs, written)
    if have_recipes and name in _COPIES + _JOINS and kwargs.get("device") in (None, first.device):
        return _note_copy(operator, args, kwargs, first)
    return _call(operator, args, kwargs, _on_meta if any(tensor.is_meta for tensor in tensors) else Deferred.read)


def _note_copy(operator: Any, args: Any, kwargs: dict[str, Any], first: Deferred) -> Deferred:
    view = View.of(_call(operator, args, kwargs, _on_meta, device="meta"))
    # Later writes to the inputs must not reach the copy, so it takes their recipes as they are now.
    scope = Scope(keeps=False)
    inputs = _map(args, lambda tensor: Deferred(Memory(scope, tensor.memory.recipe), View.of(tensor)))
    stored = _stored(first) if str(operator) in _COPIES else None
    if str(operator) in _STACKS:
        pieces = [piece for piece in map(_stored, args[0]) if piece is not None and piece.shape]
        if len(pieces) == len(args[0]) and len({piece.dtype for piece in pieces}) == 1:
            stored = JoinedWeight.of(pieces, args[1] if len(args) > 1 else kwargs.get("dim", 0), view.shape)
    recipe = Recipe(view, lambda: _call(operator, inputs, kwargs, Deferred.read), stored=stored)
    return defer(first.memory.scope, recipe)


def _stored(tensor: Deferred) -> StoredWeight | None:
    """The stored tensor whose values it has, without any rounding."""
    assert tensor.memory.recipe is not None
    stored = tensor.memory.recipe.stored_as(View.of(tensor))
    return stored if stored is not None and _is_exact(stored.dtype, tensor.dtype) else None


def _is_exact(source: torch.dtype, target: torch.dtype) -> bool:
    return source == target or _FLOAT_BITS.get(source, 64) < _FLOAT_BITS.get(target, 0)


def _note_write(operator: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    tensor, *numbers = args
    view, recipe, generator = View.of(tensor), tensor.memory.recipe, None
    if str(operator) in _DRAWS:
        generator = torch.get_rng_state()
        operator(view.empty(), *numbers, **kwargs)  # so that later draws are those of a plain build
    if str(operator) in _OVERWRITES and view == recipe.view:
        recipe = Recipe(view, view.empty)
    edit = Edit(view, lambda values: operator(values, *numbers, **kwargs), generator)
    tensor.memory.recipe = replace(recipe, edits=(*recipe.edits, edit), stored=None)
    return tensor


def _write(operator: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
    targets = [tensor for tensor in written if isinstance(tensor, Deferred)]
    on_meta = any(tensor.is_meta for tensor in _tensors([args, kwargs]))
    if len(targets) == len(written) and (on_meta or not targets[0].memory.scope.keeps):
        if any(tensor.memory.values is not None for tensor in targets) or len(written) > 1:
            targets[0].memory.scope.fail(f"it calls {operator} on a weight")
        targets[0].memory.recipe = None
        return None if "_foreach_" in str(operator) else targets[0]
    for tensor in targets:
        tensor.memory.hold()
    plain: dict[int, tuple[Tensor, Tensor]] = {}

    def unwrap(tensor: Deferred) -> Tensor:
        values = _on_meta(tensor) if on_meta and not targets else tensor.read()
        plain[id(values)] = values, tensor
        return values

    result = _call(operator, args, kwargs, unwrap)
    return _map(result, lambda tensor: plain[id(tensor)][1] if id(tensor) in plain else tensor)


def _on_meta(tensor: Deferred) -> Tensor:
    """With memory enough for any view that was valid."""
    return View.of(tensor).on(torch.empty(1 << 50, dtype=torch.uint8, device="meta"))


def _call(operator: Any, args: Any, kwargs: dict[str, Any], unwrap: Callable[[Deferred], Tensor], **fixed: Any) -> Any:
    args, kwargs = _map([args, kwargs], lambda tensor: unwrap(tensor) if isinstance(tensor, Deferred) else tensor)
    return operator(*args, **{key: fixed.get(key, value) for key, value in kwargs.items()})


def _map(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_map(item, change) for item in value)
    if isinstance(value, dict):
        return {key: _map(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, Tensor) else value


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map(value, found.append)
    return found
