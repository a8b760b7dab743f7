"""How each weight is sliced at a degree. It needs only shapes, so the model may be on the meta device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from hpcddp.errors import UsageError
from hpcddp.parallel.experts import Experts, find_experts
from hpcddp.parallel.tensor.experts import expert_cuts
from hpcddp.parallel.tensor.styles import (
    COLUMNS,
    DELTA,
    EMBEDDING,
    EXPERTS,
    HEAD,
    LATENT,
    ROWS,
    SUMMED,
    WITHOUT,
    is_sinks,
    styles_of,
)
from hpcddp.tensors.layout import Span

_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_KEYS_AND_VALUES = ("k_proj", "v_proj", "key", "value", "wk", "wv")
_NORMS_OVER_HEADS = ("q_norm", "k_norm", "q_layernorm", "k_layernorm")
_LARGEST_DEGREE = 64  # to suggest


class Section(NamedTuple):
    """A weight's features, or one of a fused weight's parts. `copies` neighbouring ranks share each slice of it."""

    size: int
    copies: int = 1


@dataclass(frozen=True)
class Cut:
    """How one parameter is sliced."""

    shape: tuple[int, ...]
    dim: int
    sections: tuple[Section, ...]
    degree: int

    def lengths(self) -> list[int]:
        """Of each section on one rank, with the padding that a vocabulary may need."""
        return [-(-section.size * section.copies // self.degree) for section in self.sections]

    @property
    def local_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.dim], sum(self.lengths()), *self.shape[self.dim + 1 :])

    def spans(self, index: int) -> tuple[tuple[Span, ...], ...]:
        """What this tensor rank holds, as a `Layout` has it. The ranks that share an unfused weight are its peers."""
        own, start = [], 0
        for (size, copies), length in zip(self.sections, self.lengths()):
            first, last = (start + min(size, (index // copies + more) * length) for more in (0, 1))
            own.append(Span(first, last, copies, index % copies == 0) if len(self.sections) > 1 else Span(first, last))
            start += size
        return tuple(tuple(own) if dim == self.dim else (Span(0, size),) for dim, size in enumerate(self.shape))


@dataclass
class TensorPlan:
    degree: int
    styles: dict[str, str]  # by module path
    cuts: dict[str, Cut] = field(default_factory=dict)  # by parameter name, under each of its names
    summed: set[str] = field(default_factory=set)  # whole parameters of whose gradient each rank computes a part
    attributes: dict[str, int] = field(default_factory=dict)  # counts of heads and features, as one rank has them
    blocks: list[str] = field(default_factory=list)  # the repeated modules, between which a sequence can be split

    @property
    def local_shapes(self) -> dict[str, tuple[int, ...]]:
        """One rank's shape of each sliced parameter."""
        return {name: cut.local_shape for name, cut in self.cuts.items()}

    def within(self, block: str) -> "TensorPlan":
        """The plan of one block, by its own names."""
        lead = f"{block}."
        styles, cuts, summed, attributes = (
            {name.removeprefix(lead): value for name, value in table.items() if name.startswith(lead)}
            for table in (self.styles, self.cuts, dict.fromkeys(self.summed), self.attributes)
        )
        return TensorPlan(self.degree, styles, cuts, set(summed), attributes, [""])  # type: ignore[arg-type]


class _Indivisible(Exception):
    pass


def plan_tensors(model: nn.Module, degree: int, patterns: Mapping[str, str] | None = None) -> TensorPlan:
    """`patterns` take the place of a Hugging Face model's own plan."""
    styles = styles_of(model, patterns)
    try:
        return _plan(model, degree, styles)
    except _Indivisible as problem:
        working = " or ".join(map(str, _working_degrees(model, styles)))
        fix = (
            f"use {working} where the ranks allow it, or else {WITHOUT}" if working else f"no degree does, so {WITHOUT}"
        )
        raise UsageError(f"--tensor-parallel {degree} does not divide {problem}; {fix}.") from None


def _working_degrees(model: nn.Module, styles: dict[str, str]) -> Iterator[int]:
    for degree in range(2, _LARGEST_DEGREE + 1):
        try:
            _plan(model, degree, styles)
        except _Indivisible:
            continue
        yield degree


def join(path: str, name: str) -> str:
    """A name inside the module at this path, which may be the root."""
    return f"{path}.{name}".lstrip(".")


