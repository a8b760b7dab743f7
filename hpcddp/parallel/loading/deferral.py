"""One build of a model, in which transformers' `from_pretrained` is handed deferred tensors for its files.

transformers itself still renames keys, casts, ties weights and initialises what the files lack.
"""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from hpcddp.compat import attach_gradient_hooks, is_view, own_parameters, plain_name, set_data
from hpcddp.parallel.loading.deferred import Deferred, Memory, Scope, defer
from hpcddp.parallel.loading.recipe import Recipe, View
from hpcddp.patches import replaced
from hpcddp.storage.safetensors import StoredWeight, locate, read_slice

_repeatable = ContextVar("repeatable", default=False)
_current: ContextVar["Deferral | None"] = ContextVar("deferral", default=None)


@contextmanager
def repeatable_initialisation() -> Iterator[None]:
    """Lets rank 0 of a split model draw each new weight again when it is sent, and keep none meanwhile.

    It is for constructors that, like transformers', keep no other tensor on a parameter's memory.
    """
    token = _repeatable.set(True)
    try:
        yield
    finally:
        _repeatable.reset(token)


def as_slices(weights: Mapping[str, StoredWeight]) -> dict[str, Any]:
    """A `state_dict` for `from_pretrained` that reads nothing until it must, as that of its own files does."""
    deferral = _current.get()
    if deferral is None:
        return {key: _Slice(partial(read_slice, stored)) for key, stored in weights.items()}
    for path in {stored.path for stored in weights.values()}:
        deferral.note_file(path)
    return {key: deferral.slice_of(stored) for key, stored in weights.items()}


class Pending(NamedTuple):
    """A parameter that is on the meta device, and whose values this rank can get."""

    recipe: Recipe
    view: View

    @property
    def stored(self) -> StoredWeight | None:
        return self.recipe.stored_as(self.view)

    def values(self, dtype: torch.dtype | None = None) -> Tensor:
        """In the type that the parameter has by now. A frozen one that is kept as its file has it is never widened."""
        if self.stored is not None and self.stored.dtype == dtype != self.view.dtype:
            return read_slice(self.stored)
        return self.recipe.values(self.view).to(dtype=dtype)


