"""Correct training scripts that look suspicious. The argument names which to run."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.swa_utils import AveragedModel

from tests.faults.common import Net, batches, rank, run_named, sgd, sharded, train

STEPS = 45


def fit(*layers, **ddp):
    model = DDP(nn.Sequential(*layers), **ddp)
    train(model, sgd(model.parameters()), batches(STEPS))


def batch_norm():
    """BatchNorm"""
    fit(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 4))


def dropout():
    """Dropout, seeded by rank"""
    torch.manual_seed(rank())
    fit(nn.Linear(8, 16), nn.Dropout(0.5), nn.Linear(16, 4))


def tied_and_frozen_weights():
    """Tied and frozen weights"""
    first, second, frozen = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4).requires_grad_(False)
    second.weight = first.weight
    fit(first, nn.Tanh(), second, frozen)


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))
        self.register_buffer("mask", torch.full((2, 2), float("-inf")))

    def forward(self, x):
        self.largest = torch.maximum(self.largest, x.detach().max())
        return x


def own_statistics_and_an_infinite_mask():
    """A module's own running statistics, and an infinite mask"""
    fit(nn.Linear(8, 4), Tracker(), broadcast_buffers=False)


def bf16_autocast():
    """bf16 autocast"""
    model = DDP(Net())
    train(torch.autocast("cpu", torch.bfloat16)(lambda x: model(x).float()), sgd(model.parameters()), batches(STEPS))


def bf16_weights():
    """bf16 weights whose updates are large enough"""
    model = DDP(Net().bfloat16())
    train(lambda x: model(x.bfloat16()).float(), sgd(model.parameters()), batches(STEPS))


def compressed_reduction():
    """An fp16 communication hook"""
    model = DDP(Net())
    model.register_comm_hook(None, fp16_compress_hook)
    train(model, sgd(model.parameters()), batches(STEPS))


def accumulation():
    """Accumulation with `no_sync`"""
    model = DDP(Net(), gradient_as_bucket_view=True)
    optimizer = sgd(model.parameters())
    for step, x, y in batches(3 * STEPS):
        with model.no_sync() if step % 3 else contextlib.nullcontext():
            F.mse_loss(model(x), y).backward()
        if step % 3 == 0:
            for parameter in model.parameters():
                parameter.grad /= 3  # also the world size
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def clipping_by_norm_and_value():
    """Clipping by norm and by value"""
    model = DDP(Net())
    clips = [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_]
    train(model, sgd(model.parameters()), batches(STEPS), lambda step: clips[step % 2](model.parameters(), 0.1))


def skipped_steps():
    """A gradient scaler that skips steps"""
    model = DDP(Net())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    scaler = torch.amp.GradScaler("cpu", growth_interval=20)
    for step, x, y in batches(STEPS + 5):
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(x), y) * (float("inf") if step % 41 == 1 and rank() == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


def gan():
    """A GAN"""
    generator, critic = DDP(nn.Linear(8, 4)), DDP(nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 1)))
    for_generator, for_critic = (torch.optim.Adam(each.parameters(), lr=0.001) for each in (generator, critic))
    for step, noise, real in batches(STEPS):
        for_critic.zero_grad()
        F.softplus(
            torch.tensor([-1.0, 1.0]).repeat_interleave(8)[:, None]
            * critic(torch.cat([real, generator(noise).detach()]))
        ).mean().backward()
        for_critic.step()
        for_generator.zero_grad()
        if step % 2 == 0:
            F.softplus(-critic.module(generator(noise))).mean().backward()  # leaves the critic unreduced gradients
        for_generator.step()


def sparse_embeddings():
    """Sparse embeddings"""
    model = DDP(nn.Embedding(50, 4, sparse=True))
    data = ((step, (x[:, 0].abs() * 15).long().clamp(max=49), y) for step, x, y in batches(STEPS))
    train(model, torch.optim.SparseAdam(list(model.parameters()), lr=0.01), data)


def averaged_copy_on_rank_0():
    """An averaged copy on rank 0"""
    model = DDP(Net())
    averaged = AveragedModel(model.module) if rank() == 0 else None
    train(
        model,
        sgd(model.parameters()),
        batches(STEPS),
        lambda step: averaged and averaged.update_parameters(model.module),
    )
    if averaged:
        model.module.load_state_dict(averaged.module.state_dict())


def zero_redundancy():
    """ZeRO"""
    model = DDP(Net())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01), batches(STEPS))


def fsdp_with_global_clipping():
    """FSDP with global clipping"""
    model = sharded(Net())
    train(
        model, sgd(model.parameters()), batches(STEPS), lambda step: nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    )


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 4) for _ in range(3))

    def forward(self, x):
        return self.experts[int(x[0, :3].argmax())](x)


def experts_that_some_ranks_skip():
    """Experts that some ranks skip"""
    fit(Experts(), find_unused_parameters=True)


def manual_averaging():
    """Averaging by hand"""
    model = Net()

    def average(step):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)

    train(model, sgd(model.parameters()), batches(STEPS), average)


def quantization_aware():
    """Quantization-aware training"""
    observer = torch.ao.quantization.default_per_channel_weight_fake_quant(ch_axis=1)  # it resizes its buffers
    fit(nn.Linear(8, 4), observer)


def spectral_norm():
    """Spectral norm without a buffer broadcast"""
    torch.manual_seed(rank())
    fit(nn.Linear(8, 4), nn.utils.spectral_norm(nn.Linear(4, 1)), nn.Linear(1, 4), broadcast_buffers=False)


def masked_gradients():
    """Masked gradients"""
    model = DDP(Net())
    train(model, sgd(model.parameters()), batches(STEPS), lambda step: model.module.body.weight.grad[:8].zero_())


if __name__ == "__main__":
    run_named(globals())