def _plan(model: nn.Module, degree: int, styles: dict[str, str]) -> TensorPlan:
    plan, experts = TensorPlan(degree, styles), find_experts(model)
    for path, style in styles.items():
        module = model.get_submodule(path)
        if style in (EMBEDDING, HEAD):
            _cut(plan, module, path, 0, (Section(len(module.weight)),))  # type: ignore[arg-type]
        elif style in (SUMMED, LATENT):
            plan.summed.update(name for name, _ in module.named_parameters(path))
        elif style == EXPERTS:
            _cut_experts(plan, experts[path], path)
        elif style == DELTA:
            _cut_delta_net(plan, model, path)
        elif styles.get(path.rpartition(".")[0]) == DELTA and style in COLUMNS:
            continue
        elif style in COLUMNS:
            _cut_linear(plan, model, path, 0, _column_sections(plan, model, path))
        else:
            features = _base(module, path).in_features
            _cut_linear(plan, model, path, 1, (_even(features, 1, degree, f"input features of {path}"),))
        block = _block_around(model, path) if style in (*COLUMNS, *ROWS, EXPERTS) else None
        if block is not None and block not in plan.blocks:
            plan.blocks.append(block)
    plan.summed -= plan.cuts.keys()
    first: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if plan.cuts.get(first.setdefault(id(parameter), name)) != plan.cuts.get(name):
            raise UsageError(
                f"{first[id(parameter)]} and {name} are one tied weight, which the tensor plan splits in two ways; "
                f"give both one style, or {WITHOUT}."
            )
    return plan


def _block_around(model: nn.Module, path: str) -> str | None:
    parts = path.split(".")
    for depth in range(len(parts) - 1):
        if isinstance(model.get_submodule(".".join(parts[:depth])), nn.ModuleList | nn.Sequential):
            return ".".join(parts[: depth + 1])
    return None


def _base(module: nn.Module, path: str) -> nn.Linear:
    """The layer itself, or the one inside a LoRA adapter."""
    base = getattr(module, "base_layer", module)
    if not isinstance(base, nn.Linear) or "weight" not in dict(base.named_parameters(recurse=False)):
        raise UsageError(f"the tensor plan splits {path}, a {type(base).__name__} that is no plain Linear; {WITHOUT}.")
    return base


def _cut(plan: TensorPlan, layer: nn.Module, path: str, dim: int, sections: tuple[Section, ...]) -> None:
    for name, parameter in layer.named_parameters(path, recurse=False):
        if name.endswith(("weight", "bias")) and dim < parameter.dim():
            plan.cuts[name] = Cut(tuple(parameter.shape), dim, sections, plan.degree)


def _cut_linear(plan: TensorPlan, model: nn.Module, path: str, dim: int, sections: tuple[Section, ...]) -> None:
    """Of a LoRA adapter's two matrices, one is cut as the base is. The other takes part in every rank's slice."""
    module = model.get_submodule(path)
    base = _base(module, path)
    for inner, layer in module.named_modules(prefix=path):
        if layer is base or f".{'lora_A' if dim else 'lora_B'}." in inner:
            _cut(plan, layer, inner, dim, sections)
        else:
            plan.summed.update(name for name, _ in layer.named_parameters(inner, recurse=False))


