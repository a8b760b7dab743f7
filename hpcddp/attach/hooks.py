"""A monitor on every optimizer of a script, through torch's hooks."""

import gc
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from hpcddp.attach import deadlock
from hpcddp.attach.capture import ScriptCapture
from hpcddp.attach.discovery import models_of
from hpcddp.attach.no_gradients import NoGradientsCheck
from hpcddp.attach.subject import ScriptSubject
from hpcddp.checks.monitor import Monitor
from hpcddp.compat import optimizers_in_step
from hpcddp.config.settings import CheckConfig
from hpcddp.errors import ParityError
from hpcddp.launch.logs import log
from hpcddp.record import Record


class ScriptHooks:
    """Every rank must step each optimizer together."""

    def __init__(self, record: Record, config: CheckConfig) -> None:
        self._record, self._job, self._config = record, record.job, config
        self._capture = ScriptCapture(config.audit)
        self._deadlock_guard = deadlock.DeadlockGuard(record)
        self._monitors: weakref.WeakKeyDictionary[Optimizer, Monitor] = weakref.WeakKeyDictionary()
        self._held: list[Monitor] = []  # those whose model and optimizer are kept alive, in an order that ranks share
        self._unshared: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._outermost: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._handles: list[RemovableHandle] = []
        self._only: Optimizer | None = None
        self.failure: ParityError | None = None  # kept, since a script may catch it and go on

    def attach_everywhere(self) -> None:
        """Check every optimizer that this process will step."""
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        self._handles += [
            register_module_forward_pre_hook(self._before_forward),
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]

    def attach_to(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Check this optimizer alone. Every rank must call it."""
        self._only = optimizer
        self._meet(model)
        self._add_monitor([model], optimizer)
        self._handles += [
            model.register_forward_pre_hook(self._before_forward),
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]

    def _meet(self, model: nn.Module) -> None:
        self._outermost.update(dict.fromkeys(model.modules(), False))
        self._outermost[model] = True
        self._capture.meet(model)

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if torch.compiler.is_compiling() or type(module).__hash__ is None:
            return
        if module not in self._outermost:  # a model is called before its layers are
            self._meet(module)
        if self._outermost[module]:
            self._job.progress.mark("the script's own code")
            if torch.is_grad_enabled():
                self._capture.note_inputs(module, inputs)

    def _add_monitor(self, models: Sequence[nn.Module], optimizer: Optimizer) -> None:
        subject = ScriptSubject(self._job, models, optimizer, self._capture)
        monitor = Monitor(self._record, subject, self._config, [NoGradientsCheck(subject, self._config)])
        if not self._held:
            self._record.set_strategy(subject.held.strategy)
        self._monitors[optimizer] = monitor
        self._held.append(monitor)
        self._capture.only_when(subject.held.trained().values(), lambda: monitor.is_due(subject.steps + 1))

    def _largest(self) -> Monitor | None:
        """Of the models that were trained, the one that model.h5 will hold."""
        trained = [monitor for monitor in self._held if monitor.subject.steps]
        if not trained:
            return None
        sizes = [sum(weight.numel() for weight in _subject(monitor).held.parameters.values()) for monitor in trained]
        return trained[cast(int, self._job.channel.broadcast(sizes.index(max(sizes))))]

    def _release_earlier(self) -> None:
        """A new optimizer may mean that the script is done with the others, as at each fold of a cross-validation.

        Their last steps are checked now, and all but the largest are left for the script to keep or drop.
        """
        largest = self._largest()
        earlier = [monitor for monitor in self._held if monitor is not largest and monitor.subject.steps]
        for monitor in earlier:
            monitor.check_last_step()
            _subject(monitor).release()
            self._held.remove(monitor)
        if earlier:
            gc.collect()  # a parameter and its hooks form a cycle

    def _meet_optimizer(self, optimizer: Optimizer) -> None:
        self._job.progress.mark("waiting for the other ranks' first step")
        if self._deadlock_guard.all_arrive(deadlock.MEETING_SECONDS):
            self._job.progress.mark("parity check")
            self._release_earlier()
            self._add_monitor(models_of(optimizer), optimizer)
        else:
            self._unshared.add(optimizer)
            kind = type(optimizer).__name__
            log.error(f"rank {self._job.rank} steps a {kind} that not all ranks do, so it is not checked.")

    def _is_left_alone(self, optimizer: Optimizer) -> bool:
        if self.failure is not None or optimizer in self._unshared:
            return True
        if getattr(optimizer, "found_inf", None):  # a gradient scaler lets a fused optimizer skip the step from inside
            return True
        # Under ZeRO an inner optimizer's step ends while healthy ranks still differ.
        stepping = [found for found in optimizers_in_step() if self._only is None or found is self._only]
        return len(stepping) > 1

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except ParityError as error:
            self.failure = error
            raise

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_left_alone(optimizer):
            return
        with self._keeping_failure():
            if optimizer not in self._monitors:
                self._meet_optimizer(optimizer)
            monitor = self._monitors.get(optimizer)
            if monitor is None:
                return
            step = monitor.subject.steps + 1
            if monitor not in self._held:
                self._job.progress.mark("parity check", step)
                _subject(monitor).hold(models_of(optimizer), optimizer)
                self._held.append(monitor)
            if monitor.is_due(step):
                self._job.progress.mark("parity check", step)
            monitor.before_step()
            monitor.on_gradients()
            if monitor.agreed_at is None:
                monitor.check_start()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        monitor = self._monitors.get(optimizer)
        if monitor is None or self._is_left_alone(optimizer):
            return
        _subject(monitor).count_step()
        with self._keeping_failure():
            monitor.after_step()
        self._job.progress.mark("the script's own code", monitor.subject.steps + 1)

    def _detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._capture.remove()

    def abandon(self) -> None:
        """Stop checking, without waiting for any other rank."""
        self._detach()
        self._deadlock_guard.close()

    def finish(self) -> None:
        """Check each optimizer's last step, and write the largest model. Every rank must call it."""
        self._detach()
        self._deadlock_guard.finish()
        largest = self._largest() if self.failure is None else None
        if largest is None:
            return
        for monitor in self._held:
            if monitor.subject.steps:
                monitor.check_last_step()
        largest.finish()


def _subject(monitor: Monitor) -> ScriptSubject:
    return cast(ScriptSubject, monitor.subject)
