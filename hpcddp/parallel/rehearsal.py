"""Finds the weights of a block that are used only as autocast rounds them, by watching a copy of the block run.

Any other weight must keep all its bits: a norm's, one that a penalty reads, or one in a region without autocast.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hpcddp.backends.base import Backend
from hpcddp.compat import dispatch_mode, own_buffers, own_parameters
from hpcddp.launch.logs import log
from hpcddp.parallel.copying import copy_model
from hpcddp.parallel.data_ranks import alone
from hpcddp.parallel.module_state import ModuleState
from hpcddp.parallel.outside_state import OutsideState
from hpcddp.tensors.generators import SavedGenerators
from hpcddp.tensors.nested import tensors_in
from hpcddp.tensors.pickling import join_tensors, split_tensors
from hpcddp.tensors.precision import ROUNDED
from hpcddp.tensors.saved_values import SavedValues


def rehearsal_for(model: nn.Module, backend: Backend, dtype: torch.dtype) -> Callable[..., set[str]] | None:
    """None if the workload has marked the weights itself. The model must be on the meta device, and not yet split."""
    marked = any(ROUNDED in vars(weight) for weight in model.parameters())
    return None if marked else _Rehearsal(model, backend, dtype).rounded_weights


class _Rehearsal:
    def __init__(self, model: nn.Module, backend: Backend, dtype: torch.dtype) -> None:
        self._backend, self._dtype, self._outside = backend, dtype, OutsideState()
        self._said: set[str] = set()
        self._copies: dict[nn.Module, nn.Module] = {}
        # A Hugging Face model's configuration is shared, so that the copy follows a later choice of attention.
        configs = [module.config for module in model.modules() if hasattr(vars(module).get("config"), "model_type")]
        try:
            self._copies.update(zip(model.modules(), copy_model(model, {id(each): each for each in configs}).modules()))
        except Exception as error:  # a model may hold anything, and still train
            self._give_up(model, error)

    def rounded_weights(self, block: nn.Module, args: Any, kwargs: Any) -> set[str]:
        """Their names within the block, for a call with these arguments, in training and in eval mode."""
        if block not in self._copies:
            return set()
        copy = self._copies[block]
        try:
            with self._leaving_no_trace(copy):
                self._lend_weights(copy)
                uses = _Uses(copy, self._dtype)
                for training in (True, False):
                    for module in copy.modules():
                        module.training = training
                    positional, named = self._copied((args, kwargs))
                    with uses.watching():
                        output = copy(*positional, **named)
                    uses.exact |= uses.among(output)
            return uses.finish()
        except Exception as error:  # this is the user's code on made-up weights, where it may fail in any way
            self._give_up(copy, error)
            return set()

    @contextmanager
    def _leaving_no_trace(self, copy: nn.Module) -> Iterator[None]:
        """The copy shares with the model what lies outside it, such as a global list of losses, and the generators."""
        outside = SavedValues(self._outside.changeable(self._outside.reachable(copy)))
        own, on_device = ModuleState(copy.modules()), self._backend.rng_state()
        try:
            with SavedGenerators(), alone(), torch.no_grad():
                yield
        finally:
            outside.restore()
            own.restore()
            if on_device is not None:
                self._backend.set_rng_state(on_device)

    def _lend_weights(self, copy: nn.Module) -> None:
        """They are random, so that a router sends tokens everywhere."""
        lent = {buffer: buffer.to(self._backend.device) for buffer in copy.buffers()}
        for weight in copy.parameters():
            values = torch.zeros_like(weight, device=self._backend.device)
            lent[weight] = nn.Parameter(values.uniform_(-0.05, 0.05) if values.is_floating_point() else values, False)
        for module in copy.modules():
            for table in (own_parameters(module), own_buffers(module)):
                table.update({name: lent[tensor] for name, tensor in table.items() if tensor in lent})

    def _copied(self, arguments: Any) -> Any:
        """A block may write to its arguments, as it does to a cache of keys and values."""
        pickled, aside = split_tensors(arguments, lambda value: isinstance(value, Tensor | nn.Module | FunctionType))
        return join_tensors(pickled, [each.clone() if isinstance(each, Tensor) else each for each in aside])

    def _give_up(self, module: nn.Module, error: Exception) -> None:
        kind, reason = type(module).__name__, str(error).partition("\n")[0]
        if kind not in self._said:
            self._said.add(kind)
            log.warning(
                f"fsdp gathers the weights of a {kind} in float32, and backward keeps a bfloat16 copy of them, since a "
                f"copy of it could not be tried ({type(error).__name__}: {reason})."
            )


class _Uses:
    """Notes, by name, the weights that are rounded to `dtype`, and those that are used in any other way."""

    def __init__(self, block: nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        # By id, with each tensor itself to keep its id in use. Views of the weights are added as they are made.
        self._names: dict[int, tuple[str, Tensor]] = {id(each): (name, each) for name, each in block.named_parameters()}
        attention = [module for module in block.modules() if isinstance(module, nn.MultiheadAttention)]
        self.asked_idly = self.among([list(module.parameters()) for module in attention])  # it only picks a kernel
        self.rounded: set[str] = set()
        self.exact: set[str] = set()

    def among(self, values: Any) -> set[str]:
        """The weights that these tensors are, or are views of."""
        return {self._names[id(tensor)][0] for tensor in tensors_in(values) if id(tensor) in self._names}

    def finish(self) -> set[str]:
        """The weights that were only rounded. It lets go of all."""
        self._names.clear()
        return self.rounded - self.exact

    def note_operator(self, operator: Any, arguments: Any, result: Any) -> None:
        names = self.among(arguments)
        if not names:
            return
        if operator.overloadpacket.__name__ in ("to", "_to_copy") and result.dtype == self._dtype:
            self.rounded |= names
        elif operator.is_view:
            self._names |= {id(view): (name, view) for view in tensors_in(result) for name in names}
        else:
            self.exact |= names

    @contextmanager
    def watching(self) -> Iterator[None]:
        uses = self

        class Operators(dispatch_mode()):  # type: ignore[misc]
            def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = operator(*args, **(kwargs or {}))
                uses.note_operator(operator, (args, kwargs), result)
                return result

        class Types(TorchFunctionMode):
            """Code that asks for a weight's type may go on to compute in it."""

            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = function(*args, **(kwargs or {}))
                if isinstance(result, torch.dtype):
                    uses.exact |= uses.among(args) - uses.asked_idly
                elif function in (Tensor.to, Tensor.type_as):
                    uses.exact |= uses.among(args[1:])
                return result

        with Types(), Operators():
            yield
