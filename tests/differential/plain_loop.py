"""What one careful PyTorch process computes for a case. It takes only the sample order from hpcddp."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.utils.data import default_collate

from tests.differential.cases import CLIP_NORM, STEPS, WARMUP_STEPS
from tests.differential.traits.averaging import PlainAverage, other_weights
from tests.differential.traits.hooks import GradientHooked
from tests.differential.workload import Generated


@dataclass
class Expected:
    model: nn.Module  # in eval mode
    lines: list[dict]  # as in metrics.jsonl
    workload: Generated  # with its state
    average: PlainAverage | None


def workload_of(case):
    return Generated(",".join(case.traits), "blocks" in case.options, case.held_out, case.split_blocks)


def fresh_model(case):
    torch.default_generator.manual_seed(case.seed)
    return workload_of(case).model()


def initial_weights(case):
    """With the option `warm_start`."""
    return other_weights(fresh_model(replace(case, seed=case.seed + 1)))


def load(workload, dataset, indices):
    inputs, target = getattr(workload, "collate", default_collate)([dataset[int(index)] for index in indices])
    return inputs if isinstance(inputs, tuple) else (inputs,), target


def mean(value):
    return float(value[0]) / (float(value[1]) or 1) if isinstance(value, tuple) else float(value)


def as_dict(loss):
    return loss if isinstance(loss, dict) else {"loss": loss}


@torch.no_grad()
def score(workload, model):
    held_out = workload.eval_dataset()
    inputs, target = load(workload, held_out, range(len(held_out)))
    output = model(*inputs)
    measured = {**as_dict(workload.loss(output, target)), **workload.metrics(output, target), "samples": len(held_out)}
    measured |= workload.score(output, target) if hasattr(workload, "score") else {}
    return {name: mean(value) for name, value in measured.items()}


@contextmanager
def statistics_by_rank(model, sizes):
    """BatchNorm sees one rank's rows at a time, and the running statistics are the first rank's."""

    def piecewise(norm):
        def forward(x):
            first, *others = x.split(sizes)
            normalised = [nn.functional.batch_norm(rows, None, None, norm.weight, norm.bias, True) for rows in others]
            return torch.cat([type(norm).forward(norm, first), *normalised])

        return forward

    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d) and module.training]
    for norm in norms:
        norm.forward = piecewise(norm)
    yield
    for norm in norms:
        del norm.forward


@contextmanager
def hooks_on_the_whole_gradient(model):
    """Parameters' gradient hooks are called once, on what the passes inside the block have accumulated."""
    hooked = [module for module in model.modules() if isinstance(module, GradientHooked)]
    for module in hooked:
        module.muted = True
    yield
    for module in hooked:
        module.muted = False
        for parameter in module.parameters():
            whole, parameter.grad = parameter.grad, None
            if whole is not None:
                parameter.backward(whole)


def accumulate(workload, model, indices, data_ranks, microbatches, loss_of):
    """Pass m is over every rank's microbatch m. Returns the batch's mean loss, and those of a dict's other values."""
    dataset = workload.training_samples()
    passes = list(zip(*(np.array_split(own, microbatches) for own in np.array_split(indices, data_ranks))))
    batches = [load(workload, dataset, np.concatenate(pieces)) for pieces in passes]
    count = sum(workload.weight_of(target) for _, target in batches) or 1
    total, others = 0.0, {}
    with hooks_on_the_whole_gradient(model):
        for pieces, (inputs, target) in zip(passes, batches):
            with statistics_by_rank(model, [len(piece) for piece in pieces]):
                values = as_dict(loss_of(model(*inputs), target))
            loss = values.pop("loss")
            for name, value in values.items():
                pair = value if isinstance(value, tuple) else (value.item() * len(target), len(target))
                others[name] = others.get(name, 0) + np.array([float(part) for part in pair])
            share = (loss[0] if isinstance(loss, tuple) else loss * len(target)) / count
            share.backward()
            total += share.item()
    return total, {name: mean(tuple(pair)) for name, pair in others.items()}


def clip(parameters, limit):
    """As clip_grad_norm_, which takes no sparse gradients. Returns the norm."""
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = sum(float(grad.to_dense().abs().double().square().sum()) for grad in grads) ** 0.5
    for grad in grads:
        grad.mul_(min(1.0, limit / (norm + 1e-6)))
    return norm


def switch(optimizers, mode):
    for optimizer in list(optimizers.values())[:: -1 if mode == "train" else 1]:  # they may share a weight
        if hasattr(optimizer, mode):
            getattr(optimizer, mode)()


def take_step(case, workload, model, optimizers, indices, layout):
    """Each phase is a loss, and the names of the optimizers that step on it; None is all. Returns what is logged."""
    microbatches, logged = 1 if hasattr(workload, "whole_batch") else case.microbatches, {}
    for loss_of, names in getattr(workload, "phases", [(workload.loss, [None])]):
        model.zero_grad()
        loss, others = accumulate(workload, model, indices, layout.data_ranks(case.ranks), microbatches, loss_of)
        for name in names:
            weights = optimizers[name].param_groups[0]["params"] if name else model.parameters()
            norm = clip(weights, CLIP_NORM if "clip" in case.options else float("inf"))
            if name:
                own = others | {"loss": loss, "grad_norm": norm, "lr": float(optimizers[name].param_groups[0]["lr"])}
            logged |= {f"{name}/{key}": value for key, value in own.items()} if name else others
            for optimizer in [optimizers[name]] if name else optimizers.values():
                optimizer.step()
    return {"loss": loss, "grad_norm": norm, **({"train": logged} if logged else {})}


def train(case):
    """A resume is no event here, but for the evaluation at the step where the first command ends."""
    average = PlainAverage(fresh_model(case)) if "average" in case.options else None
    weights = initial_weights(case) if "warm_start" in case.options else None
    workload, model = workload_of(case), fresh_model(case)
    if weights:
        model.load_state_dict(model.state_dict() | weights)
    made = workload.optimizer(model, None)
    optimizers = made if isinstance(made, dict) else {None: made}
    schedulers = [workload.scheduler(each, STEPS) for each in optimizers.values() if hasattr(workload, "scheduler")]
    modes = [(module, module.training) for module in model.modules()]
    peaks = [(group, float(group["lr"])) for each in optimizers.values() for group in each.param_groups]
    lines = []
    for step in range(1, STEPS + 1):
        last, layout = next(leg for leg in case.legs() if step <= leg[0])
        indices = workload.order(step, case.batch, case.seed, layout.data_ranks(case.ranks))
        switch(optimizers, "train")
        for group, peak in peaks if "warmup" in case.options else []:
            group["lr"] = peak * min(1, step / WARMUP_STEPS)
        lines.append({"step": step, **take_step(case, workload, model, optimizers, indices, layout)})
        for scheduler in schedulers:
            scheduler.step()
        if hasattr(workload, "on_step"):
            workload.on_step(SimpleNamespace(model=model, steps=step))
        if average:
            average.update(model)
        if step == last or ("evaluate" in case.options and step % 2 == 0):
            switch(optimizers, "eval")
            lines[-1]["eval"] = score(workload, model.eval())
            if average:
                averaged = score(workload, average.beside(model))
                lines[-1]["eval"] |= {f"ema_{name}": value for name, value in averaged.items() if name != "samples"}
            for module, training in modes if step < STEPS else []:
                module.train(training)
    return Expected(model, lines, workload, average)
