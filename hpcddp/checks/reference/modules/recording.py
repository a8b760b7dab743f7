"""What the modules of one rank really got and gave, for one microbatch."""

import pickle
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from hpcddp.checks.reference.modules.taps import Key, Taps, is_inside, is_ordinary, modules_by_path
from hpcddp.compat import refreshed_attributes
from hpcddp.parallel.experts import ExpertsForward
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.module_state import attributes
from hpcddp.parallel.tensor.styles import COLUMNS, DELTA, ROWS
from hpcddp.tensors.dropout import dropout_rates
from hpcddp.tensors.host import to_host
from hpcddp.tensors.layout import Layout
from hpcddp.tensors.pickling import join_tensors, split_tensors

WHOLE = ""  # the unit that is the model and its loss
Settings = dict[tuple[nn.Module, str], object]
_SIMPLE = (bool, int, float, str, type(None))


@dataclass
class Start:
    """What a unit's call began with: a pickle of its arguments and its modules' attributes, and the tensors in it."""

    pickled: bytes
    tensors: list[Tensor]

    def load(self, tensors: list[Tensor]) -> Any:
        """With these in place of its tensors."""
        return join_tensors(self.pickled, tensors)


@dataclass
class Recording:
    """One rank's tensors, for one unit or for all."""

    starts: dict[tuple[str, int], Start] = field(default_factory=dict)
    values: dict[Key, Tensor] = field(default_factory=dict)
    vocabulary: set[Key] = field(default_factory=set)  # slices of the logits
    layouts: dict[str, Layout] = field(default_factory=dict)  # of the weights' gradients that are slices
    calls: dict[str, int] = field(default_factory=dict)

    def of(self, unit: str, weights: Collection[str]) -> "Recording":
        """The part inside a unit, in host memory. Of its `weights`, a tied one may be named after another unit."""
        starts = {
            call: Start(
                start.pickled, [to_host(tensor).requires_grad_(tensor.requires_grad) for tensor in start.tensors]
            )
            for call, start in self.starts.items()
            if is_inside(call[0], unit) and (call[0] == unit or unit == WHOLE)
        }
        own = [key for key in self.values if is_inside(key.path, unit) or key.path in weights]
        values = {key: to_host(self.values[key]) for key in own}
        return Recording(starts, values, self.vocabulary, self.layouts, self.calls)


def settings_of(model: nn.Module) -> Settings:
    """What a second copy is sure to have too: not floats, which may be drawn, nor what a checkpoint may have set."""
    stateless = [module for module in model.modules() if type(module).get_extra_state is nn.Module.get_extra_state]
    found = {(module, name): value for module in stateless for name, value in attributes(module).items()}
    return {key: value for key, value in found.items() if type(value) in _SIMPLE and type(value) is not float}


