"""Keeping the reference and the run apart, though both call the user's code in one process.

That code may keep state outside the model: in the workload, a closure, a class or a global. The reference has to start
from what the run's step started from, and the run has to go on as if nothing had happened.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from hpcddp.compat import plain_name
from hpcddp.engine.engine import Engine
from hpcddp.parallel.module_state import ModuleState
from hpcddp.parallel.outside_state import OutsideState
from hpcddp.tensors.generators import SavedGenerators
from hpcddp.tensors.nested import map_leaves
from hpcddp.tensors.saved_values import SavedValues

Settings = dict[tuple[str, str], object]  # by the name of a module or a parameter, and an attribute of it


class SavedSurroundings:
    """The state outside a model at one moment."""

    def __init__(self, values: Sequence[Any], modules: ModuleState, workload: Any) -> None:
        self.values, self._modules, self._workload = SavedValues(values), modules, workload
        self.own_state = None if workload is None else workload.snapshot()  # from the workload's state_dict()

    def restore(self) -> None:
        if self._workload is not None:
            self._workload.put_back(self.own_state)
        self._modules.restore()
        self.values.restore()

    def has_changed(self) -> bool:
        return bool(self.values.changed()) or any(self._modules.changed())


class Surroundings(OutsideState):
    """It finds the state by following the user's own code, from the workload, the data and the model's layers."""

    def __init__(self, engine: Engine, workload: object, data: Sequence[object]) -> None:
        kind = type(workload)
        super().__init__([getattr(workload, "__dict__", None), kind, *data], kind.__module__.partition(".")[0])
        self._engine, self._state = engine, engine.further_state.get("workload")
        self._start: SavedSurroundings | None = None
        self._own_objects: Callable[[], None] = lambda: None
        self._built = _settings(engine.model)
        self._changed: Settings = {}

    def held_modules(self, model: nn.Module, found: Sequence[Any]) -> list[nn.Module]:
        """Those among `found` that belong to neither this model nor the run's, such as a teacher."""
        inside = {*model.modules(), *self._engine.model.modules()}
        held = (module for value in found if issubclass(type(value), nn.Module) for module in value.modules())
        return [module for module in dict.fromkeys(held) if module not in inside]

    def save(self, model: nn.Module) -> SavedSurroundings:
        found = self.reachable(model)
        held = self.held_modules(model, found)
        weights = [each for module in held for each in module.parameters(False) if self._engine.parallel.own_step]
        return SavedSurroundings(self.changeable(found), ModuleState(held, weights), self._state)

    @contextmanager
    def kept(self) -> Iterator[SavedSurroundings]:
        """The run goes on with the state and the generators that it had before this block."""
        with SavedGenerators():
            now = self.save(self._engine.model)
            try:
                yield now
            finally:
                now.restore()

    def begin(self) -> SavedSurroundings:
        """Call before a step that is to be repeated. The next `lent` block starts from this moment."""
        self._start = self.save(self._engine.model)
        return self._start

    @contextmanager
    def lent(self) -> Iterator[None]:
        """The context of the reference's work. What its model() has stored, such as the model, is there only here."""
        start, self._start = self._start, None
        with self.kept() as now:
            if start is not None:
                start.restore()
            self._own_objects()
            if start is not None and self._state is not None:
                self._state.put_back(map_leaves(Tensor.cpu, start.own_state))  # type: ignore[attr-defined]
            yield
            if start is None:
                self._own_objects = now.values.new_references()

    def changed_settings(self) -> Settings:
        """The modes, numbers and frozen weights that `on_step` or `train_step` has ever changed in the run's model."""
        if self._engine.parallel.edits_weights:
            now = _settings(self._engine.model)
            self._changed = {key: now[key] for key in now if key in self._changed or now[key] != self._built.get(key)}
        return self._changed


def _settings(model: nn.Module) -> Settings:
    found: Settings = {
        (plain_name(path), name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str) and not name.startswith("_")
    }
    return found | {(plain_name(name), "requires_grad"): each.requires_grad for name, each in model.named_parameters()}
