"""Cutting a model into pipeline stages."""

from collections.abc import Callable, Sequence

from torch import nn

from hpcddp.backends import routing
from hpcddp.compat import backward_hooks, forward_hooks, plain_name
from hpcddp.config.settings import EngineConfig
from hpcddp.errors import UsageError, counted
from hpcddp.mesh import as_peers
from hpcddp.parallel.blocks import Chain, is_sequential
from hpcddp.parallel.decoder import Decoder, DecoderStage, find_decoder
from hpcddp.parallel.model import ParallelModel
from hpcddp.tensors.layout import Layout

LayersFunction = Callable[[nn.Module], Sequence[nn.Module]]


def cut_stages(model: ParallelModel, layers_of: LayersFunction | None) -> None:
    """Keep this rank's stage, and note which ranks hold what. One rank runs all the stages itself."""
    module, mesh, count = model.root, model.mesh, model.config.stage_count(model.mesh.size)
    decoder, units, spans = _cut(module, layers_of, model.config, count)
    spans = spans if mesh.stage > 1 else [range(len(units))]
    stages = [[layer for number in span for layer in units[number]] for span in spans]
    if decoder is None:
        model.root = Chain(*stages[mesh.index("stage")])
    elif mesh.stage > 1:
        own, name = spans[mesh.index("stage")], type(model.module).__name__
        model.root = DecoderStage(module, decoder, own, name, model.forward_pass.carried)
        model.stage_takes_inputs = True
    _assign_holders(model, [stage + (decoder.everywhere if decoder else []) for stage in stages])


def stage_layers(
    module: nn.Module, layers_of: LayersFunction | None, config: EngineConfig, count: int
) -> list[list[nn.Module]]:
    """The modules that each stage would hold. The model is not changed."""
    _, units, spans = _cut(module, layers_of, config, count)
    return [[layer for number in span for layer in units[number]] for span in spans]


def _cut(
    module: nn.Module, layers_of: LayersFunction | None, config: EngineConfig, count: int
) -> tuple[Decoder | None, list[list[nn.Module]], list[range]]:
    decoder = find_decoder(module) if layers_of is None else None
    layers = _layers(module, layers_of) if decoder is None else decoder.blocks
    units = [[layer] for layer in layers]
    if decoder is not None:
        units[0][:0] = decoder.embeddings
        units[-1] += decoder.head
    return decoder, units, _balanced([sum(map(_weight_bytes, unit)) for unit in units], config.balance, count)


def _weight_bytes(layer: nn.Module) -> int:
    return sum(weight.nbytes for weight in layer.parameters())


def _assign_holders(model: ParallelModel, stages: Sequence[Sequence[nn.Module]]) -> None:
    users: dict[int, set[int]] = {}
    for stage, layers in enumerate(stages):
        for layer in layers:
            for member in [*layer.parameters(), *layer.buffers(), *layer.modules()]:
                users.setdefault(id(member), set()).add(stage)
    mesh, module = model.mesh, model.module
    ranks: dict[frozenset[int], Sequence[int]] = {}
    for raw, member in [*module.named_parameters(), *module.named_buffers(), *module.named_modules()]:
        used = frozenset(users.get(id(member), {0}))  # the first stage keeps what no layer uses
        if used not in ranks:
            ranks[used] = as_peers(rank for rank in model.everyone if mesh.at(rank).index("stage") in used)
        model.holders[plain_name(raw)] = ranks[used]
        if len(used) > 1 and isinstance(member, nn.Parameter):
            routing.check_tied_group(model.backend.choice, model.job.topology, ranks[used], raw)
    model.parameters = {name: value for name, value in model.parameters.items() if mesh.rank in model.holders[name]}
    model.layouts = {name: Layout(model.holders[name]) for name in model.parameters}


def _balanced(costs: list[int], wanted: Sequence[int] | None, count: int) -> list[range]:
    if count > len(costs):
        raise UsageError(
            f"{count} stages are more than the model's {counted(len(costs), 'layer')}; give --stages a "
            f"number up to {len(costs)} that divides the ranks, or use --strategy fsdp."
        )
    even = even_balance(costs, count)
    balance = list(wanted or even)
    if sum(balance) != len(costs):
        raise UsageError(
            f"--balance {','.join(map(str, balance))} sums to {sum(balance)}, and the model has "
            f"{counted(len(costs), 'layer')}; try --balance {','.join(map(str, even))}, or drop the option."
        )
    return [range(sum(balance[:stage]), sum(balance[: stage + 1])) for stage in range(len(balance))]


def _layers(model: nn.Module, layers_of: LayersFunction | None) -> list[nn.Module]:
    if layers_of is None and not is_sequential(model):
        raise UsageError(
            f"a pipeline cannot split {type(model).__name__}, which is no plain nn.Sequential. Add a layers(model) "
            "method that lists the modules in the order that they run, or use --strategy fsdp without --stages."
        )
    layers = list(model if layers_of is None else layers_of(model))  # type: ignore[arg-type]
    own = set(map(id, model.parameters()))
    for index, layer in enumerate(layers):
        if not isinstance(layer, nn.Module) or not own.issuperset(map(id, layer.parameters())):
            raise UsageError(
                f"item {index} of layers(model), a {type(layer).__name__}, is not a module made of the model's own "
                "parameters; list the model's modules, or modules that wrap them."
            )
    called = {module for layer in layers for module in layer.modules()}
    for path, module in model.named_modules():
        encloses = not path or not called.isdisjoint(module.modules())
        if module not in called and encloses and (forward_hooks(module) or any(backward_hooks(module))):
            raise UsageError(
                f"{path or 'the model itself'} has a hook, which would never run: a pipeline calls only its layers. "
                "Move the hook to the first or last layer, or use --strategy ddp without --stages."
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
