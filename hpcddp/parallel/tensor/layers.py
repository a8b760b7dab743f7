"""Changing modules in place so that they compute with slices. Their classes and their parameters' names stay."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpcddp.backends.group import Group
from hpcddp.compat import Dropout, version_of
from hpcddp.errors import UsageError
from hpcddp.parallel.experts import ExpertsForward, find_experts
from hpcddp.parallel.tensor import collectives
from hpcddp.parallel.tensor.experts import SliceExchange
from hpcddp.parallel.tensor.plan import TensorPlan
from hpcddp.parallel.tensor.regathering import call_layer, note_source
from hpcddp.parallel.tensor.styles import COLUMNS, DELTA, EMBEDDING, EXPERTS, HEAD, LATENT, ROWS, WITHOUT
from hpcddp.parallel.tensor.vocabulary import Vocabulary, VocabularyEmbedding, VocabularyHead

SEQUENCE = 1  # the dimension of a block's input that sequence parallelism splits


class RandomStreams:
    """Tensor ranks draw the same numbers for what they all compute, and numbers of their own for their slices."""

    def __init__(self, index: int, reseed: Callable[[int], None]) -> None:
        self._index, self._reseed = index, reseed
        self._own = self._common = -1  # the seed of this rank's numbers, and the one to go on with

    def _is_own(self) -> bool:
        """Asked of the generator, since a recomputation may stop anywhere, and then puts that back."""
        return torch.initial_seed() == self._own

    @torch.compiler.disable
    def own(self, *_: object) -> None:
        if not self._is_own():
            seed, self._common = torch.randint(1 << 31, (2,), device="cpu").tolist()
            self._own = seed + self._index
            self._reseed(self._own)

    @torch.compiler.disable
    def common(self, *_: object) -> None:
        if self._is_own():
            self._reseed(self._common)


class Region:
    """What the split layers under one parent share."""

    def __init__(self, group: Group, sequence: bool, streams: RandomStreams | None, regathers: bool) -> None:
        self.group, self.sequence, self.streams, self.regathers = group, sequence, streams, regathers
        self.parent_gathers = self.parent_sums = False
        self._last: tuple[Tensor, int, Tensor] | None = None

    def begin_at(self, parent: nn.Module) -> None:
        """The parent gets the input ready for slices, since it reads the sequence's length or uses the input itself."""
        if not self.parent_gathers:
            self.parent_gathers = True
            parent.register_forward_pre_hook(self._gather_input, with_kwargs=True)

    def end_at(self, parent: nn.Module) -> None:
        """The parent's output is summed, and not its last layer's, since that may be called on parts of the batch."""
        self.parent_sums = True
        parent.register_forward_hook(self._sum_output)

    def _gather_input(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return change_hidden(self._to_slices, args, kwargs)

    def _sum_output(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self.leave(output)

    def _to_slices(self, x: Tensor) -> Tensor:
        """Under autocast the layers would round it anyway, so it and its gradient travel in the narrower type."""
        narrows = x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type)
        sent = x.to(torch.get_autocast_dtype(x.device.type)) if narrows else x
        if self.sequence:
            whole = collectives.gather_to_slices(sent, self.group, _tokens_of(x)).to(x.dtype)
            if self.regathers and not narrows:  # autocast would give each layer a copy of its own
                note_source(whole, x, self.group, _tokens_of(x))
            return whole
        return collectives.copy_to_slices(sent, self.group).to(x.dtype)

    def enter(self, x: Tensor) -> Tensor:
        """Layers that take the same input, as Q, K and V do, share one collective."""
        if self.parent_gathers:
            return x
        version = 0 if torch.compiler.is_compiling() else version_of(x)  # the compiler's trial would show a write
        if self._last is None or self._last[0] is not x or self._last[1] != version:
            self._last = x, version, self._to_slices(x)
        return self._last[2]

    def forget(self, *_: object) -> None:
        """Lets go of the last input."""
        self._last = None

    def leave(self, partial_sum: Tensor) -> Tensor:
        self.forget()
        if self.sequence:
            return collectives.reduce_scatter(partial_sum, self.group, _tokens_of(partial_sum))
        return collectives.all_reduce(partial_sum, self.group)


def _tokens_of(hidden: Tensor) -> int:
    """The dimension of the tokens. A shared expert may be given all the batch's as one list."""
    return SEQUENCE if hidden.dim() > 2 else 0


def change_hidden(change: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A call's arguments with the first one, or `hidden_states`, changed."""
    if args:
        return (change(args[0]), *args[1:]), kwargs
    key = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return args, {**kwargs, key: change(kwargs[key])}


class ColumnForward:
    """The forward() of a layer that has some of the output features."""

    def __init__(self, module: nn.Module, region: Region, gather_output: bool) -> None:
        self._forward, self._region, self._gather_output = module.forward, region, gather_output

    def __call__(self, input: Tensor) -> Tensor:
        region = self._region
        if region.streams is not None:
            region.streams.common()  # for a LoRA adapter's dropout of the input
        whole = region.enter(input)
        part = call_layer(self._forward, whole) if region.regathers else self._forward(whole)
        if self._gather_output:
            return collectives.all_gather(part, region.group, -1)
        if region.streams is not None:
            region.streams.own()
        return part


class RowForward:
    """The forward() of a layer that has some of the input features. Its bias is added once, to the sum."""

    def __init__(self, module: nn.Module, region: Region, split_input: bool) -> None:
        self._base: Any = getattr(module, "base_layer", module)
        if self._base.bias is not None:
            if type(self._base).forward is not nn.Linear.forward:
                raise UsageError(f"{type(self._base).__name__} has a bias and a forward() of its own; {WITHOUT}.")
            self._base.forward = MethodType(_without_bias, self._base)
        self._forward, self._region, self._split_input = module.forward, region, split_input

    def __call__(self, input: Tensor) -> Tensor:
        region = self._region
        if region.streams is not None:
            region.streams.own()
        region.forget()  # now, since a recomputation may stop inside this layer
        partial_sum = self._forward(collectives.scatter(input, region.group, -1) if self._split_input else input)
        if region.streams is not None:
            region.streams.common()
        total = partial_sum if region.parent_sums else region.leave(partial_sum)
        return total if self._base.bias is None else total + self._base.bias.to(total.dtype)


def _without_bias(layer: nn.Linear, input: Tensor) -> Tensor:
    product: Callable[..., Tensor] = vars(layer).get("product", F.linear)  # fp8 has its own
    return product(input, layer.weight)


def split_layers(
    model: nn.Module,
    plan: TensorPlan,
    group: Group,
    sequence: bool,
    device: torch.device,
    streams: RandomStreams | None,
    regathers: bool = False,
) -> set[str]:
    """Returns the whole parameters whose gradients must be summed over the group. `regathering.py` has the last."""
    for name, value in plan.attributes.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, value)
    regions: dict[str, Region] = {}
    experts = find_experts(model)
    for path, style in plan.styles.items():
        module: Any = model.get_submodule(path)
        owner = path.rpartition(".")[0]
        in_block = any(f"{owner}.".startswith(f"{block}.".lstrip(".")) for block in plan.blocks)
        if style == EXPERTS:
            ExpertsForward.of(experts[path]).exchange = SliceExchange(group, sequence and in_block)
        elif style in (EMBEDDING, HEAD):
            vocabulary = Vocabulary(plan.cuts[f"{path}.weight"].shape[0], group, device)
            module.forward = (VocabularyEmbedding if style == EMBEDDING else VocabularyHead)(module, vocabulary)
        elif style in (*COLUMNS, *ROWS):
            region = regions.setdefault(owner, Region(group, sequence and in_block, streams, regathers))
            if style in COLUMNS:
                module.forward = ColumnForward(module, region, gather_output=style == "colwise_gather_output")
            else:
                module.forward = RowForward(module, region, split_input=style == "rowwise_split_input")
    for path, style in plan.styles.items():
        if style in (LATENT, DELTA):
            regions[path].begin_at(model.get_submodule(path))
        if style == DELTA:
            regions[path].end_at(model.get_submodule(path))
    for owner in regions.keys() - _parents(plan, ROWS):  # as in BERT, whose sum is made in the next module
        model.get_submodule(owner).register_forward_hook(regions[owner].forget)
    return plan.summed | (_split_sequence(model, plan, regions, group, streams) if sequence else set())


def _parents(plan: TensorPlan, styles: tuple[str, ...]) -> set[str]:
    return {path.rpartition(".")[0] for path, style in plan.styles.items() if style in styles}


def _split_sequence(
    model: nn.Module, plan: TensorPlan, regions: dict[str, Region], group: Group, streams: RandomStreams | None
) -> set[str]:
    """From the first block to the last, whatever is outside a region sees only this rank's tokens."""
    containers = {block.rpartition(".")[0] for block in plan.blocks}
    if len(containers) != 1:
        raise UsageError(
            "--sequence-parallel splits the activations between the blocks of one ModuleList, and this model has "
            f"{len(containers)} such lists; drop the option."
        )
    container, _, first = plan.blocks[0].rpartition(".")
    siblings = [f"{container}.{name}".lstrip(".") for name, _ in model.get_submodule(container).named_children()]
    between = siblings[siblings.index(plan.blocks[0]) : siblings.index(plan.blocks[-1]) + 1] if first else [""]
    model.get_submodule(between[0]).register_forward_pre_hook(partial(_scatter_input, group), with_kwargs=True)
    model.get_submodule(between[-1]).register_forward_hook(partial(_gather_output, group))
    for module in map(model.get_submodule, between):
        if [*inspect.signature(type(module).forward).parameters][2:3] == ["per_layer_input"]:  # as in Gemma 4
            module.register_forward_pre_hook(partial(_scatter_second, group))
    inside: set[nn.Module] = set()
    with_columns = _parents(plan, COLUMNS)
    for path, region in regions.items():
        parent = model.get_submodule(path)
        if region.sequence and path not in between and path in with_columns:
            region.begin_at(parent)
            inside.update(parent.modules())
    inside.update(layer for path in plan.styles for layer in model.get_submodule(path).modules())
    row_layers = [model.get_submodule(path) for path, style in plan.styles.items() if style in ROWS]
    biased = {getattr(layer, "base_layer", layer) for layer in row_layers}
    biased |= {each.base for each in find_experts(model).values()}
    summed = set()
    for block in between:
        for path, module in model.get_submodule(block).named_modules(prefix=block):
            if module not in inside or module in biased:
                summed |= {name for name, _ in module.named_parameters(path, recurse=False)} - plan.cuts.keys()
            if module not in inside and isinstance(module, Dropout) and streams is not None:
                module.register_forward_pre_hook(streams.own)
                module.register_forward_hook(streams.common)
    return summed


def _scatter_input(group: Group, module: nn.Module, args: Any, kwargs: Any) -> Any:
    def scatter(hidden: Tensor) -> Tensor:
        if hidden.dim() < 3 or hidden.shape[SEQUENCE] % group.size:
            raise UsageError(
                f"--sequence-parallel needs activations of [batch, sequence, features] whose sequence divides by "
                f"{group.size}, and these are {list(hidden.shape)}; pad to a multiple, or drop the option."
            )
        return collectives.scatter(hidden, group, SEQUENCE)

    return change_hidden(scatter, args, kwargs)


def _scatter_second(group: Group, module: nn.Module, args: Any) -> Any:
    return args if args[1] is None else (args[0], collectives.scatter(args[1], group, SEQUENCE), *args[2:])


def _gather_output(group: Group, module: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, Tensor):
        return collectives.all_gather(output, group, SEQUENCE)
    return collectives.all_gather(output[0], group, SEQUENCE), *output[1:]


class GradientSums:
    """Completes the gradients that several tensor ranks each have a part of."""

    def __init__(self, plan: TensorPlan, summed: set[str], group_of: Callable[[int], Group]) -> None:
        """`group_of(n)` gives this rank's group of n neighbouring tensor ranks."""
        self._parts: dict[str, list[tuple[slice, Group]]] = {
            name: [(slice(None), group_of(plan.degree))] for name in sorted(summed)
        }
        for name, cut in plan.cuts.items():
            start = 0
            for section, length in zip(cut.sections, cut.lengths()):
                if section.copies > 1:
                    self._parts.setdefault(name, []).append((slice(start, start + length), group_of(section.copies)))
                start += length
        self.names = set(self._parts)

    def complete(self, name: str, parameter: Tensor, gradient: Tensor) -> Tensor | None:
        """A gradient hook."""
        return self.completed({name: gradient}).get(name)

    def completed(self, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The sums of those of the gradients that are parts, by one call for each group."""
        totals, waiting = {}, defaultdict(list)
        for name in filter(self._parts.__contains__, gradients):
            totals[name] = torch.atleast_1d(gradients[name]).clone(memory_format=torch.contiguous_format)
            for rows, group in self._parts[name]:
                waiting[group].append((totals[name], rows, totals[name][rows].clone()))
        for group, pieces in waiting.items():
            group.all_reduce([part for _, _, part in pieces], observed=False)  # as in the rest of the reduction
            for total, rows, part in pieces:
                total[rows] = part
        return {name: total.view(gradients[name].shape) for name, total in totals.items()}
