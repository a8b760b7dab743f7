"""Schedulers, and other hooks on the optimizer's step."""

import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.differential.traits.registry import trait


def step_with(optimizer, scheduler):
    optimizer.register_step_post_hook(lambda *_: scheduler.step())


SETS_THE_RATE = {"tags": "rate", "clashes": "rate warmup"}


@trait("stepping", **SETS_THE_RATE)
def step_scheduler(optimizer, model):
    step_with(optimizer, lr_scheduler.StepLR(optimizer, 2, 0.5))


@trait("stepping", **SETS_THE_RATE)
def lambda_scheduler(optimizer, model):
    step_with(optimizer, lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 5))


@trait("stepping", **SETS_THE_RATE)
def nested_schedulers(optimizer, model):
    phases = [lr_scheduler.LinearLR(optimizer, 0.2, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 5)]
    step_with(optimizer, lr_scheduler.SequentialLR(optimizer, phases, [2]))


@trait("stepping", **SETS_THE_RATE)
def rate_set_by_hand(optimizer, model):
    def decay(*_):
        for group in optimizer.param_groups:
            group["lr"] *= 0.8

    optimizer.register_step_post_hook(decay)


@trait("stepping", refusal="hook", tags="dense")
def clipped_in_a_step_hook(optimizer, model):
    def clip(stepping, *_):
        nn.utils.clip_grad_norm_([weight for group in stepping.param_groups for weight in group["params"]], 0.1)

    optimizer.register_step_pre_hook(clip)


@trait("stepping", refusal="hook")
def model_clamped_after_a_step(optimizer, model):
    @torch.no_grad()
    def clamp(*_):
        for weight in model.parameters():
            if weight.requires_grad and weight.is_floating_point():
                weight.clamp_(-0.45, 0.45)

    optimizer.register_step_post_hook(clamp)


@trait("stepping", tags="rate", clashes="rate warmup optimizer sparse")
def one_cycle_scheduler(optimizer, model):
    """It moves the momentum too."""
    step_with(optimizer, lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8))


@trait("stepping", refusal="hook", tags="dense")
def gradient_changed_in_a_step_hook(optimizer, model):
    @torch.no_grad()
    def penalise(*_):
        for weight in model.parameters():
            if weight.grad is not None:
                weight.grad.add_(weight, alpha=0.2)

    optimizer.register_step_pre_hook(penalise)
