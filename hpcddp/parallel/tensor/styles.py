"""Which modules are split, and in which style: a Hugging Face model's own plan, or the user's."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from hpcddp.errors import UsageError
from hpcddp.parallel.experts import find_experts
from hpcddp.parallel.tensor.encoder_plans import encoder_plan
from hpcddp.parallel.tensor.experts import can_split
from hpcddp.parallel.tensor.mixers import is_delta_net, known_styles

COLUMNS = ("colwise", "packed_colwise", "colwise_gather_output")
ROWS = ("rowwise", "rowwise_split_input")
EMBEDDING, HEAD, SUMMED = "embedding_rowwise", "vocabulary_head", "replicated_with_grad_allreduce"
EXPERTS = "experts"
# Of a module around split layers. Every rank computes its other weights' results whole, and uses them for its heads.
LATENT, DELTA = "latent_attention", "delta_net"
_INTO_LATENT = "mla_kv_a_proj"  # transformers' mark on a layer of latent attention
STYLES = (*COLUMNS, *ROWS, EMBEDDING, SUMMED, EXPERTS, _INTO_LATENT, "replicate")
_OLDER_NAMES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}
WITHOUT = "use --strategy fsdp without --tensor-parallel"


def styles_of(model: nn.Module, patterns: Mapping[str, str] | None) -> dict[str, str]:
    """The style of each module that has one, by path."""
    modules = dict(model.named_modules())
    names = [*modules, *dict(model.named_parameters())]
    experts = [path for path, each in find_experts(model).items() if can_split(each)]
    styles: dict[str, str] = {}
    if patterns is None:  # what a model's own plan says of its experts is for transformers' ways of computing them
        styles = dict.fromkeys(experts, EXPERTS)
        names = [name for name in names if not f"{name}.".startswith(tuple(f"{path}." for path in experts))]
        names = [name for name in names if name in modules or not is_sinks(name)]  # which follow their heads
    for pattern, given in (_own_patterns(model) if patterns is None else patterns).items():
        expression = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+"))
        matched, style = list(filter(expression.fullmatch, names)), _OLDER_NAMES.get(given, given)
        if patterns is not None and not matched:
            raise UsageError(
                f"tensor_plan has {pattern!r}, which is no module; write its whole path, with * for a part."
            )
        if matched and (style not in STYLES or matched[0] not in modules):
            raise UsageError(
                f"the tensor plan splits {matched[0]} as {given!r}, and hpcddp splits only modules, in the styles "
                f"{', '.join(STYLES)}. Give a tensor_plan of your own, or {WITHOUT}."
            )
        if style == EXPERTS and (others := [path for path in matched if path not in experts]):
            raise UsageError(
                f"the tensor plan splits {others[0]} as {EXPERTS!r}, which is only for the stacked experts of a "
                "Hugging Face model; split its linear layers as 'colwise' and 'rowwise'."
            )
        styles |= dict.fromkeys(matched, style)
    if patterns is None and any(hasattr(type(module), "tp_plan") for module in modules.values()):
        styles |= known_styles(model, common=not any(style in ROWS for style in styles.values()))
        styles |= {path: DELTA for path, module in modules.items() if is_delta_net(module)}
    for path in [path for path, style in styles.items() if style == _INTO_LATENT]:
        styles |= {path: "replicate", path.rpartition(".")[0]: LATENT}
    if patterns is None and not any(style in ROWS for style in styles.values()):
        raise UsageError(
            f"{type(model).__name__} comes with no plan for tensor parallelism. Add a method tensor_plan(model) that "
            f"maps module patterns to 'colwise' and 'rowwise', or {WITHOUT}."
        )
    _add_vocabulary(modules, styles, from_model=patterns is None)
    return {path: styles[path] for path in modules if styles.get(path, "replicate") != "replicate"}


def is_sinks(name: str) -> bool:
    """Whether an attention layer's own parameter of this name has a score for each head that attends to nothing."""
    return "sink" in name.rpartition(".")[2]


def _own_patterns(model: nn.Module) -> dict[str, str]:
    patterns: dict[str, str] = {}
    module: Any
    for path, module in model.named_modules():
        plan = (module.tp_plan or encoder_plan(module)) if hasattr(type(module), "tp_plan") else {}
        patterns |= {f"{path}.{pattern}".lstrip("."): style for pattern, style in plan.items()}
    return patterns


def _add_vocabulary(modules: dict[str, nn.Module], styles: dict[str, str], from_model: bool) -> None:
    """The embedding and the output layer are split together with whatever shares their weight, or stay whole."""
    with_rows = {path.rpartition(".")[0] for path, style in styles.items() if style in ROWS}
    for path, style in styles.items():
        if style == "colwise_gather_output" and path.rpartition(".")[0] not in with_rows:
            styles[path] = HEAD
    owner = next((module for module in modules.values() if hasattr(type(module), "get_input_embeddings")), None)
    if from_model and owner is not None:
        table = owner.get_input_embeddings()  # type: ignore[operator]
        styles |= {path: EMBEDDING for path, module in modules.items() if module is table}
        styles |= {path: EMBEDDING for path in modules if path.endswith(".embed_tokens_per_layer")}
    for path in [path for path, style in styles.items() if style in (EMBEDDING, HEAD)]:
        weights = set(map(id, modules[path].parameters()))
        sharing = [other for other, module in modules.items() if weights & set(map(id, module.parameters(False)))]
        if all(_splits_by_vocabulary(modules[other]) for other in [path, *sharing]):
            styles |= {other: EMBEDDING if isinstance(modules[other], nn.Embedding) else HEAD for other in sharing}
        else:  # as under a LoRA adapter
            styles |= dict.fromkeys([path, *sharing], "replicate")


def _splits_by_vocabulary(module: nn.Module) -> bool:
    if isinstance(module, nn.Embedding):
        return module.max_norm is None and not module.sparse and not module.scale_grad_by_freq
    return type(module) is nn.Linear