class Deferral(ExitStack):
    """A context for calling the model's factory. Afterwards, `settle` leaves only plain tensors."""

    def __init__(self, keeps: bool, redraws: bool) -> None:
        super().__init__()
        self.scope, self._redraws = Scope(keeps), redraws
        self.loads = False  # from_pretrained has opened a file
        self.changed: list[str] = []  # the loaded parameters whose values had to be kept
        self._patched = False
        self._files: dict[str, object] = {}

    def __enter__(self) -> "Deferral":
        self.enter_context(register_module_parameter_registration_hook(self._on_parameter))
        self.enter_context(register_module_buffer_registration_hook(self._on_buffer))  # type: ignore[arg-type]
        self.callback(_current.reset, _current.set(self))
        return self

    def _on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        # The factory may be the first to import transformers, which makes parameters before it opens its files.
        if not self._patched and "transformers.modeling_utils" in sys.modules:
            self._patch(sys.modules["transformers.modeling_utils"])
        if type(parameter) is not nn.Parameter or parameter.device.type != "cpu":
            return
        before, view = own_parameters(module).get(name), View.of(parameter)
        if self._redraws and _repeatable.get() and before is None and parameter.dim() > 1:
            self._replace(parameter, defer(self.scope, Recipe(view, parameter.detach().clone)))
        elif self.loads and not self.scope.keeps and before is not None and before.is_meta:
            self._replace(parameter, Deferred(Memory(self.scope), view))  # the loader computed it, as will rank 0's

    def _on_buffer(self, module: nn.Module, name: str, buffer: Tensor | None) -> Tensor | None:
        """Buffers are whole on every rank, and batch_norm writes to them without saying so."""
        if not isinstance(buffer, Deferred):
            return None
        plain = buffer.hold()
        vars(plain).update(_attributes(buffer))
        return plain

    def _patch(self, loader: Any) -> None:
        self._patched = True
        safe_open, load_state_dict = loader.safe_open, loader.load_state_dict

        def open_file(path: str, *args: Any, **kwargs: Any) -> _File:
            self.note_file(os.path.abspath(path))
            return _File(safe_open(path, *args, **kwargs), os.path.abspath(path), self)

        def load_pickle(*args: Any, **kwargs: Any) -> dict[str, Any]:
            self.loads = True
            state = load_state_dict(*args, **kwargs)
            for key, value in state.items():  # they are mapped, and cost nothing until they are read
                if type(value) is Tensor and value.is_cpu and not self.scope.keeps:
                    state[key] = defer(self.scope, Recipe(View.of(value), value.clone))
            return dict(state)

        def assign_data(tensor: Tensor, values: Tensor) -> None:
            set_data(tensor, values.hold() if isinstance(values, Deferred) else values)

        self.enter_context(replaced(loader, "safe_open", open_file))
        self.enter_context(replaced(loader, "load_state_dict", load_pickle))
        # `plain.data = deferred` calls no operator, and would leave a plain tensor without memory.
        descriptor: Any = Tensor.data
        self.enter_context(replaced(Tensor, "data", property(descriptor.__get__, assign_data)))

    def note_file(self, path: str) -> None:
        """The model is loaded from this file, which must stay as it is."""
        self.loads, self._files[path] = True, _identity(path)

    def slice_of(self, stored: StoredWeight) -> "_Slice":
        """Gives deferred tensors for a weight of a noted file."""

        def read() -> Tensor:
            self._check_file(stored.path)
            return read_slice(stored)

        recipe = Recipe(View.of(torch.empty(stored.shape, dtype=stored.dtype, device="meta")), read, stored=stored)
        return _Slice(lambda: defer(self.scope, recipe))

    def _check_file(self, path: str) -> None:
        if _identity(path) != self._files[path]:
            self.scope.fail(f"it removes or rewrites {path}")

    def settle(self, model: nn.Module) -> dict[str, Pending]:
        """Parameters that are still deferred go to the meta device. Every other deferred tensor gets its values."""
        if self.scope.failure is not None:
            self.scope.fail(self.scope.failure)
        for path in self._files:
            self._check_file(path)
        names = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}
        if not names.keys() >= set(self.scope.alive):
            gc.collect()
        sharing: dict[Memory, list[Deferred]] = {}
        for tensor in sorted(self.scope.alive.values(), key=is_view, reverse=True):  # a view holds its base in place
            sharing.setdefault(tensor.memory, []).append(tensor)
        pending = {}
        for memory, tensors in sharing.items():
            waits = memory.values is None and all(id(tensor) in names for tensor in tensors) and _apart(tensors)
            for tensor in tensors:
                if tensor.grad_fn is not None or tensor.grad is not None:
                    self.scope.fail("it keeps a gradient, or a tensor that needs one")
                if waits and memory.recipe is not None:
                    pending[names[id(tensor)]] = Pending(memory.recipe, View.of(tensor))
                elif not waits and id(tensor) in names:
                    self.changed.append(names[id(tensor)])
                self._replace(
                    tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") if waits else tensor.hold()
                )
        return pending

    def _replace(self, tensor: Tensor, values: Tensor) -> None:
        """Make it a tensor like `values`, keeping its identity and so its ties."""
        if isinstance(tensor, nn.Parameter):
            other: Tensor = nn.Parameter(values, tensor.requires_grad)
        else:
            other = values.requires_grad_(tensor.requires_grad)
        vars(other).update(_attributes(tensor))
        for swapped in (tensor, other):  # torch swaps no tensor that has a weak reference
            self.scope.alive.pop(id(swapped), None)
        torch.utils.swap_tensors(tensor, other)
        attach_gradient_hooks(tensor, tensor)
        if isinstance(tensor, Deferred):
            self.scope.alive[id(tensor)] = tensor


class _File:
    """An open safetensors file, whose slices are deferred."""

    def __init__(self, file: Any, path: str, deferral: Deferral) -> None:
        self._file, self._path, self._deferral = file, path, deferral

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def get_slice(self, key: str) -> "_Slice":
        header, mapped = self._file.get_slice(key), self._file.get_tensor(key)  # no page of it is touched
        stored = StoredWeight(*locate(self._path), key, tuple(mapped.shape), mapped.dtype, self._path)
        found = self._deferral.slice_of(stored)
        vars(found).update(get_shape=header.get_shape, get_dtype=header.get_dtype)
        return found


class _Slice:
    def __init__(self, whole: Callable[[], Tensor]) -> None:
        self._whole = whole

    def __getitem__(self, where: Any) -> Tensor:
        return self._whole()[where]


def _identity(path: str) -> object:
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _attributes(tensor: Tensor) -> dict[str, Any]:
    ours = ("memory", "_is_param") if isinstance(tensor, Deferred) else ()
    return {key: value for key, value in vars(tensor).items() if key not in ours}


def _apart(tensors: list[Deferred]) -> bool:
    extents = sorted(View.of(tensor).extent for tensor in tensors)
    return all(end <= start for (_, end), (start, _) in zip(extents, extents[1:]))
