"""The strategies for a lazy backend, on torch_xla's own engines. Each step is one graph with fixed shapes."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from hpcddp.errors import UsageError
from hpcddp.launch.logs import log
from hpcddp.parallel.base import Strategy
from hpcddp.parallel.blocks import checkpoint_activations, find_blocks, sharding_units
from hpcddp.parallel.build import copy_from_first, from_first, replace_values, to_meta
from hpcddp.parallel.ddp import Replicated
from hpcddp.parallel.optimizers import rebuilder
from hpcddp.tensors.placement import LocalTensor, state_tensors


def _row_shard(strategy: Strategy, kind: str, name: str, shard: Tensor) -> LocalTensor:
    """torch_xla pads the first dimension to a multiple of the world size and cuts it evenly."""
    shape, rank = strategy.names.shapes[name], strategy.job.rank
    return LocalTensor(
        kind, name, shard, strategy.alone, shape, (min(shape[0], rank * shard.shape[0]), *[0] * (len(shape) - 1))
    )


def _refuse_scalars(strategy: Strategy) -> None:
    if scalars := [name for name, shape in strategy.names.shapes.items() if not shape]:
        raise UsageError(
            f"{scalars[0]} is a scalar, which torch_xla cannot shard; give it the shape (1,), or use --strategy ddp."
        ).on_every_rank()


def _mend_batch_norm(model: nn.Module) -> None:
    """torch_xla 2.9 fails in the backward pass of a BatchNorm in eval mode, as in a frozen backbone or a probe step."""

    def forward(layer: Any, x: Tensor) -> Tensor:
        if layer.training or layer.running_mean is None or not torch.is_grad_enabled():
            return _BatchNorm.forward(layer, x)
        shape = (-1, *[1] * (x.dim() - 2))
        y = (x - layer.running_mean.view(shape)) * (layer.running_var + layer.eps).rsqrt().view(shape)
        y = y if layer.weight is None else y * layer.weight.view(shape)
        return (y if layer.bias is None else y + layer.bias.view(shape)).to(x.dtype)

    for module in model.modules():
        if type(module).forward is _BatchNorm.forward:
            module.forward = MethodType(forward, module)


class LazyReplicated(Replicated):
    """AWS does not support the DDP wrapper on XLA. One all-reduce carries the gradients and the totals."""

    def split(self) -> None:
        _mend_batch_norm(self.model)
        self.place_replica()
        self.run_model = self.model
        self.optimizer = self.build_optimizer()

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def fill_missing(self) -> list[Tensor]:
        """Every rank must put the same tensors into its collectives."""
        trainable = {name: each for name, each in self.parameters.items() if each.requires_grad}
        used = self.used_anywhere([name for name, each in trainable.items() if each.grad is None])
        for name, parameter in trainable.items():
            if name in used and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return [each.grad for each in trainable.values() if each.grad is not None]

    def reduce(self, totals: Tensor) -> None:
        self.backend.all_reduce([*self.fill_missing(), totals])
        # Backward leaves views. One that was changed in place would cost a graph of its own each time it is read.
        factor = self.scale(totals)
        for parameter in self.parameters.values():
            if parameter.grad is not None:
                parameter.grad = (parameter.grad * factor).to(parameter.dtype)


class _Rehearsed(Exception):
    pass


class LazyZero(LazyReplicated):
    """torch_xla's ZeRO reduces, updates and gathers in one call. Its own clipping knows only the 2-norm, so that is
    off, and a hook on the inner optimizer scales and clips the reduced shards."""

    sharded_gradients = True

    def build_optimizer(self) -> Optimizer:
        from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

        _refuse_scalars(self)
        whole = super().build_optimizer()
        groups = [dict(group) for group in whole.param_groups]
        logging.disable(logging.WARNING)  # it warns that master weights are not saved; they equal the fp32 weights
        try:
            sharded = ZeroRedundancyOptimizer(
                groups, rebuilder(whole), grad_clipping=False, pin_layout=False, **whole.defaults
            )
        finally:
            logging.disable(logging.NOTSET)
        self._local: Optimizer = sharded.base_optimizer
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        self._shards: dict[str, Tensor] = {
            names[id(parameter)]: shard
            for outer, inner in zip(sharded.param_groups, self._local.param_groups)
            for parameter, shard in zip(outer["params"], inner["params"])
        }
        self._gradients: dict[str, Tensor] = {}
        self._rehearsing = self._unscaled = False
        self._local.register_step_pre_hook(lambda *_: self._reduced())
        return sharded

    def _reduced(self) -> None:
        if not self._unscaled:  # a subclass's call of super().step() runs the hooks again
            return
        self._unscaled = False
        self._gradients = {name: shard.grad for name, shard in self._shards.items() if shard.grad is not None}
        self.scale_gradients(self.scale(self.totals, self.data_size))  # it left the mean
        if self._rehearsing:
            raise _Rehearsed
        self.finish_gradients()

    def update(self) -> None:
        self.fill_missing()
        self.backend.all_reduce([self.totals])
        self._unscaled = True
        self.optimizer.step()
        for parameter in self.parameters.values():
            parameter.grad = None  # unreduced, and not worth an output of the graph

    def reduce(self, totals: Tensor) -> None:
        self._rehearsing = True
        try:
            self.update()
        except _Rehearsed:
            self._local.zero_grad()
        finally:
            self._rehearsing = False

    def gradient_pieces(self) -> list[LocalTensor]:
        return [_row_shard(self, "grads", name, gradient) for name, gradient in self._gradients.items()]

    def optimizer_state(self, name: str) -> dict[str, Any] | None:
        return self._local.state[self._shards[name]] if name in self._shards else None

    def optimizer_pieces(self, name: str) -> Iterator[LocalTensor]:
        if name in self._shards:
            yield from state_tensors(
                _row_shard(self, "weights", name, self._shards[name]), self._local.state[self._shards[name]]
            )

    def state_template(self, name: str) -> Tensor:
        return self._shards[name]

    def weights_loaded(self) -> None:
        for name, shard in self._shards.items():
            piece = _row_shard(self, "weights", name, shard)
            piece.assign(self.weights(name).host()[piece.box])


class LazySharded(Strategy):
    sharded_gradients = True

    def split(self) -> None:
        from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

        log.warning("fsdp on the xla backend is experimental: AWS lists it as unsupported. Verify with --reference 1.")
        _refuse_scalars(self)
        model = self.model
        if odd := [(name, each.dtype) for name, each in model.named_parameters() if each.dtype != torch.float32]:
            raise UsageError(
                f"{odd[0][0]} is {odd[0][1]}, and torch_xla's FSDP takes only float32 weights; keep them so and use "
                "--precision bf16, or use --strategy zero1."
            ).on_every_rank()
        _mend_batch_norm(model)
        # A block is recomputed inside its wrapper. Segments of a plain sequence must call the wrapped layers.
        has_blocks = bool(find_blocks(model, by_size=False))
        if self.plan.activation_checkpointing and has_blocks:
            checkpoint_activations(self.backend, model)
        copy_from_first(self.channel, list(model.buffers()))
        # The wrapper renames parameters, so the optimizer's groups are noted first.
        self.parameters = dict(model.named_parameters())
        whole = self.build_optimizer()
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        groups = [{**group, "params": [names[id(each)] for each in group["params"]]} for group in whole.param_groups]
        shards: dict[str, Tensor] = {}

        def wrap(unit: nn.Module) -> nn.Module:
            own = [parameter for parameter in unit.parameters() if id(parameter) in names]
            for parameter in own:  # one unit at a time is whole on a device
                self.job.progress.mark("sending each rank its shard")
                replace_values(parameter, from_first(self.channel, to_meta(parameter)))
            order = [names[id(parameter)] for parameter in own]
            if not isinstance(unit.forward, MethodType):  # recomputation has replaced it, and the wrapper wants one
                unit.forward = MethodType(lambda _, *args, _run=unit.forward, **kwargs: _run(*args, **kwargs), unit)
            # A root that kept its whole weights after an evaluation would change the next step's graph, and would
            # miss a checkpoint that is loaded in between.
            wrapped = XlaFullyShardedDataParallel(
                unit, shard_param_on_dim_0=True, pin_layout_in_collective_ops=False, disable_reshard_on_root=False
            )
            shards.update(zip(order, wrapped.sharded_params, strict=True))
            for parameter in own:  # or every rank would end up with the whole model in host memory
                to_meta(parameter)
            return wrapped

        units = sharding_units(model)
        for path, module in list(model.named_modules()):
            if module in units:
                model.set_submodule(path, wrap(module))
        if self.plan.activation_checkpointing and not has_blocks:
            checkpoint_activations(self.backend, model)
        self.run_model = wrap(model)
        self.parameters = {name: shards[name] for name in self.names.shapes}
        self.optimizer = rebuilder(whole)(
            [{**group, "params": [shards[each] for each in group["params"]]} for group in groups]
        )

    def weights(self, name: str) -> LocalTensor:
        return _row_shard(self, "weights", name, self.parameters[name])

    def reduce(self, totals: Tensor) -> None:
        self.backend.all_reduce([totals])
        self.scale_gradients(self.scale(totals, self.data_size))  # the wrapper left the mean