def _cut_experts(plan: TensorPlan, experts: Experts, path: str) -> None:
    names = {id(parameter): name for name, parameter in experts.outer.named_parameters(path)}
    _even(experts.sizes[2], 1, plan.degree, f"inner features of each expert in {path}")
    for weight, dim, parts in expert_cuts(experts):
        if dim is None:
            plan.summed.add(names[id(weight)])
        else:
            sections = (Section(weight.shape[dim] // parts),) * parts
            plan.cuts[names[id(weight)]] = Cut(tuple(weight.shape), dim, sections, plan.degree)


def _cut_delta_net(plan: TensorPlan, model: nn.Module, path: str) -> None:
    """Each rank gets some value heads, with the key heads and the channels of the convolution that they read."""
    net: Any = model.get_submodule(path)
    heads = _even(net.num_v_heads, 1, plan.degree, f"value heads of {path}")
    keys, values = _key_heads(plan, net, path, net.key_dim, net.key_dim // net.num_k_heads), Section(net.value_dim)
    if hasattr(net, "in_proj_qkvz"):  # which has all four side by side for each key head
        _even(net.num_k_heads, 1, plan.degree, f"key heads of {path}")
    for name, layer in net.named_children():
        if plan.styles.get(inner := join(path, name)) in COLUMNS:
            whole = (Section(_base(layer, inner).out_features),)
            _cut_linear(plan, model, inner, 0, (keys, keys, values) if name == "in_proj_qkv" else whole)
    _cut(plan, net.conv1d, join(path, "conv1d"), 0, (keys, keys, values))
    plan.summed.update(name for name, _ in net.named_parameters(path))
    for name, parameter in net.named_parameters(path, recurse=False):
        plan.cuts[name] = Cut(tuple(parameter.shape), 0, (heads,), plan.degree)
    own = {name: getattr(net, name) * keys.copies // plan.degree for name in ("num_k_heads", "key_dim")}
    own |= {name: getattr(net, name) // plan.degree for name in ("num_v_heads", "value_dim")}
    own |= dict.fromkeys(("conv_dim", "conv1d.groups"), 2 * own["key_dim"] + own["value_dim"])
    plan.attributes |= {join(path, name): size for name, size in own.items()}


def _even(features: int, unit: int, degree: int, what: str) -> Section:
    if features // unit % degree:
        raise _Indivisible(f"the {features // unit} {what}")
    return Section(features)


def _column_sections(plan: TensorPlan, model: nn.Module, path: str) -> tuple[Section, ...]:
    """An attention layer is cut between heads, and with fewer key and value heads than ranks, those are repeated."""
    owner, _, name = path.rpartition(".")
    parent, degree, style = model.get_submodule(owner), plan.degree, plan.styles[path]
    features = _base(model.get_submodule(path), path).out_features
    if style == "colwise_gather_output":
        return (_even(features, 1, degree, f"output features of {path}"),)
    children = [join(owner, child) for child, _ in parent.named_children()]
    rows = [child for child in children[children.index(path) :] + children if plan.styles.get(child) == "rowwise"]
    width = _base(model.get_submodule(rows[0]), rows[0]).in_features if rows else features
    counts = {key: vars(parent)[key] for key in _HEAD_COUNTS if isinstance(vars(parent).get(key), int)}
    head = vars(parent).get("head_dim") or (width // next(iter(counts.values())) if counts else 1)
    sections: tuple[Section, ...]
    if plan.styles.get(owner) == LATENT:  # whose queries, keys and values each have their own size
        sections = (_even(features, features // (width // head), degree, f"attention heads of {owner}"),)
    elif head == 1 or features % head or (style == "packed_colwise" and "head_dim" not in vars(parent)):
        parts = features // width if style == "packed_colwise" else 1
        sections = (_even(features // parts, 1, degree, f"output features of {path}"),) * parts
    elif style == "packed_colwise":
        shared = _key_heads(plan, parent, owner, (features - width) // 2, head)
        sections = (_even(width, head, degree, f"attention heads of {owner}"), shared, shared)
    elif name in _KEYS_AND_VALUES:
        sections = (_key_heads(plan, parent, owner, features, head),)
    else:
        sections = (_even(features, head, degree, f"attention heads of {owner}"),)
    for key, count in counts.items():
        plan.attributes[join(owner, key)] = _even(count, 1, degree, f"attention heads of {owner}").size // degree
    if groups := vars(parent).get("num_key_value_groups"):  # for a layer that takes its keys from an earlier one
        plan.attributes.setdefault(join(owner, "num_key_value_groups"), min(groups, width // head // degree))
    for key, parameter in parent.named_parameters(owner, recurse=False):
        if is_sinks(key):
            plan.cuts[key] = Cut(tuple(parameter.shape), 0, (Section(len(parameter)),), degree)
    for child in set(children).intersection(join(owner, norm) for norm in _NORMS_OVER_HEADS):
        plan.summed.update(key for key, _ in model.get_submodule(child).named_parameters(child))
    return sections


def _key_heads(plan: TensorPlan, attention: nn.Module, path: str, features: int, head: int) -> Section:
    heads = features // head
    copies = plan.degree // heads if plan.degree % heads == 0 else 1
    _even(features * copies, head, plan.degree, f"key and value heads of {path}, nor do they divide it")
    if "num_key_value_heads" in vars(attention):
        plan.attributes[join(path, "num_key_value_heads")] = heads * copies // plan.degree
    if "num_key_value_groups" in vars(attention):
        plan.attributes[join(path, "num_key_value_groups")] = vars(attention)["num_key_value_groups"] // copies
    return Section(features, copies)
