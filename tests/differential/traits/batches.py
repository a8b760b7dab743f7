"""Batches, losses and metrics."""

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from tests.differential.traits.crossing import Output
from tests.differential.traits.registry import Apply, linear, trait


def count_only_targets(workload):
    """A target of zero is padding, and the loss is a sum and a count."""

    def loss(output, target):
        return ((workload.prediction(output) - target).square() * (target != 0)).sum(), (target != 0).sum()

    workload.loss, workload.weight_of = loss, lambda target: int((target != 0).sum())


@trait("workload", tags="counted_loss", clashes="input_form sequence_parallel scored predict")
def ragged_batches(workload):
    def collate(items):
        lengths = [1 + int(x[0, 0].abs() * 37) % len(x) for x, _ in items]
        cut = [(x[:length], y[:length]) for (x, y), length in zip(items, lengths)]
        return [pad_sequence(column, batch_first=True) for column in zip(*cut)]

    count_only_targets(workload)
    workload.collate = collate


@trait("workload", tags="counted_loss")
def rows_without_targets(workload):
    """Some microbatches and ranks then have nothing to count."""
    count_only_targets(workload)
    workload.targets = lambda x: x.sin() * (x[:, :1, 1:2] > -0.2)


@trait("workload")
def summed_metric(workload):
    def metrics(output, target):
        counted = target > 0
        return {"error": (((workload.prediction(output) - target).abs() * counted).sum(), counted.sum())}

    workload.metrics = metrics


@trait("workload", refusal="Output|dataclass", tags="input_form", clashes="input_form hook_on_own_forward")
def dataclass_input(workload):
    def collate(items):
        x, target = default_collate(items)
        return Output(x, x.cos()), target

    workload.collate = collate
    workload.first = lambda: Apply(lambda batch, layer: layer(batch.hidden) * batch.gate, linear())


@trait("workload", refusal="Python list", tags="input_form", clashes="input_form hook_on_own_forward")
def python_values_in_the_input(workload):
    def collate(items):
        x, target = default_collate(items)
        return ({"x": x, "signs": (x[:, 0, 0] > 0).tolist()},), target

    workload.collate = collate
    workload.first = lambda: Apply(
        lambda batch, layer: layer(batch["x"]) + torch.tensor(batch["signs"])[:, None, None], linear()
    )


@trait("workload", tags="output_form", clashes="output_form hook_on_the_model")
def output_with_an_unused_head(workload):
    workload.last = lambda: Apply(lambda x, head, other: {"logits": head(x), "other": other(x)}, linear(), linear())
    workload.prediction = lambda output: output["logits"]


@trait("workload", tags="output_form", clashes="output_form hook_on_the_model")
def dataclass_output(workload):
    workload.last = lambda: Apply(lambda x, head: Output(head(x), x.sigmoid()), linear())
    workload.prediction = lambda output: output.hidden * output.gate
