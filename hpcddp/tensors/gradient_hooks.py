"""Watching each gradient as backward computes it, also under FSDP."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hpcddp.compat import is_dtensor


class InternalHook:
    """Marks a hook on a parameter as hpcddp's. The engine runs all others on the reduced gradient."""

    def __init__(self, function: Callable[..., Any], *leading: Any) -> None:
        self._function, self._leading = function, leading

    def __call__(self, value: Tensor | None) -> Any:
        return None if value is None else self._function(*self._leading, value)


class GradientHooks:
    """Calls `seen(name, parameter, gradient)` before any reduction. A tensor that it returns replaces the gradient."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Iterable[tuple[str, Tensor]],
        seen: Callable[[str, Tensor, Tensor], Any],
        first: bool = False,
        widened: bool = True,
    ) -> None:
        """`first` is for hooks that are made before all others, and must also run before them.

        FSDP may compute with a rounded copy of a parameter. `widened` shows its gradient in the parameter's own type.
        """
        self._seen, self._first, self._widened = seen, first, widened
        self._handles: list[RemovableHandle] = []
        self._hooked: dict[tuple[str, torch.dtype], Tensor] = {}  # FSDP has a copy for each type that it gathers
        self._types: dict[str, torch.dtype] = {}
        self._frozen: dict[str, Tensor] = {}
        sharded = {}
        for name, parameter in parameters:
            self._types[name] = parameter.dtype
            if is_dtensor(parameter):
                sharded[id(parameter)] = name
            else:
                self._hook(name, parameter)
        if sharded:
            from torch.distributed.fsdp import FSDPModule

            # FSDP computes with whole copies, which exist only once it has gathered them for a forward pass.
            for unit in model.modules():
                if isinstance(unit, FSDPModule):
                    self._hook_when_gathered(unit, sharded)

    def _hook_when_gathered(self, unit: nn.Module, sharded: dict[int, str]) -> None:
        slots = [
            (sharded[id(parameter)], owner, attribute)
            for owner in unit.modules()
            for attribute, parameter in owner.named_parameters(recurse=False)
            if id(parameter) in sharded
        ]

        @torch.compiler.disable
        def gathered(*_: object) -> None:
            for name, owner, attribute in slots:
                parameter = getattr(owner, attribute)
                if self._hooked.get((name, parameter.dtype)) is not parameter and not is_dtensor(parameter):
                    self._hook(name, parameter)

        if self._first:
            self._handles.append(unit.register_forward_pre_hook(gathered))
        else:
            self._handles.append(unit.register_forward_hook(gathered, prepend=True))  # before FSDP's own reshards

    def _hook(self, name: str, parameter: Tensor) -> None:
        """A frozen weight gets its hook too, since a forward pass may unfreeze it in the middle of a step."""
        trains, inexact = parameter.requires_grad, parameter.is_floating_point() or parameter.is_complex()
        if trains or (inexact and type(parameter) is nn.Parameter and not parameter.is_inference()):
            self._hooked[name, parameter.dtype] = parameter
            parameter.requires_grad = True  # torch hooks no other tensor, and keeps the hook afterwards
            self._handles.append(parameter.register_hook(InternalHook(self._show, name, parameter)))
            parameter.requires_grad = trains
        else:
            self._frozen[name] = parameter

    def _show(self, name: str, parameter: Tensor, gradient: Tensor) -> Any:
        if not self._widened or parameter.dtype == self._types[name]:
            return self._seen(name, parameter, gradient)
        changed = self._seen(name, parameter, gradient.to(self._types[name]))
        return None if changed is None else changed.to(gradient.dtype)

    def follow_unfrozen(self) -> None:
        """Also watch the parameters of other classes, such as quantised ones, that have been unfrozen since."""
        for name in [name for name, parameter in self._frozen.items() if parameter.requires_grad]:
            self._hook(name, self._frozen.pop(name))

    def remove(self) -> None:
        """Stop watching."""
        self._frozen.clear()
        for handle in self._handles:
            handle.remove()
