"""Rank 0's side: a copy of the model without weights, which is given those of one unit at a time."""

import gc
import math
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from hpcddp.checks.reference.distance import SAFETY, distance
from hpcddp.checks.reference.modules.observed import Observed
from hpcddp.checks.reference.modules.recording import WHOLE, without_dropout
from hpcddp.checks.reference.modules.rerun import Compared, OutOfTime, Rerun, first_wrong
from hpcddp.checks.reference.modules.taps import Key, is_inside, is_ordinary, modules_by_path
from hpcddp.checks.reference.plain_engine import without_gradient_hooks
from hpcddp.compat import own_buffers, plain_name
from hpcddp.engine.batch import loss_sum_and_count
from hpcddp.engine.router_loss import judge
from hpcddp.parallel.blocks import count_parameters, find_blocks
from hpcddp.parallel.forward_pass import ForwardPass
from hpcddp.parallel.weights import replace_values, to_meta
from hpcddp.tensors.nested import batch_rows, call, map_leaves, tensors_in

_UNIT_PARAMETERS = 1 << 24  # above this, a module outside the blocks is taken apart
_NUDGE_SPACINGS = (8, 16, 24, 32)


@dataclass
class Verdict:
    """Of one unit, or of several."""

    wrong: Compared | None = None
    kind: str = ""  # the class of the module that computed it
    tensors: int = 0
    bytes: int = 0
    modules: set[str] = field(default_factory=set)  # that were compared
    weights: set[str] = field(default_factory=set)  # whose gradients were compared
    left_out: dict[str, str] = field(default_factory=dict)  # and why

    def add(self, other: "Verdict", count: bool) -> None:
        """`count` is False for the same unit on another data rank's batch."""
        self.wrong, self.kind = other.wrong, other.kind
        self.tensors += other.tensors * count
        self.bytes += other.bytes * count
        self.modules |= other.modules
        self.weights |= other.weights
        self.left_out |= other.left_out


@dataclass(frozen=True)
class Call:
    """One call of a unit in the run."""

    path: str
    observed: Observed
    weights: Mapping[str, Tensor]
    frozen: Collection[str]
    tied: Collection[str]
    divisor: float  # of the summed loss
    number: int = 0


