"""Checks on every optimizer of a script, through torch's global hooks."""

import sys
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hpcddp.attach import deadlock
from hpcddp.attach.discovery import models_of
from hpcddp.attach.loop import Loop, Settings, settle
from hpcddp.errors import ParityError
from hpcddp.launch.logs import log
from hpcddp.record import Record


def is_inner_step(only: Optimizer | None = None) -> bool:
    """Whether the step hook that calls this runs inside another step, of `only` if that is given.

    Under ZeRO the inner optimizer's step ends while healthy ranks still differ. The stack is read, and no depth is
    counted, so that an exception inside a step cannot turn the checks off.
    """
    frame: Any = sys._getframe(1)
    steps = 0
    while frame is not None:
        if frame.f_code.co_name == "wrapper" and frame.f_code.co_filename.endswith("optim/optimizer.py"):
            steps += only is None or frame.f_locals.get("self") is only
        frame = frame.f_back
    return steps > 1


class ScriptHooks:
    def __init__(self, record: Record, settings: Settings) -> None:
        self._record, self._job, self._settings = record, record.job, settings
        self._deadlock_guard = deadlock.DeadlockGuard(record)
        self._loops: dict[int, Loop] = {}
        self._unshared: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._outermost: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._handles: list[Any] = []
        self.failure: ParityError | None = None  # kept, since a script may catch it and go on

    def attach_everywhere(self) -> None:
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        self._handles += [
            register_module_forward_pre_hook(self._before_forward),
            register_optimizer_step_pre_hook(
                lambda optimizer, *_: None if is_inner_step() else self._before_step(optimizer)
            ),
            register_optimizer_step_post_hook(
                lambda optimizer, *_: None if is_inner_step() else self._after_step(optimizer)
            ),
        ]

    def attach_to(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._meet(model)
        self._add_loop([model], optimizer)
        self._handles += [
            model.register_forward_pre_hook(self._before_forward),
            optimizer.register_step_pre_hook(
                lambda *_: None if is_inner_step(optimizer) else self._before_step(optimizer)
            ),
            optimizer.register_step_post_hook(
                lambda *_: None if is_inner_step(optimizer) else self._after_step(optimizer)
            ),
        ]

    def _meet(self, model: nn.Module) -> None:
        self._outermost.update(dict.fromkeys(model.modules(), False))
        self._outermost[model] = True
        self._settings.meet(model)

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if torch.compiler.is_compiling() or type(module).__hash__ is None:
            return
        if module not in self._outermost:  # a model is called before its layers are
            self._meet(module)
        if self._outermost[module]:
            self._job.progress.mark("the script's own code")
            if torch.is_grad_enabled():
                self._settings.note_inputs(module, inputs)

    def _add_loop(self, models: Sequence[nn.Module], optimizer: Optimizer) -> None:
        loop = self._loops[id(optimizer)] = Loop(self._record, models, optimizer, self._settings)
        if len(self._loops) == 1:
            self._record.set_strategy(loop.holdings.strategy)

    def _before_step(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._loops and optimizer not in self._unshared and self.failure is None:
            self._job.progress.mark("waiting for the other ranks' first step")
            if self._deadlock_guard.all_arrive(deadlock.MEETING_SECONDS):
                self._job.progress.mark("parity check")
                self._add_loop(models_of(optimizer), optimizer)
            else:
                self._unshared.add(optimizer)
                log.error(
                    f"rank {self._job.rank} steps a {type(optimizer).__name__} that not all ranks do, so "
                    "it is not checked."
                )
        self._call(optimizer, Loop.before_step)

    def _after_step(self, optimizer: Optimizer) -> None:
        self._call(optimizer, Loop.after_step)

    def _call(self, optimizer: Optimizer, method: Any) -> None:
        if self.failure is None and (loop := self._loops.get(id(optimizer))) is not None:
            try:
                method(loop)
            except ParityError as error:
                self.failure = error
                raise

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        if self._settings.gradient_capture is not None:
            self._settings.gradient_capture.remove()

    def abandon(self) -> None:
        self.detach()
        self._deadlock_guard.close()

    def finish(self, snapshot: bool) -> None:
        """Check the last step if it is still there to check, and write the largest model. Every rank must call it."""
        self.detach()
        self._deadlock_guard.finish()
        if self.failure is not None:
            return
        loops = [loop for loop in self._loops.values() if loop.steps]
        for loop in loops:
            settle(loop.checker)
            if loop.checked_at != loop.steps and not self._job.channel.any(not loop.untouched()):
                loop.checker.check(loop.steps, gradients=False)  # a later backward may have left them unreduced
        if loops and self._record.path is not None:
            sizes = [sum(each.numel() for each in loop.holdings.parameters.values()) for loop in loops]
            main = loops[self._job.channel.broadcast(sizes.index(max(sizes)))]
            if snapshot:
                main.checker.snapshot(main.steps)
            main.checker.write_model(main.steps)
