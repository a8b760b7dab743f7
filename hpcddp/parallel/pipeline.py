"""Pipeline parallelism on torch's GPipe and 1F1B schedules, with data-parallel replicas of the pipeline."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from hpcddp.parallel.base import Batch, Strategy, derive_seed
from hpcddp.parallel.blocks import chain, find_blocks, in_segments, preserved, recomputed
from hpcddp.parallel.buckets import FlatReducer
from hpcddp.parallel.build import copy_from_first, from_first, replace_values, to_meta
from hpcddp.parallel.packing import Parcel
from hpcddp.parallel.stages import cut_stages
from hpcddp.tensors.nested import call
from hpcddp.tensors.placement import LocalTensor, as_peers

_KEPT_SCHEDULES = 2  # each holds receive buffers for one set of shapes


class _Stage(nn.Module):
    def __init__(self, forward: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._forward = forward

    def forward(self, flat: Tensor) -> Tensor:
        return self._forward(flat)


class _ConnectedStage(PipelineStage):
    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """None: the group is connected already, and torch 2.9 would send 8 bytes into room for 4."""
        return []


class Pipeline(Strategy):
    """Rank r runs stage r % stages of replica r // stages. One rank runs all the stages itself."""

    sharded_gradients = True

    def split(self) -> None:
        stages = self.channel.together(lambda: cut_stages(self.model, self.plan))
        if self.job.size == 1:
            stages = [[layer for stage in stages for layer in stage]]
        self._depth = len(stages)
        self.data_rank, self._stage = divmod(self.job.rank, self._depth)
        self.reproducible = self._depth == 1
        self._layers = nn.ModuleList(stages[self._stage])
        self._find_holders(stages)
        self._receive_parts()
        self._make_groups()
        run: Callable[..., Any] = partial(chain, list(self._layers))
        if self.plan.activation_checkpointing:
            blocks = find_blocks(self._layers, by_size=False)
            for block in blocks:
                block.forward = recomputed(self.backend, block.forward, [block])
            run = run if blocks else in_segments(self.backend, list(self._layers))
        self.run_model = self.compiled(run)
        self.optimizer = self.build_optimizer()
        for group in self.optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if not parameter.is_meta]
        for parameter in [each for each in self.optimizer.state if each.is_meta]:
            del self.optimizer.state[parameter]
        self._parcels: dict[str, tuple[Parcel | None, Parcel | None]] = {}
        self._schedules: dict[tuple[str, ...], Any] = {}

    def _find_holders(self, stages: list[list[nn.Module]]) -> None:
        users: dict[int, set[int]] = {}
        for stage, layers in enumerate(stages):
            for layer in layers:
                for tensor in [*layer.parameters(), *layer.buffers()]:
                    users.setdefault(id(tensor), set()).add(stage)
        ranks: dict[frozenset[int], Sequence[int]] = {}
        self._holders: dict[str, Sequence[int]] = {}
        for name, tensor in [*self.model.named_parameters(), *self.model.named_buffers()]:
            used = frozenset(users.get(id(tensor), {0}))  # the first stage keeps what no layer uses
            if used not in ranks:
                ranks[used] = as_peers(rank for rank in self.everyone if rank % self._depth in used)
            self._holders[name] = ranks[used]

    def _receive_parts(self) -> None:
        copy_from_first(self.channel, list(self.model.buffers()))
        for name, parameter in self.model.named_parameters():
            self.job.progress.mark("sending each stage its weights")
            values = from_first(self.channel, to_meta(parameter))
            if self.job.rank in self._holders[name]:
                replace_values(parameter, values.to(self.backend.device))
                self.parameters[name] = parameter
        self._layers.to(self.backend.device)

    def _make_groups(self) -> None:
        """Every rank makes every group, in one order. A tied weight's group spans the stages that use it."""
        self._reducers = []
        for holders in dict.fromkeys(self._holders[name] for name in self.names.shapes):
            group = dist.new_group(list(holders)) if len(holders) > 1 else None
            if self.job.rank in holders:
                held = {name: each for name, each in self.parameters.items() if self._holders[name] == holders}
                self._reducers.append(FlatReducer(held, group))
        for replica in range(self.data_size if self._depth > 1 else 0):
            group = dist.new_group(list(range(replica * self._depth, (replica + 1) * self._depth)))
            if replica == self.data_rank:
                self._group = group
                # NCCL needs a group's first batched operation to involve all of its ranks.
                dist.all_reduce(torch.zeros(1, device=self.backend.device), group=group)

    def weights(self, name: str) -> LocalTensor:
        return LocalTensor("weights", name, self.parameters[name], self._holders[name])

    def buffer_pieces(self) -> list[LocalTensor]:
        held = [(name, each) for name, each in self.model.named_buffers() if self.job.rank in self._holders[name]]
        return [LocalTensor("buffers", name, each, self._holders[name]) for name, each in held]

    def reduce(self, totals: Tensor) -> None:
        self.backend.all_reduce([totals])
        used = self.used_anywhere([name for reducer in self._reducers for name in reducer.missing()])
        for reducer in self._reducers:
            reducer.reduce(self.scale(totals), used)

    def predict(self, inputs: Any) -> Any:
        return self._relay(inputs)[0]

    def _relay(self, inputs: Any) -> tuple[Any, Parcel | None, Parcel | None]:
        """A forward pass in which each stage tells the next what is coming. Gives the output on the last stage."""
        rank, taken = self.job.rank, None
        if self._stage == 0:
            value = call(self.run_model, inputs)
        else:
            taken = self.channel.receive(rank - 1)
            flat = torch.empty(taken.length, dtype=taken.dtype, device=self.backend.device)
            dist.recv(flat, rank - 1, self._group)
            value = self.run_model(taken.unpack(flat))
        if self._stage == self._depth - 1:
            return value, taken, None
        given = Parcel.of(value)
        self.channel.send(given, rank + 1)
        dist.send(given.pack(value, given.length), rank + 1, self._group)
        return None, taken, given

    def _measure(self, inputs: Any) -> str:
        """Learn what crosses this stage's borders for inputs of this shape. All stages see the same inputs."""
        key = repr(Parcel.of(inputs).slots)
        if key not in self._parcels:
            autocast = self.backend.autocast(self.plan.precision)
            with torch.no_grad(), preserved(self._layers.buffers()), self.backend.seeded(0), autocast:
                self._parcels[key] = self._relay(self.to_device(inputs))[1:]
        return key

    def run(self, batches: Sequence[Batch], first: int) -> None:
        if self._depth == 1:
            return super().run(batches, first)
        keys = tuple(self._measure(inputs) for inputs, _ in batches)
        schedule = self._schedules.pop(keys, None) or self._make_schedule(keys)
        self._schedules = {**dict(list(self._schedules.items())[1 - _KEPT_SCHEDULES :]), keys: schedule}
        self._queue = iter(enumerate(keys, first))
        self._given_length = max(given.length if given else 1 for _, given in map(self._parcels.__getitem__, keys))
        # The stages take their microbatches from `self.batches`; the schedule only counts them.
        tickets = torch.zeros(len(batches), device=self.backend.device)
        if self._stage == 0:
            schedule.step(tickets)
        else:
            schedule.step(target=tickets if self._stage == self._depth - 1 else None)

    def _make_schedule(self, keys: tuple[str, ...]) -> Any:
        def example(side: int) -> Tensor:
            parcels = [parcel for key in keys if (parcel := self._parcels[key][side])]
            dtype = parcels[0].dtype if parcels else torch.float32
            length = max((parcel.length for parcel in parcels), default=1)
            return torch.empty(length, dtype=dtype, device="meta", requires_grad=bool(parcels or side))

        stage = _ConnectedStage(
            _Stage(self._forward),
            self._stage,
            self._depth,
            self.backend.device,
            example(0),
            example(1),
            group=self._group,
        )
        one_for_one = self.plan.split.pipeline_schedule != "gpipe" and len(keys) >= self._depth
        kind = Schedule1F1B if one_for_one else ScheduleGPipe
        return kind(stage, len(keys), loss_fn=lambda loss, _: loss.sum(), scale_grads=False)

    def _forward(self, flat: Tensor) -> Tensor:
        index, key = next(self._queue)
        (inputs, target), (taken, given) = self.batches[index], self._parcels[key]
        seed = derive_seed(self.seed_of(index), self._stage)
        with self.backend.seeded(seed), self.backend.autocast(self.plan.precision):
            value = self.run_model(taken.unpack(flat)) if taken else call(self.run_model, self.to_device(inputs))
            if given is None:
                return self.add_loss(value, self.to_device(target), index).float().reshape(1)
        packed = given.pack(value, self._given_length)
        if packed.requires_grad:
            return packed
        # Behind frozen or integer layers there is no gradient, but the schedule sends one all the same.
        return packed + (flat[:0].sum() if taken else packed.new_zeros((), requires_grad=True))
