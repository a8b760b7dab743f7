"""One optimizer of someone else's loop, with its models, as the checks see it."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hpcddp.attach.capture import ScriptCapture
from hpcddp.attach.discovery import ScriptTensors
from hpcddp.checks.finite import NanEvidence
from hpcddp.checks.subject import OwnGradients, Subject
from hpcddp.compat import version_of
from hpcddp.launch.job import Job
from hpcddp.tensors.digests import digests_of, is_finite
from hpcddp.tensors.nested import non_finite_rows, tensors_in
from hpcddp.tensors.placement import LocalTensor


class ScriptSubject(Subject):
    """Every rank must make it together."""

    def __init__(
        self, job: Job, models: Sequence[nn.Module], optimizer: Optimizer | None, capture: ScriptCapture, steps: int = 0
    ) -> None:
        self.job, self._capture, self._steps = job, capture, steps
        self.data_ranks = range(job.size)
        self.local_buffers = set()
        self._own: OwnGradients | None = None
        self._versions: list[int] = []
        self.hold(models, optimizer)
        self.device = next((parameter.device for parameter in self.held.parameters.values()), torch.device("cpu"))
        known = [local for local in self.tensors("buffers") if local.tensor in capture.initial_buffers]
        self.initial_buffers = {local.name: capture.initial_buffers[local.tensor] for local in known}

    def hold(self, models: Sequence[nn.Module], optimizer: Optimizer | None) -> None:
        """Find the tensors, and keep them alive. Every rank must call it."""
        self.held = ScriptTensors(self.job, models, optimizer)
        self.names = self.held.names
        self.local_buffers |= self.names.statistics

    def release(self) -> None:
        """Refer to no tensor, model or optimizer until the next `hold`."""
        del self.held
        self._own = None

    @property
    def steps(self) -> int:
        return self._steps

    def count_step(self) -> None:
        """The optimizer has updated the weights."""
        self._steps += 1
        self._versions = self._weight_versions()

    def _weight_versions(self) -> list[int]:
        return [version_of(parameter) for parameter in self.held.parameters.values()]

    def is_as_trained(self) -> bool:
        # One rank may have loaded the best weights since, say.
        return not self.job.channel.any(self._versions != self._weight_versions())

    def _sync_xla(self) -> None:
        """Run XLA's recorded work as one graph, where reading tensor by tensor would compile one for each."""
        if self.device.type == "xla":
            sys.modules["torch_xla"].sync()

    def tensors(self, *kinds: str) -> list[LocalTensor]:
        self._sync_xla()
        return self.held.tensors(*kinds)

    def begin_step(self, checked: bool) -> None:
        self._own = None
        if checked and self._capture.audit:
            trained = self.held.trained()
            own = self._capture.take(trained, self.job.rank)
            self._sync_xla()
            self._own = replace(own, inputs_digest=b"".join(digests_of(list(tensors_in(self._inputs())))))
            self._capture.hook(nn.ModuleList(self.held.models), trained.values())  # any that were unfrozen since

    def own_gradients(self) -> OwnGradients | None:
        return self._own

    def why_not_reduced(self) -> str | None:
        if self.job.size == 1:
            return "there is one rank"
        return None if self.held.data_parallel else "the gradients are not averaged over all ranks"

    def _inputs(self) -> list[Any]:
        return [self._capture.inputs.get(module) for model in self.held.models for module in model.modules()]

    def nan_evidence(self) -> NanEvidence:
        if self._own is None:
            return NanEvidence()
        inputs = self._inputs()
        rows = next((len(tensor) for tensor in tensors_in(inputs) if tensor.dim()), 0)
        bad_gradients = [local.name for local in self._own.tensors if not is_finite(local.tensor)]
        return NanEvidence(bad_inputs=non_finite_rows(inputs, rows), bad_gradients=bad_gradients, audited=True)
