"""One training step, written once. A strategy supplies what differs: the forward pass and the reduction."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcddp.errors import UsageError
from hpcddp.parallel.build import make_optimizer
from hpcddp.parallel.plan import Plan
from hpcddp.tensors.nested import batch_rows, call, map_leaves, non_finite_rows, tensors_in
from hpcddp.tensors.placement import (
    GradientHooks,
    LocalTensor,
    ModelIndex,
    local_part,
    plain_name,
    settings_tensor,
    state_tensors,
)
from hpcddp.world import World

Batch = tuple[Any, Any]


def derive_seed(*parts: object) -> int:
    """A seed for one purpose. It has 32 bits, which is all that torch's CPU generator reads."""
    return xxhash.xxh32_intdigest(repr(parts).encode())


def loss_sum_and_count(value: Any, rows: int) -> tuple[Tensor, Tensor | float]:
    """What a loss function returned, as a sum and the count that it is to be divided by."""
    total, count = value if isinstance(value, tuple | list) and len(value) == 2 else (value, None)
    if not isinstance(total, Tensor) or total.numel() != 1:
        found = f"a tensor of shape {tuple(total.shape)}" if isinstance(total, Tensor) else f"a {type(total).__name__}"
        raise UsageError(f"the loss is {found}; return one number as a tensor: the batch's mean, or (sum, count).")
    total = total.reshape(()).to(torch.promote_types(total.dtype, torch.float32))
    return (total * rows, rows) if count is None else (total, count.detach() if isinstance(count, Tensor) else count)


