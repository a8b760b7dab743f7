"""A monitor for each optimizer of a script. Every rank must make each call, except where it says otherwise."""

import gc
import weakref
from collections.abc import Sequence
from typing import cast

from torch import nn
from torch.optim import Optimizer

from hpcddp.attach.capture import ScriptCapture
from hpcddp.attach.discovery import ScriptTensors, models_of
from hpcddp.attach.loaders import LoaderOrder
from hpcddp.attach.no_gradients import NoGradientsCheck
from hpcddp.attach.subject import ScriptSubject
from hpcddp.checks.monitor import Monitor
from hpcddp.checks.replicas.summary import LocalDigests, Summary
from hpcddp.config.settings import CheckConfig
from hpcddp.record import Record

_UNEVEN = "the steps inside Join after a rank had run out of batches"
_DRIFTING = "Join left the ranks' optimizer state different, so their weights drift apart"


def subject_of(monitor: Monitor) -> ScriptSubject:
    """A monitor's subject, which here is always a script's."""
    return cast(ScriptSubject, monitor.subject)


class Monitors:
    def __init__(self, record: Record, config: CheckConfig, capture: ScriptCapture) -> None:
        self._record, self._job, self._config, self._capture = record, record.job, config, capture
        self.by_optimizer: weakref.WeakKeyDictionary[Optimizer, Monitor] = weakref.WeakKeyDictionary()
        self.held: list[Monitor] = []  # those whose model and optimizer are kept alive, in an order that ranks share
        self.steps = self._added = 0  # of all optimizers
        self.loaders = LoaderOrder(lambda: self.steps, lambda: self._added)

    def add(self, models: Sequence[nn.Module], optimizer: Optimizer) -> Monitor:
        """Begin to check an optimizer."""
        subject = ScriptSubject(self._job, models, optimizer, self._capture)
        subject.loop.observers.append(self.loaders.mistakes)
        monitor = Monitor(self._record, subject, self._config, [NoGradientsCheck(subject, self._config)])
        if not self.held:
            self._record.set_strategy(subject.held.strategy)
        self._record.leave_out("replicas", *subject.held.placement.left_out)
        self.by_optimizer[optimizer], self._added = monitor, self._added + 1
        self.held.append(monitor)
        self._capture.only_when(subject.held.trained().values(), lambda: monitor.is_due(subject.steps + 1))
        return monitor

    def hold_again(self, optimizer: Optimizer) -> None:
        """An optimizer that was released steps once more."""
        monitor = self.by_optimizer[optimizer]
        subject_of(monitor).hold(ScriptTensors(self._job, models_of(optimizer), optimizer))
        self.held.append(monitor)

    def _largest(self) -> Monitor | None:
        """Of the models that were trained, the one that model.h5 will hold."""
        trained = [monitor for monitor in self.held if monitor.subject.steps]
        if not trained:
            return None
        sizes = [sum(weight.numel() for weight in subject_of(monitor).held.parameters.values()) for monitor in trained]
        return trained[cast(int, self._job.channel.broadcast(sizes.index(max(sizes))))]

    def release_earlier(self) -> None:
        """A new optimizer may mean that the script is done with the others, as at each fold of a cross-validation.

        Their last steps are checked now, and all but the largest are left for the script to keep or drop.
        """
        largest = self._largest()
        earlier = [monitor for monitor in self.held if monitor is not largest and monitor.subject.steps]
        for monitor in earlier:
            self._check_last_step(monitor)
            subject_of(monitor).release()
            self.held.remove(monitor)
        if earlier:
            gc.collect()  # a parameter and its hooks form a cycle

    def before_write(self, module: nn.Module | None = None) -> None:
        """This rank alone is about to overwrite a module's weights, or any."""
        written = None if module is None else set(map(id, module.parameters()))
        for subject in map(subject_of, self.held):
            if written is None or not written.isdisjoint(map(id, subject.held.parameters.values())):
                subject.last_update.before_write()

    def _check_last_step(self, monitor: Monitor) -> None:
        subject = subject_of(monitor)
        if not subject.is_as_trained():
            subject.last_update.check(self._record, monitor, self._config)
        monitor.check_last_step()

    def after_join(self) -> None:
        """Bring the ranks that took fewer steps up to the others, and check the weights that they were given."""
        record, channel = self._record, self._job.channel
        for monitor in self.held:
            subject = subject_of(monitor)
            steps = channel.allgather(subject.steps)
            if min(steps) == max(steps):
                continue
            record.count_steps(max(steps) - subject.steps)
            record.set_steps(max(record.result.steps, *steps))
            subject.catch_up(max(steps))
            subject.last_update.note(verified=True)
            state = LocalDigests(self._job.rank, subject.tensors("optimizer", "settings"), set())
            agree = Summary.of(channel.sum(state.message([]))).agree
            subject.leave_local(() if agree else ("optimizer", "settings"), _DRIFTING)
            monitor.check_now(gradients=False)
            subject.leave_local(() if agree else ("weights", "buffers"), _DRIFTING)
            for name in ("replicas", "finite", "reduction"):
                record.leave_out(name, f"{_UNEVEN}: not all ranks took them")

    def finish(self) -> None:
        """Check each optimizer's last step, and write the largest model."""
        largest = self._largest()
        if largest is None:
            return
        for monitor in self.held:
            if monitor.subject.steps:
                self._check_last_step(monitor)
        largest.finish()
