"""A workload's own step, optimizers, scheduler, callbacks and state, and what joins the data ranks' batches.

`workload.phases` tells the plain loop each loss of a step, and the optimizers that step on it.
"""

import torch
from torch import nn
from torch.optim import lr_scheduler

import hpcddp
from hpcddp.compat import BatchNorm
from hpcddp.parallel.data_ranks import DataRanks
from hpcddp.tensors.nested import call
from tests.differential.traits.modes import normalise
from tests.differential.traits.registry import Apply, trait


def scaled(value, factor):
    if isinstance(value, dict):
        return value | {"loss": scaled(value["loss"], factor)}
    return (value[0] * factor, value[1]) if isinstance(value, tuple) else value * factor


def in_the_plain_loop():
    return DataRanks.current is None


@trait("workload", tags="rate", clashes="rate warmup")
def scheduler_method(workload):
    def scheduler(optimizer, steps):
        phases = [lr_scheduler.LinearLR(optimizer, 0.2, total_iters=2), lr_scheduler.ExponentialLR(optimizer, 0.6)]
        return lr_scheduler.SequentialLR(optimizer, phases, [2])

    workload.scheduler = scheduler


@trait("workload")
def dict_loss(workload):
    plain = workload.loss

    def loss(output, target):
        error = (workload.prediction(output) - target)[:, 0]
        return {"bias": error.mean(), "loss": plain(output, target), "over": ((error > 0).sum(), error.numel())}

    workload.loss = loss


@trait("workload", tags="on_step", clashes="on_step")
def loss_with_state(workload):
    plain, state = workload.loss, {"weight": torch.ones((), dtype=torch.float64)}
    workload.loss = lambda output, target: scaled(plain(output, target), state["weight"])
    workload.on_step = lambda engine: state["weight"].mul_(0.8)
    workload.state_dict, workload.load_state_dict = state.copy, state.update


@torch.no_grad()
def clamp(engine):
    for weight in engine.model.parameters():
        if weight.requires_grad and weight.is_floating_point():
            weight.clamp_(-0.45, 0.45)


@trait("workload", tags="on_step", clashes="on_step")
def weights_clamped_on_step(workload):
    workload.on_step = clamp


@trait("workload", refusal="on_step", tags="on_step", clashes="on_step odd_shapes")
def weights_rescaled_on_step(workload):
    @torch.no_grad()
    def on_step(engine):
        weights = [weight for weight in engine.model.parameters() if weight.requires_grad and weight.dim() == 2]
        for weight in weights:
            if not weight.is_meta:
                weight.div_(1 + 0.05 * weight.abs().sum().item())

    workload.on_step = on_step


@trait("workload", refusal="all_gather", clashes="counted_loss")
def gathered_loss(workload):
    """Each rank's rows are compared with all. Evaluation, whose batches the plain loop does not know, leaves it out."""
    plain = workload.loss

    def loss(output, target):
        value, own = plain(output, target), workload.prediction(output)[:, 0]
        if not torch.is_grad_enabled():
            return value
        everyone = own if in_the_plain_loop() else hpcddp.all_gather(own)
        weights = torch.linspace(0, 1, len(everyone), dtype=own.dtype)  # their order counts
        term = 0.1 * (own @ everyone.T + weights).logsumexp(1).mean()
        return value | {"loss": value["loss"] + term} if isinstance(value, dict) else value + term

    workload.loss = loss


class Synchronised(nn.SyncBatchNorm):
    def forward(self, x):
        return BatchNorm.forward(self, x) if in_the_plain_loop() else super().forward(x)


@trait("layers", refusal="SyncBatchNorm", clashes="counted_loss")
def sync_batch_norm():
    return Apply(normalise, Synchronised(1, momentum=None))


def two_optimizers(workload, phases):
    """They take the parameters by turns, and share the last."""

    def optimizer(model, lr):
        weights = list(model.parameters())
        parts = {"even": weights[:-1:2] + weights[-1:], "odd": weights[1:-1:2] + weights[-1:]}
        made = {name: workload.make_optimizer(part) for name, part in parts.items()}
        for module in model.modules():
            if hasattr(module, "attach"):
                module.attach(made["odd"])
        return made

    workload.optimizer, workload.phases = optimizer, phases


def times(workload, factor):
    return lambda output, target: scaled(workload.loss(output, target), factor)


SEVERAL = {"tags": "groups phases", "clashes": "groups stepping phases"}


@trait("workload", **SEVERAL)
def optimizers_together(workload):
    two_optimizers(workload, [(times(workload, 1), [None])])


@trait("workload", **SEVERAL)
def optimizers_on_one_gradient(workload):
    def train_step(engine, batch):
        engine.forward_backward(*batch)
        engine.step("even")
        engine.step("odd")

    two_optimizers(workload, [(times(workload, 1), ["even", "odd"])])
    workload.train_step = train_step


@trait("workload", **SEVERAL)
def optimizers_in_turn(workload):
    def train_step(engine, batch):
        engine.forward_backward(*batch)
        engine.step("even")
        engine.forward_backward(*batch, loss=times(workload, 0.5))
        engine.step("odd")

    two_optimizers(workload, [(times(workload, 1), ["even"]), (times(workload, 0.5), ["odd"])])
    workload.train_step = train_step


@trait("workload", refusal="train_step", tags="phases", clashes="phases")
def backward_by_hand(workload):
    def train_step(engine, batch):
        for factor in (1, 0.5):
            engine.backward(times(workload, factor)(call(engine.model, batch[0]), batch[1]))
            engine.step()

    workload.phases = [(times(workload, factor), [None]) for factor in (1, 0.5)]
    workload.train_step, workload.whole_batch = train_step, True


@trait("workload", refusal="train_step", tags="phases on_step", clashes="phases on_step")
def weights_clamped_in_train_step(workload):
    def train_step(engine, batch):
        engine.forward_backward(*batch)
        engine.step()
        for weight in engine.model.parameters():  # frozen ones too: a refusal on one stage alone would end the launch
            weight.detach()
        clamp(engine)

    workload.train_step = train_step
    workload.on_step = lambda engine: in_the_plain_loop() and clamp(engine)
