"""Cutting a sequence of layers into pipeline stages."""

from collections.abc import Sequence

from torch import nn

from hpcddp.errors import UsageError, counted
from hpcddp.parallel.blocks import is_sequential
from hpcddp.parallel.plan import Plan


def cut_stages(model: nn.Module, plan: Plan) -> list[list[nn.Module]]:
    layers, split = _layers(model, plan), plan.split
    if split.stages > len(layers):
        raise UsageError(
            f"{split.stages} stages are more than the model's {counted(len(layers), 'layer')}; give --stages a "
            f"number up to {len(layers)} that divides the ranks, or use --strategy fsdp."
        )
    even = even_balance([sum(each.nbytes for each in layer.parameters()) for layer in layers], split.stages)
    balance = list(split.balance or even)
    if sum(balance) != len(layers):
        raise UsageError(
            f"--balance {','.join(map(str, balance))} sums to {sum(balance)}, and the model has "
            f"{counted(len(layers), 'layer')}; try --balance {','.join(map(str, even))}, or drop the option."
        )
    return [layers[sum(balance[:stage]) : sum(balance[: stage + 1])] for stage in range(len(balance))]


def _layers(model: nn.Module, plan: Plan) -> list[nn.Module]:
    if plan.layers is None and not is_sequential(model):
        raise UsageError(
            f"a pipeline cannot split {type(model).__name__}, which is no plain nn.Sequential. Add a layers(model) "
            "method that lists the modules in the order that they run, or use --strategy fsdp."
        )
    if plan.layers is None and (model._forward_pre_hooks or model._forward_hooks or model._backward_hooks):
        raise UsageError(
            "the model itself has a hook, which would never run: a pipeline calls only its layers. Move the hook to "
            "the first or last layer, or use --strategy fsdp."
        )
    layers = list(model if plan.layers is None else plan.layers(model))  # type: ignore[arg-type]
    own = {id(parameter) for parameter in model.parameters()}
    for index, layer in enumerate(layers):
        if not isinstance(layer, nn.Module) or any(id(parameter) not in own for parameter in layer.parameters()):
            raise UsageError(
                f"item {index} of layers(model), a {type(layer).__name__}, is not a module made of the model's own "
                "parameters; list the model's modules, or modules that wrap them."
            )
    return layers


def even_balance(costs: Sequence[int], stages: int) -> list[int]:
    """Layers per stage such that the dearest stage is as cheap as it can be."""

    def fill(limit: int) -> list[int]:
        counts, load = [0], 0
        for index, cost in enumerate(costs):
            must_cut = len(costs) - index <= stages - len(counts)  # every later stage needs a layer
            if counts[-1] and (load + cost > limit or must_cut):
                counts.append(0)
                load = 0
            counts[-1] += 1
            load += cost
        return counts

    low, high = max(costs), sum(costs)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(fill(middle)) <= stages else (middle + 1, high)
    return fill(low)
