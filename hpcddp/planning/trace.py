"""The memory that one forward and backward pass takes and gives back, seen on fake tensors."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hpcddp.compat import dispatch_mode
from hpcddp.parallel.blocks import find_blocks
from hpcddp.tensors.nested import tensors_in

_CAST, _DEVICE = torch.ops.aten._to_copy.default, torch.ops.prim.device.default  # noqa: SLF001


class Owner(NamedTuple):
    """Where in the model a tensor was made."""

    path: str  # of the block or the layer with weights that was called last
    inside_block: bool = False  # so every block of its kind makes one


@dataclass(eq=False)
class _Storage:
    """One allocation, which its views share."""

    size: int
    owner: Owner | None  # None for what any stage has: the batch, and the passing tensors of backward
    kept: bool = False  # from the end of the forward pass until backward
    alive: bool = True
    rounded: bool = False  # it is autocast's copy of a weight that fsdp gathers in that type


@dataclass(frozen=True)
class Trace:
    """Each allocation and each release, in their order."""

    changes: np.ndarray  # in bytes
    kept: np.ndarray
    rounded: np.ndarray
    owner_numbers: np.ndarray
    owners: list[Owner | None]

    def held(self, count: Callable[[Owner], int], gathers_rounded: bool) -> tuple[int, int]:
        """The bytes that wait for backward, and the peak, in a model that has `count(owner)` of each owner."""
        counts = np.array([1 if owner is None else count(owner) for owner in self.owners], np.int64)[self.owner_numbers]
        changes = self.changes * (counts > 0) * ~(self.rounded & gathers_rounded)
        kept = changes * (self.kept & (changes > 0))
        # At the peak, the blocks that were left out are all taken to wait for backward.
        waiting = int((kept * counts).sum())
        return waiting, int(changes.cumsum().max(initial=0)) + waiting - int(kept.sum())


class Recorder:
    """Takes the trace of what runs inside `recording`."""

    def __init__(self, model: nn.Module, operate: Callable[..., Any], roundable: list[Tensor]) -> None:
        """`operate(operator, args, kwargs)` calls an operator. fsdp would gather the `roundable` weights narrow."""
        self._model, self._operate = model, operate
        self._storages = WeakIdKeyDictionary()
        self._roundable = WeakIdKeyDictionary(dict.fromkeys(_memories(roundable)))
        self._events: list[tuple[_Storage, int]] = []
        self._owner: Owner | None = None
        self._forward = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Follows every operator, and the model's way through its layers."""
        recorder = self

        class Recording(dispatch_mode()):  # type: ignore[misc]
            def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if operator is _DEVICE and hasattr(args[0], "fake_device"):  # which every use of a fake tensor asks for
                    return args[0].fake_device
                output = recorder._operate(operator, args, kwargs or {})
                if not operator.is_view:
                    recorder._note(operator, output, (args, kwargs))
                return output

        blocks = find_blocks(self._model, by_size=False)
        inner = {module for block in blocks for module in block.modules()}
        with ExitStack() as stack:
            for path, module in self._model.named_modules():
                if module in blocks:
                    enter, leave = partial(self._enter, Owner(path, True)), partial(self._leave, Owner(path))
                    stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(leave, prepend=True))
                elif module not in inner and any(True for _ in module.parameters(recurse=False)):
                    enter = partial(self._enter, Owner(path))
                    stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            with Recording():
                yield

    def end_forward(self) -> None:
        """Call once the loss is there, and before autocast drops its copies of the weights."""
        for storage, _ in self._events:
            storage.kept = storage.alive
        self._owner, self._forward = None, False

    def trace(self, gradients: list[Tensor]) -> Trace:
        """All but the weights' gradients, which a plan counts with the weights."""
        left_out = set(self._known(gradients))
        events = [(storage, sign) for storage, sign in self._events if storage not in left_out]
        numbers = {owner: number for number, owner in enumerate(dict.fromkeys(each.owner for each, _ in events))}
        return Trace(
            np.array([sign * storage.size for storage, sign in events], np.int64),
            np.array([storage.kept for storage, _ in events], bool),
            np.array([storage.rounded for storage, _ in events], bool),
            np.array([numbers[storage.owner] for storage, _ in events], np.int64),
            list(numbers),
        )

    def _known(self, value: Any) -> list[_Storage]:
        return [self._storages[memory] for memory in _memories(value) if memory in self._storages]

    def _note(self, operator: Any, output: Any, operands: Any) -> None:
        for memory in _memories(output):
            if memory not in self._storages and not any(memory is other for other in _memories(operands)):
                storage = self._storages[memory] = _Storage(memory.nbytes(), self._owner)
                if operator is _CAST and self._owner is not None and self._owner.inside_block:
                    storage.rounded = next(_memories(operands)) in self._roundable
                self._events.append((storage, 1))
                weakref.finalize(memory, _release, self._events, storage)

    def _enter(self, owner: Owner, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._forward:
            self._owner = owner
            for storage in self._known((args, kwargs.get("hidden_states")))[:1] if owner.inside_block else ():
                storage.owner = owner

    def _leave(self, owner: Owner, block: nn.Module, args: Any, output: Any) -> None:
        """A block's output counts as the next one's input, so that neither is counted twice."""
        if self._forward:
            self._owner = owner
            for storage in self._known(output)[:1]:
                storage.owner = owner


def _memories(value: Any) -> Iterator[torch.UntypedStorage]:
    return (tensor.untyped_storage() for tensor in tensors_in(value) if tensor.layout == torch.strided)


def _release(events: list[tuple[_Storage, int]], storage: _Storage) -> None:
    storage.alive = False
    events.append((storage, -1))
