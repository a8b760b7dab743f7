"""An engine as the checks see it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from hpcddp.checks.finite import NanEvidence
from hpcddp.checks.reduction.capture import GradientSum, totals_of
from hpcddp.checks.subject import OwnGradients, Subject, buffer_digests
from hpcddp.engine.engine import Engine
from hpcddp.engine.hooks import Hook
from hpcddp.mesh import as_peers
from hpcddp.parallel.frozen_weights import FrozenWeights
from hpcddp.storage.base_model import BaseModel
from hpcddp.tensors.digests import is_finite
from hpcddp.tensors.layout import Layout
from hpcddp.tensors.nested import batch_rows, non_finite_rows
from hpcddp.tensors.placement import LocalTensor


class GradientCapture(Hook):
    """Copies this rank's gradients before the engine reduces them, at each step while it is `armed`."""

    def __init__(self, engine: Engine) -> None:
        self.armed, self._passes = True, engine.passes
        self._engine, self._batch = engine, engine.batch
        self._sums: dict[str, GradientSum] = defaultdict(GradientSum)
        self._hooks = engine.hook_local_gradients(self._add)
        self._handle = engine.add_hook(self)

    def before_step(self) -> None:
        self._hooks.follow_unfrozen()

    @property
    def sums(self) -> dict[str, GradientSum]:
        """Of the engine's current batch. A step may have several, and several optimizers may step on one."""
        if self._batch is not self._engine.batch:
            self._batch = self._engine.batch
            for gradients in self._sums.values():
                gradients.clear()
        return self._sums

    def _add(self, name: str, gradient: Tensor) -> None:
        if self.armed and not self._passes.repeating:
            self.sums[name].add(self._engine.parallel.whole_gradient(name, gradient))

    def remove(self) -> None:
        """Take the hooks off."""
        self._hooks.remove()
        self._handle.remove()


class EngineSubject(Subject):
    def __init__(
        self,
        engine: Engine,
        audit: bool = False,
        samples: Callable[[int], list[int]] | None = None,
        base: BaseModel | None = None,
    ) -> None:
        """`samples(step)` gives the data set's indices behind this rank's batch, where they are known."""
        self.engine, self._samples = engine, samples
        parallel = self._parallel = engine.parallel
        self.job, self.names, self.device = parallel.job, parallel.index, parallel.backend.device
        self.data_ranks = [parallel.mesh.at(rank).data_rank for rank in range(parallel.mesh.size)]
        self.local_buffers = parallel.local_buffers
        self.initial_buffers = {}
        self._capture = GradientCapture(engine) if audit else None
        self._frozen = None if base is None else FrozenWeights(parallel, base)

    def note_buffers(self) -> None:
        """Call before the steps that are to be checked, to learn which buffers they move."""
        self.initial_buffers = buffer_digests(self.tensors("buffers"))

    @property
    def steps(self) -> int:
        return self.engine.steps

    def tensors(self, *kinds: str) -> list[LocalTensor]:
        return self.engine.tensors(*kinds)

    @contextmanager
    def final_state(self) -> Iterator[list[LocalTensor]]:
        with self.engine.final_weights():
            yield self.engine.tensors("weights", "buffers", "extra_state")

    def is_updated(self, name: str) -> bool:
        members = self.engine.update.members
        return super().is_updated(name) and (members is None or name in members)

    def base_model(self) -> BaseModel | None:
        return None if self._frozen is None else self._frozen.record()

    def begin_step(self, checked: bool) -> None:
        self._parallel.checked = checked
        if self._capture is not None:
            # On a lazy backend, capturing on some steps only would make two graphs.
            self._capture.armed = checked or self._parallel.backend.lazy

    def seconds_for_checks(self) -> float:
        return self.engine.update.sync.seconds_for_checks

    def which_update(self) -> str:
        """A sentence for a finding, where a step has several optimizers."""
        name = self.engine.batch.stepping
        return f" It showed after an update by the optimizer {name!r}." if name else ""

    def loss_is_bad(self, checked: bool) -> bool:
        # Where reading the loss is free, a NaN is caught at the step that made it.
        return (checked or self._parallel.backend.on_host) and not math.isfinite(self.engine.loss())

    def why_not_reduced(self) -> str | None:
        return "there is one data rank, so nothing is reduced" if self.engine.data_size == 1 else None

    def own_gradients(self) -> OwnGradients | None:
        if self._capture is None or not self._parallel.checked:
            return None
        batch, sums = self.engine.batch, self._capture.sums
        tensors, left_out = [], dict.fromkeys(batch.hooked, "a hook may change the gradient after its reduction")
        for name, total in totals_of(sums).items():
            layout = self._gradient_layout(name, tuple(total.shape))
            if layout is None:
                left_out[name] = "its place in the whole tensor is not known"
            else:
                tensors.append(LocalTensor("local_grads", name, total, layout))
        counts = self._parallel.mesh.index("tensor") == 0  # tensor ranks share their batch
        return OwnGradients(
            tensors,
            count=batch.local_totals.cpu().tolist()[1] if counts else 0.0,
            factor=float(batch.clip_factor),
            passes=len(batch.microbatches),
            seconds=sum(gradients.seconds for gradients in sums.values()),
            left_out=left_out,
        )

    def _gradient_layout(self, name: str, shape: tuple[int, ...]) -> Layout | None:
        """Where a gradient lies before the reduction, when only tensor parallelism has cut it."""
        tensor_ranks, sliced = self._parallel.mesh.ranks("tensor"), self._parallel.sliced.get(name)
        if sliced is not None:
            return replace(sliced, peers=as_peers(rank for rank in tensor_ranks if rank in sliced.peers))
        return Layout(tensor_ranks) if shape == self.names.shapes[name] else None

    def nan_evidence(self) -> NanEvidence:
        batch, own = self.engine.batch, self.own_gradients()
        rows, bad_inputs = 0, []
        for microbatch in batch.microbatches:
            size = batch_rows(*microbatch)
            bad_inputs += [rows + row for row in non_finite_rows(microbatch, size)]
            rows += size
        evidence = NanEvidence(
            bad_inputs=bad_inputs,
            bad_outputs=list(batch.bad_rows),
            bad_loss=not math.isfinite(batch.local_totals.cpu().tolist()[0]),
            bad_gradients=[local.name for local in own.tensors if not is_finite(local.tensor)] if own else [],
            audited=own is not None,
        )
        samples = self._samples(self.steps) if self._samples and rows else []
        if not samples:
            return evidence
        evidence.unit, evidence.batch = "sample", samples
        if len(samples) == rows:
            evidence.bad_inputs = [samples[row] for row in bad_inputs]
            evidence.bad_outputs = [samples[row] for row in batch.bad_rows]
        else:  # a collate function has made rows of something else
            evidence.bad_inputs = samples if bad_inputs else []
            evidence.bad_outputs = []
        return evidence

    def close(self) -> None:
        """Take the audit's hooks off the engine."""
        self._parallel.checked = False
        if self._capture is not None:
            self._capture.remove()
