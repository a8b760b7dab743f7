"""What must be noted in someone else's loop before any optimizer has stepped, and so before tensors have names.

Everything is kept by tensor or module, and weakly, so that it goes when the script drops its model.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from hpcddp.attach.model_notes import ModelNotes, notes_on
from hpcddp.checks.reduction.capture import GradientSum, totals_of
from hpcddp.checks.subject import OwnGradients
from hpcddp.compat import is_dtensor
from hpcddp.tensors.digests import digests_of
from hpcddp.tensors.gradient_hooks import GradientHooks
from hpcddp.tensors.layout import Layout
from hpcddp.tensors.nested import tensors_in
from hpcddp.tensors.placement import LocalTensor

_BY_HAND = "the script sets the gradients itself, as with torch.autograd.grad or master weights"


@dataclass
class _Watched:
    gradients: GradientSum = field(default_factory=GradientSum)
    wanted: Callable[[], bool] | None = None  # until its optimizer says otherwise, always
    set_aside: int = 0  # gradients that were computed and not added to `.grad`, as torch.autograd.grad's are

    def added(self, _: Tensor) -> None:
        self.set_aside -= 1


class ScriptCapture:
    """Buffers' first digests, notes on each model and, for the audit, its inputs and this rank's own gradients."""

    def __init__(self, audit: bool, health: bool = False) -> None:
        self.audit, self.health = audit, health
        self.notes: weakref.WeakKeyDictionary[nn.Module, ModelNotes | None] = weakref.WeakKeyDictionary()
        self.models_met = 0  # it grows whenever `notes` changes
        self.initial_buffers = WeakIdKeyDictionary()
        self.inputs = WeakIdKeyDictionary()  # each outermost module's last training input
        self._watched = WeakIdKeyDictionary()
        self._hooks: weakref.WeakSet[GradientHooks] = weakref.WeakSet()  # their parameters keep them alive
        self._handles: list[RemovableHandle] = []

    def meet(self, model: nn.Module) -> None:
        """Call before the model's first forward pass."""
        ready = [buffer for buffer in model.buffers() if not buffer.is_meta and not nn.parameter.is_lazy(buffer)]
        new = [buffer for buffer in ready if buffer not in self.initial_buffers]
        for buffer, digest in zip(new, digests_of(new)):
            self.initial_buffers[buffer] = digest
        self.hook(model, model.parameters())

    def note_inputs(self, model: nn.Module, inputs: Callable[[], Any]) -> None:
        """Call before each forward pass that trains."""
        if model not in self.notes:
            for inner in [each for each in model.modules() if isinstance(each, Hashable) and each in self.notes]:
                if earlier := self.notes.pop(inner):  # it was called before it was wrapped
                    earlier.hooks.remove()
            self.notes[model], self.models_met = notes_on(model, self.audit), self.models_met + 1
        notes = self.notes[model]
        if notes is not None and self.health:
            notes.see_forward(inputs)
        if self.audit:
            self.inputs[model] = [tensor.detach() for tensor in tensors_in(inputs())]

    def hook(self, model: nn.Module, parameters: Iterable[Tensor]) -> None:
        """Begin to copy the gradients of those parameters that are trainable and not hooked yet."""
        if not self.audit:
            return
        trainable = [found for found in parameters if found.requires_grad and not nn.parameter.is_lazy(found)]
        new = {str(id(parameter)): parameter for parameter in trainable if parameter not in self._watched}
        for parameter in new.values():
            watched = self._watched[parameter] = _Watched()
            if parameter.is_leaf and not is_dtensor(parameter):
                self._handles.append(parameter.register_post_accumulate_grad_hook(watched.added))
        if new:
            self._hooks.add(GradientHooks(model, new.items(), lambda key, *seen: self._add(new[key], *seen)))

    def only_when(self, parameters: Iterable[Tensor], wanted: Callable[[], bool]) -> None:
        """Spare the copies at steps that will not be checked."""
        for parameter in parameters:
            if parameter in self._watched:
                self._watched[parameter].wanted = wanted

    def _add(self, parameter: Tensor, computing: Tensor, gradient: Tensor | None) -> None:
        """Mirror what autograd is about to do to `.grad`, since zero_grad() has no hook."""
        watched: _Watched = self._watched[parameter]
        watched.set_aside += computing is parameter
        if gradient is None or (watched.wanted is not None and not watched.wanted()):
            return
        before = parameter.grad
        if before is None and computing.grad is None:
            watched.gradients.clear()
        elif before is not None and not is_dtensor(before):
            if not before.to_dense().any():
                watched.gradients.clear()
            elif not watched.gradients.passes:  # left from before the last step
                watched.gradients.add(before)
        watched.gradients.add(gradient)

    def take(self, parameters: Mapping[str, Tensor], rank: int) -> OwnGradients:
        """Hand over the gradients since the last step."""
        sums, by_hand = {}, False
        for name, parameter in parameters.items():
            if parameter in self._watched:
                watched = self._watched[parameter]
                sums[name], watched.gradients = watched.gradients, GradientSum()
                by_hand, watched.set_aside = by_hand or watched.set_aside > 0, 0
        this_rank = Layout(range(rank, rank + 1))
        tensors = [
            LocalTensor("local_grads", name, total, this_rank)
            for name, total in totals_of(sums).items()
            if parameters[name].grad is not None
        ]
        return OwnGradients(
            tensors,
            count=1,
            factor=None,
            passes=max([1, *(found.passes for found in sums.values())]),
            seconds=sum(found.seconds for found in sums.values()),
            left_out={name: "its gradient was not captured" for name in parameters if name not in sums},
            inexact=_BY_HAND if by_hand or not tensors else None,
        )

    def remove(self) -> None:
        """Take the hooks off."""
        for handle in self._handles:
            handle.remove()
        for hooks in [*self._hooks, *(notes.hooks for notes in self.notes.values() if notes)]:
            hooks.remove()
