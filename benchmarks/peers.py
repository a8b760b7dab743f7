"""What people use today, written by hand and configured well, with no checks and no logging.

Arguments: the block's length, the peer, the batch size per rank, the optimizer, the workload and its options.
"""

import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset, default_collate

from benchmarks.turns import Turn, pin
from hpcddp.workloads import loading


def plain_step(model, optimizer, loss, after_backward=lambda: None):
    def step(inputs, target):
        optimizer.zero_grad()
        loss(model(inputs), target).backward()
        after_backward()
        optimizer.step()

    return step


def wrapped(model):
    dist.init_process_group("gloo")
    return DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)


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

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in [*model.blocks, model]:
        fully_shard(unit, mesh=mesh)
    return plain_step(model, optimizer(model.parameters(), lr=0.001), workload.loss)


def pipeline(workload, model, optimizer):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    dist.init_process_group("gloo")
    rank, layers, tied = dist.get_rank(), workload.layers(model), model.head.logits.weight
    own = nn.Sequential(*(layers[len(layers) // 2 :] if rank else layers[: len(layers) // 2]))
    schedule = Schedule1F1B(PipelineStage(own, rank, 2, torch.device("cpu")), 2, loss_fn=workload.loss)
    optimizer = optimizer(own.parameters(), lr=0.001)

    def step(inputs, target):
        optimizer.zero_grad()
        schedule.step(target=target) if rank else schedule.step(inputs)
        dist.all_reduce(tied.grad)
        optimizer.step()

    return step


def accelerate(workload, model, optimizer):
    from accelerate import Accelerator, DistributedDataParallelKwargs

    settings = DistributedDataParallelKwargs(gradient_as_bucket_view=True, static_graph=True)
    accelerator = Accelerator(cpu=True, kwargs_handlers=[settings])
    model, optimizer = accelerator.prepare(model, optimizer(model.parameters(), lr=0.001))
    assert isinstance(model, DistributedDataParallel)

    def step(inputs, target):
        optimizer.zero_grad()
        accelerator.backward(workload.loss(model(inputs), target))
        optimizer.step()

    return step


def bare(workload, model, optimizer):
    """The step with no communication, plus one MPI_Allreduce of as many bytes as the gradients have."""
    from mpi4py import MPI

    flat = torch.zeros(sum(each.numel() for each in model.parameters())).numpy()
    optimizer = optimizer(model.parameters(), lr=0.001)
    return plain_step(model, optimizer, workload.loss, lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, flat))


def batches(dataset, size):
    while True:
        for rows in torch.randperm(len(dataset))[: len(dataset) // size * size].split(size):
            yield (
                dataset[rows]
                if isinstance(dataset, TensorDataset)
                else default_collate([dataset[i] for i in rows.tolist()])
            )


if __name__ == "__main__":
    from hpcddp.launch.launchers import detect

    block, peer, batch, kind, spec, *fields = sys.argv[1:]
    pin(detect(os.environ).rank)
    torch.manual_seed(0)
    workload, turn = loading.instantiate(loading.load_class(spec), fields, []), Turn()
    step = globals()[peer](workload, workload.model(), {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[kind])
    stream = batches(workload.dataset(), int(batch) * (2 if peer == "pipeline" else 1))
    while True:
        for inputs, target in itertools.islice(stream, int(block)):
            step(inputs, target)
        turn()
