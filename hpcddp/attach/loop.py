"""Someone else's loop, as the health check sees it."""

from collections.abc import Collection, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from hpcddp.attach.capture import ScriptCapture
from hpcddp.attach.clearing import Clearing
from hpcddp.attach.discovery import ScriptTensors, optimized_parameters, unwrapped
from hpcddp.attach.model_notes import ModelNotes
from hpcddp.checks.health.batches import Passes
from hpcddp.checks.health.loop import Loop
from hpcddp.checks.health.peaks import Peaks
from hpcddp.compat import plain_name
from hpcddp.tensors.placement import local_part

_ON_XLA = "whether gradients are cleared, and ranks share data or masks: on XLA that would take transfers"


class ScriptLoop(Loop):
    def __init__(self, capture: ScriptCapture, lazy: bool) -> None:
        super().__init__(peaks=Peaks(), not_compared=(_ON_XLA,) if lazy else ())
        self._capture, self._lazy = capture, lazy
        self._clearing: Clearing | None = None
        self._notes: list[ModelNotes] = []
        self._notes_known = -1
        self._others: dict[str, Tensor] | None = None

    def hold(self, held: ScriptTensors) -> None:
        """Follow these tensors until `release`."""
        self._held, self.cohort = held, held.placement.cohort

    def release(self) -> None:
        """Refer to no tensor, model or optimizer."""
        self.close()
        del self._held
        self._notes, self._notes_known, self._others = [], -1, {}

    def close(self) -> None:
        """Take the hooks off."""
        if self._clearing is not None:
            self._clearing.close()

    def _own_notes(self) -> list[ModelNotes]:
        if self._notes_known != self._capture.models_met:
            own = {id(module) for model in self._held.models for module in model.modules()}
            self._notes = [notes for model, notes in self._capture.notes.items() if id(model) in own and notes]
            self._notes_known = self._capture.models_met
        return self._notes

    def see_gradients(self, step: int) -> None:
        """Backward has run, and the optimizer is about to step."""
        assert self.peaks is not None
        self.peaks.add(step, {name: peak for notes in self._own_notes() for name, peak in notes.see_step().items()})

    def count_step(self) -> None:
        """The optimizer has stepped."""
        if self._clearing is not None:
            self._clearing.count_step()
        elif self._capture.health and not self._lazy:
            self._clearing = Clearing(nn.ModuleList(self._held.models), self._held.trained())
            self.observers.append(self._clearing.mistakes)

    def models(self) -> list[tuple[str, nn.Module]]:
        return self._held.prefixed

    def parameters(self) -> Mapping[str, Tensor]:
        return self._held.parameters

    def optimizers(self) -> list[Optimizer]:
        return [] if self._held.optimizer is None else [self._held.optimizer]

    def passes(self) -> list[Passes]:
        return [notes.passes for notes in self._own_notes()]

    def _other_parameters(self) -> dict[str, Tensor]:
        """Those of other models that the first step's loss reached, and that no optimizer held."""
        if self._others is None:
            # An optimizer without a model trains an input, or master copies of the weights.
            notes = self._capture.notes.items() if self._held.models else ()
            models = [unwrapped(model) for model, own in notes if own is not None and own.awaits_step]
            known = {*map(id, self._held.parameters.values()), *(optimized_parameters() if models else ())}
            self._others = {
                f"{type(model).__name__}.{plain_name(name)}": parameter
                for model in models
                for name, parameter in model.named_parameters()
                if id(parameter) not in known and parameter.is_leaf and parameter.grad is not None
            }
        return self._others

    def other_weights(self) -> Mapping[str, Tensor]:
        return {name: local_part(parameter) for name, parameter in self._other_parameters().items()}

    def optimized_elsewhere(self, names: Collection[str]) -> set[str]:
        if not names:
            return set()
        parameters, optimized = {**self._other_parameters(), **self._held.parameters}, optimized_parameters()
        return {name for name in names if id(parameters.get(name)) in optimized}
