"""Applying a tensor plan to one rank's model."""

import gc
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from hpcddp.backends.group import Group
from hpcddp.compat import plain_name
from hpcddp.mesh import as_peers
from hpcddp.parallel.copying import copy_model
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.tensor.layers import GradientSums, RandomStreams, split_layers
from hpcddp.parallel.tensor.plan import plan_tensors
from hpcddp.parallel.tensor.verify import verify_plan
from hpcddp.parallel.weights import replace_values
from hpcddp.tensors.dropout import has_dropout
from hpcddp.tensors.gradient_hooks import GradientHooks
from hpcddp.tensors.layout import Layout
from hpcddp.tensors.precision import ROUNDED

PlanFunction = Callable[[nn.Module], Mapping[str, str]]


class TensorSplit:
    """Every rank must make it and call its methods, in their order, on a model that is on the meta device."""

    def __init__(self, model: ParallelModel, patterns_of: PlanFunction | None) -> None:
        module, mesh, config = model.module, model.mesh, model.config
        self._model = model
        self._plan = model.channel.together(
            lambda: plan_tensors(module, mesh.tensor, None if patterns_of is None else patterns_of(module))
        )
        model.tensor_styles = {module.get_submodule(path): style for path, style in self._plan.styles.items()}
        self._outline = copy_model(module) if mesh.rank == 0 else None
        group, backend = self._group_of(mesh.tensor), model.backend
        drops = any(map(has_dropout, module.modules()))
        streams = RandomStreams(group.index, backend.reseed) if drops else None
        # Recomputation and the compilers decide for themselves what is kept.
        regathers = config.sequence_parallel and not (config.activation_checkpointing or config.compile or backend.lazy)
        summed = model.channel.together(
            lambda: split_layers(
                module, self._plan, group, config.sequence_parallel, backend.device, streams, regathers
            )
        )
        self._sums = GradientSums(self._plan, summed, self._group_of)
        self._hooks: GradientHooks

    def _group_of(self, size: int) -> Group:
        ranks = self._model.mesh.size
        return self._model.backend.group_among([range(first, first + size) for first in range(0, ranks, size)])

    def slice_weights(self) -> None:
        """Call once the stages are cut."""
        model, mesh = self._model, self._model.mesh
        index = mesh.index("tensor")
        for raw, cut in self._plan.cuts.items():
            name = plain_name(raw)
            if name not in model.parameters:
                continue
            parameter, copies = model.parameters[name], min(section.copies for section in cut.sections)
            holders = model.layouts[name].peers
            peers = as_peers(rank for rank in holders if mesh.at(rank).index("tensor") // copies == index // copies)
            model.layouts[name] = model.sliced[name] = Layout(peers, cut.shape, cut.spans(index))
            replace_values(parameter, torch.empty(cut.local_shape, dtype=parameter.dtype, device="meta"))

    def hook_gradients(self) -> None:
        """Call once the parameters are final, and before anything else watches their gradients."""
        model, raw_names = self._model, {plain_name(name): name for name in self._sums.names}
        partial = [(raw, model.parameters[name]) for name, raw in raw_names.items() if name in model.parameters]
        for _, parameter in partial:
            vars(parameter)[ROUNDED] = False  # or under fsdp the ranks' sum would be rounded
        # FSDP reduces in each backward pass, and a train_step may ask autograd for any gradient.
        if model.config.strategy != "fsdp" and not model.own_step:
            model.sum_parts, partial = self._sums.completed, []
        self._hooks = GradientHooks(model.root, partial, self._sums.complete, first=True)

    def complete_gradients(self) -> None:
        """Sums the tensor ranks' parts, once for all microbatches. An overlapped reduction has taken its own away."""
        model = self._model
        gradients = {name: weight.grad for name, weight in model.parameters.items() if weight.grad is not None}
        for name, total in model.sum_parts(gradients).items():
            model.parameters[name].grad = total

    def verify(self, inputs: Any) -> None:
        """Call with the first batch's inputs."""
        outline, self._outline, model = self._outline, None, self._model

        def compare() -> None:
            assert outline is not None
            with model.job.progress.long("verifying the tensor plan"):
                verify_plan(outline, self._plan, model.config.sequence_parallel, inputs)
            gc.collect()  # its copies hold each other through their hooks

        model.channel.on_root(compare)

    def begin_step(self) -> None:
        """Call before each step's first forward pass."""
        self._hooks.follow_unfrozen()
