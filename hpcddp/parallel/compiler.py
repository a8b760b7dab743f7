"""Compiling a model's blocks and its loss so that a compiler that fails, or is wrong, costs speed and not the job.

Nothing runs compiled until a pass before the first step has compared it with the uncompiled code on every rank.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from hpcddp import compat
from hpcddp.backends.base import Backend
from hpcddp.launch.logs import log
from hpcddp.parallel.compiler_trial import Trial
from hpcddp.parallel.module_state import attributes
from hpcddp.tensors.nested import map_leaves, tensors_in

Function = Callable[..., Any]
_Kind = tuple[str, bool, Hashable]
_IN_PIECES = "in pieces"  # what a trial says of a function that has to be one graph, and is not


class Compiler:
    """Decides for all of one rank's compiled functions whether they are used."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.untried = False  # there are functions, and their trial is still to come
        self.used: list[str] = []  # what runs compiled, on any rank
        self.blocks_paused = False
        self.problem: str | None = None  # for which it has been dropped
        self.trial: Trial | None = None  # while that lasts
        self.verdicts: dict[_Kind, str | None] = {}  # for each kind of function, what its trial found

    def __deepcopy__(self, memo: object) -> "Compiler":
        return self

    @contextmanager
    def trying(self, trial: Trial) -> Iterator[None]:
        """The context of a forward pass without gradients, in which each kind of function is tried. Every rank must."""
        self.untried, self.trial = False, trial
        try:
            yield
        finally:
            self.trial = None
        if problem := self.backend.job.first_reason(self.problem):
            return self.drop(problem)
        passed = {kind[0] for kind, verdict in self.verdicts.items() if verdict is None}
        self.used = sorted(set().union(*self.backend.job.channel.allgather(passed)))
        log.info(f"compiled, and equal to the uncompiled code within rounding: {', '.join(self.used) or 'nothing'}")

    @contextmanager
    def without_blocks(self) -> Iterator[None]:
        """Inside, blocks run uncompiled. It is for one pass of another shape, which would take graphs of its own."""
        self.blocks_paused = True
        try:
            yield
        finally:
            self.blocks_paused = False

    def drop(self, problem: str) -> None:
        """Runs everything uncompiled from now on."""
        self.used, self.problem = [], problem
        log.warning(f"the compiler is dropped, which costs only speed and memory: {problem}. --no-compile skips it.")


class Compiled:
    """Calls `function`, or its compiled form once that has passed its trial.

    `block` has the weights of a function that gradients flow through. `lengths` is the dimension of the arguments that
    differs from call to call, if one does. Where `function` adds recomputation to a `plain` one, `whole` is its form
    for the compiler, and is used only if it makes one graph.
    """

    def __init__(
        self,
        compiler: Compiler,
        function: Function,
        name: str,
        *,
        block: nn.Module | None = None,
        lengths: int | None = None,
        whole: Function | None = None,
        plain: Function | None = None,
    ) -> None:
        self._compiler, self._function, self._name = compiler, function, name
        self._block, self._lengths, self._whole = block, lengths, whole is not None
        self._plain, self._compiled = plain or function, compiler.backend.compile(whole or function)
        self._kind: _Kind = (name, False, None)
        for layer in () if block is None else block.modules():
            # torch knows a callable object by its identity and a method by its code, which all blocks can share.
            if layer is not block and inspect.isfunction(getattr(type(layer.forward), "__call__", None)):  # noqa: B004
                layer.forward = layer.forward.__call__  # type: ignore[operator]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._function(*args, **kwargs)
        compiler = self._compiler
        if compiler.trial is not None:
            self._try(compiler.trial, args, kwargs)
            return (self._function if compiler.verdicts.get(self._kind) == _IN_PIECES else self._plain)(*args, **kwargs)
        # An evaluation is too short to repay graphs of its own.
        pays = self._block is None or (not compiler.blocks_paused and (self._block.training or torch.is_grad_enabled()))
        if pays and compiler.used and compiler.verdicts.get(self._kind, _IN_PIECES) is None:
            try:
                return self._run(*args, **kwargs)
            except compat.compiler_error() as error:  # for a new shape; the graph has not run
                compiler.drop(f"for a later call of {self._name} it raises {_described(error)}")
        return self._function(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        first = next(tensors_in((args, kwargs)), None)
        if self._block is not None and first is not None and not first.requires_grad and _wants_gradients(self._block):
            # Under LoRA, the first block would otherwise need graphs of its own.
            own = first.detach().requires_grad_(first.is_floating_point())
            args, kwargs = map_leaves(lambda tensor: own if tensor is first else tensor, (args, kwargs))
        if self._lengths is not None:
            for tensor in (each for each in tensors_in((args, kwargs)) if each.dim() > self._lengths):
                compat.mark_any_length(tensor, self._lengths)
        with compat.compiler_settings(splits=self._block is not None):  # the loss has rows enough to fill a GPU
            return self._compiled(*args, **kwargs)

    def _try(self, trial: Trial, args: Any, kwargs: Any) -> None:
        """Compilers fail in too many ways to foresee. The ranks exchange nothing meanwhile, so one may fail alone."""
        compiler = self._compiler
        self._kind = self._name, self._whole, id(self) if self._block is None else _kind_of(self._block)
        if compiler.problem or self._kind in compiler.verdicts:
            return
        compiler.trial = None  # for any function that this one calls
        try:
            with ExitStack() as stack:
                for group in compiler.backend.groups():
                    stack.enter_context(group.muted())
                with compat.one_graph() if self._whole else nullcontext():
                    difference = trial.compare(self._plain, self._run, self._block, args, kwargs)
            compiler.problem = difference and f"in {self._name}, {difference}"
            compiler.verdicts[self._kind] = difference
        except Exception as error:
            if self._whole and compat.is_graph_break(error):
                compiler.verdicts[self._kind] = _IN_PIECES
            else:
                compiler.problem = f"for {self._name} it raises {_described(error)}"
        finally:
            compiler.trial = trial


def _described(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)  # torch.compile wraps what its backend has raised
    first_line = str(cause).strip().partition("\n")[0]
    return f"{type(cause).__name__} ({first_line})"


def _wants_gradients(block: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in block.parameters())


def _kind_of(block: nn.Module) -> Hashable:
    """Is equal for blocks that differ only in their weights' values and their place in the model."""
    settings = [
        (name, value)
        for module in block.modules()
        for name, value in attributes(module).items()
        if isinstance(value, int | float | str | None) and not name.endswith(("idx", "index", "number", "_id"))
    ]
    return repr(block), *settings, *((weight.shape, weight.requires_grad) for weight in block.parameters())
