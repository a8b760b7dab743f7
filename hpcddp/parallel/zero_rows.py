"""ZeRO-1 with the same shapes on every rank, as XLA needs: each data rank updates some rows of every parameter."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from hpcddp.compat import mark_stepped, step_hooks
from hpcddp.errors import UsageError
from hpcddp.mesh import as_peers
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.optimizer import RankOptimizer, rebuilder
from hpcddp.parallel.optimizer_scope import refuse_unless_elementwise
from hpcddp.parallel.replicate import TracedAllReduce
from hpcddp.parallel.zero import copy_settings
from hpcddp.tensors.placement import LocalTensor

REDUCED_AT_ONCE = 2 << 30  # bytes of gradients; a graph holds all its inputs beside its results


def refuse_scalars(model: ParallelModel) -> None:
    """They have no rows."""
    strategy = model.config.strategy
    if scalars := [name for name, shape in model.index.shapes.items() if not shape]:
        raise UsageError(
            f"{scalars[0]} is a scalar, which {strategy} on XLA cannot shard; give it the shape (1,), or use "
            "--strategy ddp."
        ).on_every_rank()


def check_row_sharding(model: ParallelModel, built: Optimizer) -> None:
    """Refuse what cannot work on an optimizer's own copies of some rows."""
    refuse_scalars(model)
    strategy = model.config.strategy
    if any(step_hooks(built)) or hasattr(built, "eval"):
        raise UsageError(
            f"the optimizer has a step hook or an eval() method, which would miss the weights: {strategy} on XLA "
            "updates shards of its own. Do a hook's work in the step() of a subclass, or use --strategy ddp."
        ).on_every_rank()
    if model.mesh.data_size > 1:
        refuse_unless_elementwise(built)


class RowReduceScatter(TracedAllReduce):
    """Leaves each rank its rows of the gradients, on fp32 shards of the weights."""

    whole_gradients = False

    def __init__(self, model: ParallelModel) -> None:
        super().__init__(model)
        refuse_scalars(model)
        mesh, rows = model.mesh, self.group.size
        self.shards: dict[str, LocalTensor] = {}
        for name, parameter in model.parameters.items():
            if parameter.requires_grad:
                layout = model.layouts[name]
                peers = as_peers(rank for rank in layout.peers if mesh.at(rank).data_rank == mesh.data_rank)
                empty = torch.zeros(-(-len(parameter) // rows), *parameter.shape[1:], dtype=model.precision.stored)
                self.shards[name] = LocalTensor(
                    "weights",
                    name,
                    nn.Parameter(empty.to(parameter.device)),
                    layout.rows(parameter.shape, self.group.index, rows, peers),
                )

    def reduce(self, divisor: Tensor | float) -> None:
        gradients = self.local_gradients()
        if unfrozen := gradients.keys() - self.shards.keys():
            raise UsageError(
                f"{min(unfrozen)} was unfrozen after the model was split, and zero1 on XLA has no shard of it; "
                "unfreeze it in model(), or use --strategy ddp."
            ).on_every_rank()
        factor = 1 / divisor
        while gradients:
            sizes = itertools.accumulate(value.nbytes for value in gradients.values())
            names = list(gradients)[: max(1, sum(size <= REDUCED_AT_ONCE for size in sizes))]
            self._reduce({name: gradients.pop(name) for name in names}, factor)
            if gradients:
                self.model.backend.end_step()

    def _reduce(self, gradients: dict[str, Tensor], factor: Tensor | float) -> None:
        padded = [
            _pad_rows(value, self.group.size * len(self.shards[name].tensor)) for name, value in gradients.items()
        ]
        for name, reduced in zip(gradients, self.group.reduce_scatter(padded)):
            shard = self.shards[name].tensor
            shard.grad = reduced.to(shard.dtype) * factor
            self.model.parameters[name].grad = None  # unreduced, and not worth an output of the graph

    def discard(self) -> None:
        for shard in self.shards.values():
            shard.tensor.grad = None

    def gradients(self) -> list[LocalTensor]:
        shards = self.shards.values()
        return [shard.like("grads", shard.name, shard.tensor.grad) for shard in shards if shard.tensor.grad is not None]


def _pad_rows(tensor: Tensor, rows: int) -> Tensor:
    return tensor if len(tensor) == rows else F.pad(tensor, [0, 0] * (tensor.dim() - 1) + [0, rows - len(tensor)])


class RowShardedOptimizer(RankOptimizer):
    """A second optimizer like the user's steps the shards, which are then gathered into the weights."""

    def __init__(self, model: ParallelModel, built: Optimizer, sync: RowReduceScatter) -> None:
        super().__init__(model, built)
        check_row_sharding(model, built)
        self._group = sync.group
        members = [[name for name in names if name in sync.shards] for names in self.group_members()]
        self._shards = {name: sync.shards[name] for names in members for name in names}
        self.local = rebuilder(built)([{"params": [sync.shards[name].tensor for name in names]} for names in members])
        mark_stepped(built)
        self.weights_loaded()

    def targets(self) -> dict[str, Tensor]:
        return {name: shard.tensor for name, shard in self._shards.items()}

    def target(self, name: str) -> LocalTensor:
        return self._shards[name]

    def step(self) -> None:
        if self.model.edits_weights:
            self._take_edits()
        copy_settings(self.built, self.local)
        self.local.step()
        copy_settings(self.local, self.built)
        parameters = self.model.parameters
        with torch.no_grad():
            updated = {name: shard for name, shard in self.targets().items() if shard.grad is not None}
            gathered = self._group.all_gather([shard.to(parameters[name].dtype) for name, shard in updated.items()])
            for name, whole in zip(updated, gathered):
                parameters[name].copy_(whole[: len(parameters[name])])

    @torch.no_grad()
    def _take_edits(self) -> None:
        """What the user's code has written to a weight, as by clamping it, must reach the shard."""
        for name, shard in self.targets().items():
            weight = self.model.parameters[name]
            own = self._group.own_chunk(_pad_rows(weight, self._group.size * len(shard)), 0)
            shard.copy_(torch.where(own == shard.to(weight.dtype), shard, own.to(shard.dtype)))

    def weights_loaded(self) -> None:
        self.model.backend.end_step()
        for name, shard in self._shards.items():
            rows = len(shard.tensor)
            own = self.model.parameters[name].detach().cpu()[self._group.index * rows :][:rows]
            shard.assign(own.to(shard.tensor.dtype))