class Strategy:
    """Backward runs on each rank's summed loss; the sum over ranks is divided by the global count at the step.
    That is the true gradient of the global batch, however unequal the ranks and microbatches are."""

    optimizer: Optimizer
    run_model: Callable[..., Any]
    sharded_gradients = False  # no rank holds all of them
    reproducible = True  # the CPU reference can draw the same random numbers

    def __init__(self, world: World, model: nn.Module, plan: Plan) -> None:
        self.job, self.backend, self.channel = world.job, world.backend, world.job.channel
        self.model, self.plan = model, plan
        self.names = ModelIndex.of(model)
        self.everyone, self.alone = range(world.size), range(world.rank, world.rank + 1)
        self.data_rank, self.data_size = world.rank, plan.split.data_size
        self.seed: int = self.channel.broadcast(torch.initial_seed())
        self.steps = 0
        self.parameters: dict[str, Tensor] = {}  # those that this rank holds all or part of
        self.split()
        self.base_lrs = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.local_buffers = set(self.names.statistics)
        self.on_gradients: list[Callable[[], None]] = []  # called once the step's gradients are final
        self.on_step: list[Callable[[], None]] = []
        self.on_begin: list[Callable[[], None]] = []
        self.compute_seconds = 0.0
        self.batches: list[Batch] = []  # of the current or last step
        self.bad_rows: list[int] = []  # of those batches, where the output was not finite
        self.local_totals = self.totals = torch.zeros(2)  # the summed loss and its count
        self.norm: Tensor | None = None
        self.clip_factor: Tensor | float = 1.0
        self._losses: list[tuple[Tensor, Tensor | float]] = []
        self.ignored: list[str] = []  # patterns that a watch was told to leave alone
        self._accumulating = False
        self.backend.end_step()

    # What a strategy supplies.

    def split(self) -> None:
        """Place the model, and set `parameters`, `run_model` and `optimizer`."""
        raise NotImplementedError

    def reduce(self, totals: Tensor) -> None:
        """Sum `totals` over all ranks in place, and leave each gradient as the sum over ranks divided by the count."""
        raise NotImplementedError

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """The context of one microbatch's forward and backward."""
        return nullcontext()

    def weights(self, name: str) -> LocalTensor:
        return LocalTensor("weights", name, self.parameters[name], self.everyone)

    def gradient_pieces(self) -> list[LocalTensor]:
        held = self.parameters.items()
        return [
            self.weights(name).like("grads", name, local_part(each.grad))
            for name, each in held
            if each.grad is not None
        ]

    def optimizer_state(self, name: str) -> dict[str, Any] | None:
        """The live state of a parameter, or None if another rank or no optimizer updates it."""
        return self.optimizer.state[self.parameters[name]] if name in self.optimized else None

    def optimizer_pieces(self, name: str) -> Iterator[LocalTensor]:
        return state_tensors(self.weights(name), self.optimizer_state(name) or {})

    def state_template(self, name: str) -> Tensor:
        """A tensor that is laid out as the parameter's optimizer state is."""
        return self.parameters[name]

    def buffer_pieces(self) -> list[LocalTensor]:
        return [
            LocalTensor("buffers", plain_name(name), each, self.everyone) for name, each in self.model.named_buffers()
        ]

    def hook_gradients(self, seen: Callable[[str, Tensor, Tensor], None]) -> GradientHooks:
        return GradientHooks(self.model, self.parameters.items(), seen)

    def predict(self, inputs: Any) -> Any:
        """The model's output without gradients, or None on a rank that does not compute it."""
        return call(self.run_model, inputs)

    def weights_loaded(self) -> None:
        """The weights were assigned from outside the optimizer."""

    def run(self, batches: Sequence[Batch], first: int) -> None:
        """Forward and backward over microbatches, the first of which has that number within the step."""
        for index, (inputs, target) in enumerate(batches):
            with self.accumulating(index == len(batches) - 1), self.backend.seeded(self.seed_of(first + index)):
                inputs, target = self.to_device((inputs, target))
                with self.backend.autocast(self.plan.precision):
                    total = self.add_loss(call(self.run_model, inputs), target, first + index)
                total.backward()

    def update(self) -> None:
        self.reduce(self.totals)
        self.finish_gradients()
        self.optimizer.step()

    # The step.

    def build_optimizer(self) -> Optimizer:
        optimizer = make_optimizer(self.plan, self.model)
        self.optimizer_class = type(optimizer)
        members = {id(each) for group in optimizer.param_groups for each in group["params"]}
        self.optimized = {name for name, parameter in self.parameters.items() if id(parameter) in members}
        return optimizer

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.backend.compile(function) if self.plan.compile else function

    def seed_of(self, microbatch: int, data_rank: int | None = None, step: int | None = None) -> int:
        """Seeding every microbatch afresh makes a resumed run exact without any device's generator state."""
        return derive_seed(
            self.seed, step or self.steps + 1, self.data_rank if data_rank is None else data_rank, microbatch
        )

    def to_device(self, value: Any) -> Any:
        if self.backend.on_host:
            return value
        return map_leaves(lambda tensor: tensor.to(self.backend.device, non_blocking=True), value)

    def accumulate(self, batches: Sequence[Batch]) -> None:
        began = time.perf_counter()
        if not self._accumulating:
            self._begin()
        self.job.progress.mark("forward and backward", self.steps + 1)
        first = len(self.batches)
        self.batches += batches
        try:
            self.run(batches, first)
        except RuntimeError as error:
            self.explain(error, batches)
            raise
        self.compute_seconds += time.perf_counter() - began

    def explain(self, error: RuntimeError, batches: Sequence[Batch]) -> None:
        """Raise a UsageError if a known mistake is behind this failure of a forward or backward pass."""
        # NumPy's default type is the usual first mistake with a data set of one's own.
        doubles = any(each.dtype == torch.float64 for each in tensors_in(batches))
        singles = all(each.dtype != torch.float64 for each in self.parameters.values())
        if doubles and singles and "double" in str(error).lower():
            raise UsageError(
                f"the batch holds float64 and the model does not ({error}); convert the data with .float() or "
                ".astype('float32')."
            ) from error

    @property
    def mid_step(self) -> bool:
        """There are gradients that no step has reduced yet."""
        return self._accumulating

    def _begin(self) -> None:
        self._accumulating = True
        self.batches, self.bad_rows, self._losses = [], [], []
        self.norm, self.clip_factor = None, 1.0
        for parameter in self.parameters.values():
            parameter.grad = None
        for callback in self.on_begin:
            callback()

    def add_loss(self, output: Any, target: Any, microbatch: int) -> Tensor:
        rows = batch_rows(*self.batches[microbatch])
        total, count = loss_sum_and_count(self.plan.loss(output, target), rows)
        if not total.requires_grad:
            raise UsageError(
                "the loss does not depend on any trainable parameter; look for a detach(), an .item() or a "
                "torch.no_grad() between the model's output and the loss."
            )
        self._losses.append((total.detach(), count))
        if self.backend.on_host and not math.isfinite(total.item()):
            before = sum(batch_rows(*batch) for batch in self.batches[:microbatch])
            self.bad_rows += [before + row for row in non_finite_rows(output, rows)]
        return total

    def _sum_losses(self) -> Tensor:
        if self.backend.on_host:
            sums = [sum(total.item() for total, _ in self._losses), sum(float(count) for _, count in self._losses)]
            return torch.from_numpy(np.array(sums, np.float64))
        totals = torch.zeros(2, device=self.backend.device)
        for total, count in self._losses:
            count = torch.as_tensor(count, dtype=torch.float32).to(self.backend.device, non_blocking=True)
            totals += torch.stack([total.float(), count.reshape(())])
        return totals

    def close_batch(self) -> None:
        """End the accumulation, leaving `totals` ready to be reduced."""
        if not self._accumulating:
            raise UsageError("step() has no gradients to apply; call forward_backward() first.")
        self._accumulating = False
        self.local_totals = self._sum_losses()
        self.totals, self._losses = self.local_totals.clone(), []
        self.job.progress.mark("reducing gradients")

    def step(self) -> None:
        self.close_batch()
        if self.plan.schedule is not None:
            factor = self.plan.schedule(self.steps + 1)
            for group, peak in zip(self.optimizer.param_groups, self.base_lrs):
                group["lr"] = peak * factor
        self.update()
        self.backend.end_step()
        if self.backend.lazy:
            self._announce_gradients()
        self.steps += 1
        for callback in self.on_step:
            callback()

    def rehearse(self) -> None:
        """Reduce and clip as a step would, but update nothing."""
        self.close_batch()
        self.reduce(self.totals)
        self._clip()
        self.backend.end_step()

    def scale(self, totals: Tensor, times: float = 1.0) -> Tensor | float:
        """One over the global count. A batch with nothing to count has zero gradients, and keeps them."""
        if self.backend.on_host:
            return times / (totals[1].item() or 1)
        return times / torch.where(totals[1] > 0, totals[1], 1.0)

    def scale_gradients(self, factor: Tensor | float) -> None:
        for piece in self.gradient_pieces():
            piece.tensor.mul_(factor)

    def used_anywhere(self, missing: Sequence[str]) -> set[str]:
        """Of the trainable parameters, those that got a gradient on some rank. `missing` got none here.

        One that no rank used keeps a gradient of None, so the optimizer skips it as it would in one process.
        """
        trainable = [name for name in self.names.shapes if name not in self.names.frozen]
        if not self.channel.any(bool(missing)):
            return set(trainable)
        absent = set(missing)
        here = np.array([name in self.parameters and name not in absent for name in trainable], np.int64)
        return {name for name, users in zip(trainable, self.channel.sum(here)) if users}

    def finish_gradients(self) -> None:
        self._clip()
        self.job.progress.mark("optimizer step")
        if not self.backend.lazy:
            self._announce_gradients()  # an optimizer may change them in place

    def _announce_gradients(self) -> None:
        for callback in self.on_gradients:
            callback()

    def _clip(self) -> None:
        # On a lazy backend, a norm computed only on logged steps would be a second graph.
        if self.plan.clip_norm is not None or self.backend.lazy:
            self.norm = self.global_norm()
        if self.plan.clip_norm is not None and self.norm is not None:
            self.clip_factor = (self.plan.clip_norm / (self.norm + 1e-6)).clamp(max=1.0)
            if not self.backend.on_host or self.clip_factor.item() != 1:
                self.scale_gradients(self.clip_factor)

    def global_norm(self) -> Tensor:
        """The norm of the whole model's gradient, counting each element once. Every rank gets the same bits."""
        order = self.plan.clip_norm_type
        dtype = torch.float64 if self.backend.on_host else torch.float32
        norms = [torch.zeros((), dtype=dtype, device=self.backend.device)]
        for piece in self.gradient_pieces():
            values = piece.tensor.coalesce().values() if piece.tensor.is_sparse else piece.tensor
            if values.numel():
                norm = torch.linalg.vector_norm(values, order, dtype=torch.promote_types(values.dtype, torch.float32))
                counts = not self.sharded_gradients or piece.peers[0] == self.job.rank
                norms.append(norm.to(dtype) if counts else norms[0])
        stacked = torch.stack(norms)
        total = (stacked.max() if order == math.inf else stacked.pow(order).sum()).reshape(1)
        if self.sharded_gradients:
            self.backend.all_reduce([total], "max" if order == math.inf else "sum")
        return total[0] if order == math.inf else total[0].pow(1 / order)

    def pieces(self, gradients: bool = True) -> list[LocalTensor]:
        """Everything that this rank holds."""
        found = [self.weights(name) for name in self.parameters]
        found += self.gradient_pieces() if gradients else []
        for piece in self.buffer_pieces():
            piece.local = piece.name in self.local_buffers
            found.append(piece)
        for name in self.parameters:
            found += self.optimizer_pieces(name)
        return [*found, settings_tensor(self.optimizer, self.everyone)]
