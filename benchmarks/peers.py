"""What people use today, written by hand and configured well, with no checks and no logging.

A race's arguments: the peer, the global batch size, the optimizer, the workload and its options. Each step has the
samples that hpcddp's has, and gives its loss.
"""

import os

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset, default_collate

from benchmarks.turns import Turn, pin
from hpcddp.config.options import Options
from hpcddp.data.batches import seed_generators
from hpcddp.data.order import samples_at
from hpcddp.workloads import loading


def plain_step(model, optimizer, loss):
    def step(inputs, target):
        optimizer.zero_grad()
        value = loss(model(inputs), target)
        value.backward()
        optimizer.step()
        return value

    return step


def wrapped(model):
    """Smaller buckets than the default 25 MiB start sooner, which pays on a slow link."""
    megabytes = int(os.environ.get("BENCHMARK_BUCKET_MB", 25))
    return DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True, bucket_cap_mb=megabytes)


def ddp(workload, model, optimizer):
    return plain_step(wrapped(model), optimizer(model.parameters(), lr=0.001), workload.loss)


def zero1(workload, model, optimizer):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = wrapped(model)
    sharded = ZeroRedundancyOptimizer(model.parameters(), optimizer, parameters_as_bucket_view=True, lr=0.001)
    return plain_step(model, sharded, workload.loss)


def fsdp(workload, model, optimizer):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in [*model.blocks, model]:
        fully_shard(unit, mesh=mesh)
    return plain_step(model, optimizer(model.parameters(), lr=0.001), workload.loss)


def pipeline(workload, model, optimizer):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, layers, tied = dist.get_rank(), workload.layers(model), model.head.logits.weight
    own = nn.Sequential(*(layers[len(layers) // 2 :] if rank else layers[: len(layers) // 2]))
    schedule = Schedule1F1B(PipelineStage(own, rank, 2, torch.device("cpu")), 2, loss_fn=workload.loss)
    optimizer = optimizer(own.parameters(), lr=0.001)

    def step(inputs, target):
        optimizer.zero_grad()
        losses = []
        schedule.step(target=target, losses=losses) if rank else schedule.step(inputs)
        dist.all_reduce(tied.grad)
        optimizer.step()
        return sum(losses) / 2 if rank else None

    return step


def accelerate(workload, model, optimizer):
    from accelerate import Accelerator, DistributedDataParallelKwargs

    settings = DistributedDataParallelKwargs(gradient_as_bucket_view=True, static_graph=True)
    accelerator = Accelerator(cpu=True, kwargs_handlers=[settings])
    model, optimizer = accelerator.prepare(model, optimizer(model.parameters(), lr=0.001))
    assert isinstance(model, DistributedDataParallel)

    def step(inputs, target):
        optimizer.zero_grad()
        value = workload.loss(model(inputs), target)
        accelerator.backward(value)
        optimizer.step()
        return value

    return step


def dtensor(workload, model, optimizer):
    """For `Blocks`. The attention's input becomes a DTensor once, so that backward sums its gradient only once."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, parallel

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model:
        plan = {"attention": parallel.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate())}
        plan |= {name: parallel.ColwiseParallel() for name in workload.columns}
        parallel.parallelize_module(block, mesh, plan | {name: parallel.RowwiseParallel() for name in workload.rows})
    return plain_step(model, optimizer(model.parameters(), lr=0.001), workload.loss)


def load(dataset, rows):
    if isinstance(dataset, TensorDataset):
        return [tensor.index_select(0, rows) for tensor in dataset.tensors]
    return default_collate([dataset[row] for row in rows.tolist()])


def train(turn, arguments, block, blocks):
    peer, batch, kind, spec, *fields = arguments
    workload, seed = loading.instantiate(loading.load_class(spec), fields, []), Options().seed
    seed_generators(seed, "dataset")
    dataset = workload.dataset()
    order = samples_at(np.arange(blocks * block * int(batch)), seed, len(dataset))
    order = torch.from_numpy(order).view(blocks, block, -1)
    if peer not in ("pipeline", "dtensor"):
        order = order.chunk(dist.get_world_size(), 2)[dist.get_rank()]
    torch.manual_seed(seed)
    step = globals()[peer](workload, workload.model(), {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[kind])
    for steps in order:
        for rows in steps:
            loss = step(*load(dataset, rows))
        turn(lambda loss=loss: {"loss": None if loss is None else loss.item()})


if __name__ == "__main__":
    pin(int(os.environ["RANK"]))
    dist.init_process_group("gloo")
    turn = Turn()
    for race in turn.races():
        train(turn, *race)