@contextmanager
def without_dropout(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, these modules drop nothing, since no CPU can draw a device's masks."""
    rates = [(module, name, rate) for module in modules for name, rate in dropout_rates(module).items()]
    for module, name, _ in rates:
        setattr(module, name, 0.0)
    try:
        yield
    finally:
        for module, name, value in rates:
            setattr(module, name, value)


class Recorder(Taps):
    """Keeps one microbatch's tensors at the edges of some units, and inside them while memory lasts."""

    def __init__(
        self, model: ParallelModel, units: Collection[str], rare: Collection[str], budget: int, as_built: Settings
    ) -> None:
        """`rare` are the units that get the second half of the `budget`, in bytes, to themselves."""
        held = set(model.root.modules())
        split = [module for module, style in model.tensor_styles.items() if style in (*COLUMNS, *ROWS, DELTA)]
        # What lies inside a split layer, as an adapter does, computes partial sums.
        # And an expert kernel has its own order for the rows that pass through the activation function.
        split += [one for one in held if isinstance(getattr(one.forward, "__self__", 0), ExpertsForward)]
        held -= {inner for layer in split for child in layer.children() for inner in child.modules()}
        called = modules_by_path(model.module, model.forward_pass.stand_ins())
        super().__init__({path: module for path, module in called.items() if module in held})
        self.recording = Recording(layouts=model.sliced, calls=self.calls)
        self.complete = True  # nothing was left out for lack of memory
        self._model, self._units, self._rare, self._budget = model, units, rare, budget
        self._as_built, self._spent = as_built, 0
        self._unit: str | None = None  # that is being recorded

    @contextmanager
    def recording_microbatch(self, microbatch: Any) -> Iterator[None]:
        """Records the forward and backward pass over this microbatch, which the caller runs inside."""
        (inputs, target), forward_pass = microbatch, self._model.forward_pass
        self._keep_start(WHOLE, 0, (forward_pass.arguments(inputs, target), target))
        gradients = self._model.hook_gradients(self._on_weight)
        try:
            with self.attached():
                yield
        finally:
            gradients.remove()

    def _copy(self, tensor: Tensor) -> Tensor:
        self._spent += tensor.numel() * tensor.element_size()
        # Reading a lazy tensor now would cut the graph.
        return tensor.detach().clone() if self._model.backend.lazy else tensor.detach().to("cpu", copy=True)

    def _has_room(self, tensor: Tensor, share: float) -> bool:
        room = self._spent + 2 * tensor.numel() * tensor.element_size() <= share * self._budget
        self.complete &= room
        return room

    def _keep_start(self, unit: str, call: int, arguments: Any) -> None:
        inside = {path: module for path, module in self.modules.items() if is_inside(path, unit)}
        with suppress(pickle.PicklingError, TypeError, AttributeError):  # such a unit is reported as not compared
            start = arguments, self._attributes(inside)
            pickled, aside = split_tensors(start, lambda value: isinstance(value, Tensor | nn.Module))
            if all(map(is_ordinary, aside)):
                tensors = [self._copy(tensor).requires_grad_(tensor.requires_grad) for tensor in aside]
                self.recording.starts[unit, call] = Start(pickled, tensors)

    def _attributes(self, modules: Mapping[str, nn.Module]) -> dict[tuple[str, str], Any]:
        """Their tensors, and what has changed of the rest. Tensor parallelism set some of that for the slices."""
        found = {}
        for path, module in modules.items():
            for name, value in (attributes(module) | {"training": module.training}).items():
                changed = type(value) in _SIMPLE and self._as_built.get((module, name), module) != value
                if changed or (is_ordinary(value) and name not in refreshed_attributes(module)):
                    found[path, name] = value
        return found

    def entering(self, path: str, call: int, args: Any, kwargs: Any) -> None:
        if any(outer in self._units for outer, _ in self.open):
            return
        self._unit = None
        if path in self._units:
            if self._spent < self._budget * (1 if path in self._rare else 0.5):
                self._unit = path
                self._keep_start(path, call, (args, kwargs))
            else:
                self.complete = False

    def on_value(self, key: Key, tensor: Tensor, vocabulary: bool) -> bool:
        if not self._has_room(tensor, 1 if key.path == self._unit else 0.5) and key.path != self._unit:
            return False
        self.recording.values[key] = self._copy(tensor)
        if vocabulary:
            self.recording.vocabulary |= {key, key._replace(backward=1)}
        self._spent += tensor.numel() * tensor.element_size() * tensor.requires_grad  # for its gradient
        return True

    def on_gradient(self, key: Key, gradient: Tensor) -> Tensor:
        self.recording.values[key] = self._copy(gradient)
        self._spent -= gradient.numel() * gradient.element_size()
        return gradient

    def _on_weight(self, name: str, parameter: Tensor, gradient: Tensor) -> None:
        key, gradient = Key(name, 0, "weight", backward=1), self._model.whole_gradient(name, gradient)
        wanted = self.complete or any(is_inside(name, unit) for unit, _ in self.recording.starts if unit != WHOLE)
        if wanted and self._has_room(gradient, 2):
            gradient = gradient.to_dense()  # a tied weight's other part may be dense
            earlier = self.recording.values.get(key)  # a reentrant recomputation gives it in parts
            self.recording.values[key] = self._copy(gradient) if earlier is None else earlier + self._copy(gradient)
