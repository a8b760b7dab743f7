"""A score over the whole held-out set, and the plain side of the options `average`, `warm_start` and `predict`."""

import json

import h5py
import torch
from torch import nn

from hpcddp.tensors.nested import tensors_in
from tests.differential.traits.registry import trait

DECAY = 0.6


@trait("workload")
def scored(workload):
    """Neither is a mean over batches, and the second follows the order of the samples."""

    def score(outputs, targets):
        errors = (workload.prediction(outputs) - targets)[:, 0].abs().sum(1)
        return {"median": errors.median(), "drift": (errors * torch.arange(len(errors))).sum()}

    workload.score = score


class PlainAverage:
    """What AveragedModel does, in a second model that is built afresh, since not every model can be copied."""

    def __init__(self, model):
        self.model, self.started = model, False

    @torch.no_grad()
    def update(self, live):
        pairs = zip(self.model.train().parameters(), live.parameters(), strict=True)
        moved = [
            (mean, mean + (1 - DECAY) * (weight - mean) if self.started and not is_whole(weight) else weight)
            for mean, weight in pairs
        ]
        for mean, values in moved:
            mean.data.copy_(values)
        self.started = True

    @torch.no_grad()
    def beside(self, live):
        """The averaged model, with all the other state of the live one."""
        kept = [mean.clone() for mean in self.model.parameters()]
        self.model.load_state_dict(live.state_dict())
        for mean, values in zip(self.model.parameters(), kept):
            mean.data.copy_(values)
        return self.model.eval()


def is_whole(weight):
    return not (weight.is_floating_point() or weight.is_complex())


def other_weights(model):
    """The parameters that safetensors can hold."""
    state = model.state_dict(keep_vars=True)
    kept = {key: value for key, value in state.items() if isinstance(value, nn.Parameter) and not value.is_complex()}
    return {key: value.detach().clone(memory_format=torch.contiguous_format) for key, value in kept.items()}


def by_sample(output, samples):
    """An output's tensors that have a row for each sample, in an order that needs no names."""
    rows = [tensor for tensor in tensors_in(output) if tensor.shape[:1] == (samples,)]
    return sorted(rows, key=lambda tensor: (tensor.shape, float(tensor.abs().sum())))


def predicted(path):
    """The metrics and the outputs in a file of predictions."""
    with h5py.File(path, locking=False) as file:
        names = []
        file.visit(names.append)
        found = [file[name] for name in names if name.startswith("outputs") and isinstance(file[name], h5py.Dataset)]
        metrics = json.loads(file.attrs["metrics"])
        return metrics, by_sample([torch.from_numpy(each[()]) for each in found], metrics["samples"])