class PlainCopy:
    """It computes in fp32 what the run computes under autocast, and allows for the run's coarser rounding."""

    def __init__(
        self,
        model: nn.Module,
        forward_pass: ForwardPass,
        loss: Callable[[Any, Any], Any],
        epsilon: float,
        unrepeatable: Callable[[], object],
    ) -> None:
        """`forward_pass` is the run's, and `epsilon` the spacing of its arithmetic. `Rerun` describes the last."""
        self._model, self._loss, self._epsilon, self._unrepeatable = model, loss, epsilon, unrepeatable
        self._pass = forward_pass.plain(model)
        if forward_pass.amendment is not None:
            forward_pass.amendment(self._pass, model)
        self.modules = modules_by_path(model, self._pass.stand_ins())
        self._parameters = {plain_name(name): parameter for name, parameter in model.named_parameters()}
        self._names = {parameter: name for name, parameter in self._parameters.items()}

    def units(self) -> list[str]:
        """The blocks, and the modules around them, each small enough to run alone."""
        blocks, paths = set(find_blocks(self._model, by_size=False)), {one: path for path, one in self.modules.items()}
        stand_ins = self._pass.stand_ins()

        def split(module: nn.Module) -> Iterator[nn.Module]:
            for child in module.children():
                if child in stand_ins:
                    yield stand_ins[child]
                    continue
                small = count_parameters(child) <= _UNIT_PARAMETERS and blocks.isdisjoint(child.modules())
                whole = child in blocks or small or not any(True for _ in child.children())
                yield from [child] if whole and type(child).forward is not nn.Module.forward else split(child)

        return list(dict.fromkeys(paths[unit] for unit in split(self._model) if unit in paths))

    def weights_of(self, unit: str) -> dict[str, Tensor]:
        """Under the names that the run has for them."""
        return {self._names[parameter]: parameter for parameter in self.modules[unit].parameters()}

    def judge(self, unit: Call, deadline: float) -> Verdict:
        """Compare each of a unit's calls, until `time.monotonic()` passes the deadline."""
        own, verdict = self.weights_of(unit.path), Verdict()
        for name, parameter in own.items():
            replace_values(parameter, torch.empty_like(unit.weights[name], dtype=parameter.dtype))
            parameter.requires_grad_(name not in unit.frozen)
        try:
            for number in range(1 if unit.path == WHOLE else unit.observed.calls[unit.path]):
                if verdict.wrong is None:
                    self._judge_call(replace(unit, number=number), deadline, verdict)
        except Exception as error:  # such as a kernel that only the device has; the check must not end the run
            first_line = str(error).partition("\n")[0]
            verdict.left_out[unit.path] = f"on the CPU it raises {type(error).__name__}: {first_line}"
        if time.monotonic() > deadline:
            verdict.left_out[unit.path] = "the time ran out inside it"
        for parameter in own.values():
            parameter.grad = None
            to_meta(parameter)
        return verdict

    def _whole_gradients(self, unit: Call) -> list[str]:
        """The weights whose whole gradient comes from this call. A tied head may read a table without calling it."""
        own = list(self.weights_of(unit.path))
        if unit.path == WHOLE:
            return own
        alone = unit.observed.calls[unit.path] == 1 and not isinstance(self.modules[unit.path], nn.Embedding)
        return [name for name in own if alone and name not in unit.tied]

    def _judge_call(self, unit: Call, deadline: float, verdict: Verdict) -> None:
        if not unit.observed.has_start(unit.path, unit.number):
            verdict.left_out[unit.path] = "its arguments could not be copied"
            return
        exact, leaves = self._rerun(unit, deadline)
        random = exact.unrepeatable_modules()
        verdict.left_out |= {path: "it draws random numbers or joins the ranks" for path in random if path is not None}
        compared = [one for one in exact.compared.values() if one.module is not None and one.module not in random]
        weights = [one for one in compared if one.key.side == "weight"]
        typical = math.sqrt(sum(one.norm**2 for one in weights) / (sum(one.size for one in weights) or 1))
        for one in weights:  # a gradient that is truly zero holds only noise, whose size the others set
            one.tolerance += self._spacing(unit.observed) * typical * math.sqrt(one.size)
        suspects = {one.key: (one, one.tolerance) for one in compared if one.plain is not None}
        for spacings in _NUDGE_SPACINGS:
            if first_wrong(compared) is None:
                break
            nudge = min(spacings * self._spacing(unit.observed), spacings * 2.0**-11)
            nudged, leaves = self._rerun(unit, math.inf, nudge, suspects)
            for key in suspects.keys() & nudged.compared.keys():
                (one, floor), again = suspects[key], nudged.compared[key].plain
                if one.plain is not None and again is not None and again.shape == one.plain.shape:
                    one.tolerance = max(one.tolerance, floor + SAFETY * distance(again, one.plain))
        wrong = first_wrong(compared)
        if wrong is not None and wrong.key.backward and unit.path != WHOLE and _outlives_its_call(leaves):
            verdict.left_out[unit.path] = "its backward pass serves more than what it returns"
            compared, wrong = [one for one in compared if not one.key.backward], None
        if wrong is not None and wrong.module is not None:
            wrong.plain = None
            verdict.wrong, verdict.kind = wrong, type(self.modules[wrong.module]).__name__
        verdict.tensors += len(compared)
        verdict.weights |= {one.key.path for one in compared if one.key.side == "weight"}
        verdict.bytes += sum(one.size for one in compared)
        verdict.modules |= {one.module for one in compared if one.module is not None}

    def _spacing(self, observed: Observed) -> float:
        floats = [torch.finfo(dtype).eps for dtype in observed.dtypes if dtype.is_floating_point]
        return max([self._epsilon, *floats])

    def _rerun(
        self, unit: Call, deadline: float, nudge: float = 0.0, keep: Collection[Key] = ()
    ) -> tuple[Rerun, list[weakref.ref[Tensor]]]:
        spacing = self._spacing(unit.observed)

        def rounding(dtype: torch.dtype) -> float:
            """The error that needs no explanation. Devices sum in other orders, and approximate exp and its like."""
            if not (dtype.is_floating_point or dtype.is_complex):
                return 0.0
            return 1e-6 if torch.finfo(dtype).eps < 1e-10 and spacing < 1e-6 else max(2 * spacing, 2.0**-13)

        inside = {path: module for path, module in self.modules.items() if is_inside(path, unit.path)}
        rerun = Rerun(inside, unit.observed, rounding, self._unrepeatable, deadline, nudge, keep)
        rerun.calls.update({unit.path: unit.number})
        own = self.weights_of(unit.path)
        for name, parameter in own.items():
            parameter.data.copy_(rerun.disturbed(unit.weights[name].to(parameter.dtype)))
            parameter.grad = None
        arguments, attributes, leaves = unit.observed.start(unit.path, unit.number)
        self._set_attributes(attributes)
        with suppress(OutOfTime), without_gradient_hooks(own.values()), without_dropout(inside.values()):
            if unit.path == WHOLE:
                self._run_whole(arguments, unit.divisor, rerun)
            else:
                self._run_alone(unit, arguments, rerun)
            for name in self._whole_gradients(unit):
                gradient = own[name].grad
                if gradient is not None and is_ordinary(gradient):
                    rerun.compare(Key(name, 0, "weight", backward=1), self._user_of(name, unit.path), gradient)
        return rerun, [weakref.ref(leaf) for leaf in leaves if leaf.requires_grad]

    def _user_of(self, weight: str, unit: str) -> str:
        """The module to blame for a weight's gradient: its owner, or the stand-in or the unit that has read it."""
        path = weight.rpartition(".")[0]
        while path not in self.modules:
            path = path.rpartition(".")[0]
        return path if is_inside(path, unit) else unit

    def _set_attributes(self, attributes: Mapping[tuple[str, str], Any]) -> None:
        for (path, name), value in attributes.items():
            module = self.modules.get(path)
            if module is not None and (
                name in own_buffers(module) or not hasattr(module, name) or name in vars(module)
            ):
                (own_buffers(module) if name in own_buffers(module) else vars(module))[name] = value

    def _run_whole(self, microbatch: Any, divisor: float, rerun: Rerun) -> None:
        inputs, target = microbatch
        with rerun.attached():
            output = call(self._pass.root, inputs)
            value = judge(None if self._pass.gives_loss else self._loss, output, target)
            rerun.note_randomness()
            (loss_sum_and_count(value, batch_rows(inputs, target))[0] / divisor).backward()

    def _run_alone(self, unit: Call, arguments: Any, rerun: Rerun) -> None:
        module = self.modules[unit.path]
        wide = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)
        args, kwargs = map_leaves(lambda tensor: tensor.to(wide) if _is_half(tensor) else tensor, arguments)
        # They were recorded after the module's own pre-hooks, which must not change them twice.
        with module.register_forward_pre_hook(lambda *_: (args, kwargs), with_kwargs=True), rerun.attached():
            outputs = [
                tensor
                for index, tensor in enumerate(tensors_in(module(*args, **kwargs)))
                if tensor.requires_grad and Key(unit.path, unit.number, "output", str(index), 1) in unit.observed
            ]
            # The taps put the run's gradients in place of these.
            torch.autograd.backward(outputs, list(map(torch.zeros_like, outputs)))


def _is_half(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 2


def _outlives_its_call(leaves: Collection[weakref.ref[Tensor]]) -> bool:
    """Whether something has kept a part of the graph, as a router keeps its auxiliary loss."""
    gc.collect()
    return any(leaf() is not None for leaf in leaves)
