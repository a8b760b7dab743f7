"""Data parallelism with whole replicas: `ddp`, and `zero1`, which shards the optimizer's state."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hpcddp.parallel.base import Strategy
from hpcddp.parallel.blocks import checkpoint_activations
from hpcddp.parallel.buckets import FlatReducer
from hpcddp.parallel.build import attach_gradient_hooks, copy_from_first
from hpcddp.parallel.optimizers import copy_step_hooks, rebuilder
from hpcddp.tensors.nested import call
from hpcddp.tensors.placement import LocalTensor, state_tensors


class Replicated(Strategy):
    def split(self) -> None:
        self.place_replica()
        self._wrapper: DistributedDataParallel | None = None
        if self.backend.overlaps_reduction:
            renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            own_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
            # Looking for unused parameters also stops DDP from rebuilding its buckets after the first step, which
            # would give a resumed run another order of summation.
            self._wrapper = DistributedDataParallel(
                self.model,
                device_ids=[self.backend.device.index],
                init_sync=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
                **own_buffers,
            )
        else:
            self._reducer = FlatReducer(self.parameters, dist.group.WORLD if self.job.size > 1 else None)
        self.run_model = self.compiled(self.model if self._wrapper is None else self._wrapper)
        self.optimizer = self.build_optimizer()

    def place_replica(self) -> None:
        copy_from_first(self.channel, [*self.model.parameters(), *self.model.buffers()])
        move_keeping_ties(self.model, self.names.aliases, self.backend.device)
        self.parameters = dict(self.model.named_parameters())
        if self.plan.activation_checkpointing:
            checkpoint_activations(self.backend, self.model)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last or self._wrapper is None else self._wrapper.no_sync()

    def predict(self, inputs: Any) -> Any:
        return call(self.model, inputs)

    def reduce(self, totals: Tensor) -> None:
        self.backend.all_reduce([totals])
        if self._wrapper is not None:
            self.scale_gradients(self.scale(totals, self.data_size))  # the wrapper left the mean
            return
        self._reducer.reduce(self.scale(totals), self.used_anywhere(self._reducer.missing()))
        if issubclass(self.optimizer_class, torch.optim.SparseAdam):
            for parameter in self.parameters.values():
                parameter.grad = None if parameter.grad is None else parameter.grad.to_sparse(1)


def move_keeping_ties(model: torch.nn.Module, aliases: dict[str, list[str]], device: torch.device) -> None:
    """Moving to XLA makes a new parameter for each name, which would untie them and drop their hooks."""
    before = dict(model.named_parameters())
    model.to(device)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, old in before.items():
        if parameters[name] is not old:
            attach_gradient_hooks(old, parameters[name])
    for name, others in aliases.items():
        for other in others if name in parameters else ():
            owner, _, attribute = other.rpartition(".")
            setattr(model.get_submodule(owner), attribute, parameters[name])


class Zero(Replicated):
    def build_optimizer(self) -> Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        class OfAnyTypes(ZeroRedundancyOptimizer):
            def _verify_same_dense_param_type(self) -> None:
                """Only its optional buckets need one type. Without them it sends each parameter by itself."""

        whole = super().build_optimizer()
        groups = [dict(group) for group in whole.param_groups]
        sharded = OfAnyTypes(groups, rebuilder(whole), **whole.defaults)  # type: ignore[arg-type]
        copy_step_hooks(whole, sharded)
        self._local: Optimizer = sharded.optim
        owned = {id(each) for group in self._local.param_groups for each in group["params"]}
        self.optimized = {name for name in self.optimized if id(self.parameters[name]) in owned}
        return sharded

    def optimizer_state(self, name: str) -> dict[str, Any] | None:
        return self._local.state[self.parameters[name]] if name in self.optimized else None

    def optimizer_pieces(self, name: str) -> Iterator[LocalTensor]:
        return state_tensors(self.weights(name), self.optimizer_state(name) or {}, self.alone)
