"""Plain single-process PyTorch on the same global batches. It takes only the sample order from hpcddp."""

import numpy as np
import torch
from torch.utils.data import default_collate

from hpcddp.data.order import samples_at


def train(workload, steps, batch, make_optimizer, clip=None, lr_factor=None, pieces=None, skip=(), seed=1234):
    """The trained model and each step's loss and gradient norm. `pieces` are the sizes to split each batch into."""
    dataset, collate = workload.dataset(), getattr(workload, "collate", default_collate)
    torch.manual_seed(seed)
    model = workload.model()
    optimizer = make_optimizer(model)
    peaks, history = [group["lr"] for group in optimizer.param_groups], []
    for step in range(1, steps + 1):
        if step in skip:
            continue
        indices = samples_at(np.arange((step - 1) * batch, step * batch), seed, len(dataset))
        optimizer.zero_grad()
        total = count = 0
        for part in np.split(indices, np.cumsum(pieces)[:-1]) if pieces else [indices]:
            inputs, target = collate([dataset[int(index)] for index in part])
            output = (
                model(**inputs)
                if isinstance(inputs, dict)
                else model(*inputs)
                if isinstance(inputs, list)
                else model(inputs)
            )
            loss = workload.loss(output, target)
            summed, weight = loss if isinstance(loss, tuple) else (loss * len(part), len(part))
            total, count = total + summed, count + weight
        (total / count).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), *(clip or (float("inf"),)))
        for group, peak in zip(optimizer.param_groups, peaks):
            group["lr"] = peak * (lr_factor(step) if lr_factor else 1)
        optimizer.step()
        history.append(((total / count).item(), norm.item()))
    return model, history


def sgd(lr=0.01, **settings):
    return lambda model: torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9, **settings)


def largest_gap(weights, model):
    """Between a state_dict's parameters and a model's."""
    named = model.named_parameters(remove_duplicate=False)
    return max((weights[name] - each).abs().max().item() for name, each in named if each.numel())
