"""Which layers of a model get LoRA adapters, in the words of peft's configuration."""

from collections.abc import Collection
from typing import Any

from torch import nn

from hpcddp.config.options import parse_patterns
from hpcddp.errors import UsageError, name_some
from hpcddp.launch.logs import log
from hpcddp.parallel.blocks import count_parameters
from hpcddp.parallel.experts import DOWN, find_experts
from hpcddp.parallel.routers import find_routers
from hpcddp.workloads.llm.embeddings import token_layers

_STACKED = dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj") | {"w2": DOWN}  # as files name them


def choose_targets(model: Any, option: str | None) -> dict[str, Any]:
    """For `--lora-targets`. Without names, it is every linear layer of the text model's blocks, but the routers."""
    if option == "peft":
        return {}
    linear = linear_layers(model)
    if option and option != "all-linear":
        return _named_targets(model, parse_patterns(option), linear)
    layers: dict[str, str] = {}
    experts: set[str] = set()
    blocks = _text_blocks(model)
    for number, block in model.get_submodule(blocks).named_children():
        for name, module in block.named_modules():
            if (path := f"{blocks}.{number}.{name}") in linear and _takes_adapter(block, name):
                layers[path] = name
            elif type(module).__name__.endswith("Experts"):  # whose matrices are stacked in one parameter
                experts.update(key for key, weight in module.named_parameters(name, False) if weight.dim() == 3)
    # Servers expect bare names such as down_proj. Beside experts, peft would take those to mean theirs too.
    names = sorted({name if experts else name.rpartition(".")[2] for name in layers.values()})
    return {
        "target_modules": names,
        "target_parameters": sorted(experts) or None,
        "exclude_modules": also_matching(model, names, layers),
    }


def _named_targets(model: Any, names: list[str], linear: Collection[str]) -> dict[str, Any]:
    """A name may also be that of the experts' matrices: as the model has them, or as its files do."""
    routers = {router.path for router in find_routers(model)}
    stacks = {f"{path}.{name}" for path, experts in find_experts(model).items() for name in (experts.up, DOWN)}
    by_peft = _taken_for_experts(model, names) if stacks else []
    modules, parameters = [], set()
    for name in names:
        layers = [path for path in linear if _matches(path, [name])]
        if routers.intersection(layers):
            raise UsageError(f"--lora-targets {name} is a router, which takes no adapter in this family; drop it.")
        if by_peft is not None and (layers or name in by_peft):
            modules.append(name)
            continue
        lead, dot, last = name.rpartition(".")
        own = [path for path in stacks if _matches(path, [name, f"{lead}{dot}{_STACKED.get(last)}"])]
        if not (own or layers):  # peft passes over it, if another name matches
            known = name_some(sorted({path.rpartition(".")[2] for path in [*linear, *stacks]}), 12)
            raise UsageError(f"--lora-targets {name} names no linear layer; use all-linear, or some of {known}.")
        # With its parent's name, peft does not take a layer's name for the experts' too.
        modules += sorted({".".join(path.split(".")[-max(2, name.count(".") + 1) :]) for path in layers})
        parameters |= {".".join(path.split(".")[-max(2, name.count(".") + 1) :]) for path in own}
    halves = [name for name in names if _STACKED.get(name) == "gate_up_proj"]
    if len(halves) == 1 and any(name.endswith("gate_up_proj") for name in parameters):
        log.warning(f"the experts' {halves[0]} is one half of their gate_up_proj, and all of that is adapted.")
    return {"target_modules": modules} | ({"target_parameters": sorted(parameters)} if parameters else {})


def _taken_for_experts(model: Any, names: list[str]) -> list[str] | None:
    """The names that peft itself turns into parameters in this family. None if it would refuse them."""
    import peft

    config = peft.LoraConfig(target_modules=names)
    try:
        from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

        convert_peft_config_for_transformers(config, model, None)
    except ImportError:  # an older peft turns none
        return []
    except ValueError:  # half of a fused matrix
        return None
    return [name for name in names if name not in (config.target_modules or ())]


def also_matching(model: nn.Module, names: Collection[str], meant: Collection[str]) -> list[str] | None:
    """The modules that have one of the names and are not meant, such as a vision tower's."""
    return [path for path, _ in model.named_modules() if _matches(path, names) and path not in meant] or None


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By path. GPT-2's are of a class of their own, with transposed weights."""
    from transformers.pytorch_utils import Conv1D

    return {path: layer for path, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}


def _matches(path: str, names: Collection[str]) -> bool:
    return any(f".{path}".endswith(f".{name}") for name in names)


def _text_blocks(model: Any) -> str:
    """The path of the largest list of modules that is beside the input embedding, or else nearest to it."""
    owner = token_layers(model)[0]
    while owner:
        owner = owner.rpartition(".")[0]
        modules = model.get_submodule(owner).named_modules(prefix=owner)
        if lists := {path: count_parameters(each) for path, each in modules if isinstance(each, nn.ModuleList)}:
            return max(lists, key=lists.__getitem__)
    raise UsageError(f"{type(model).__name__} has no list of blocks to adapt; name its layers in --lora-targets.")


def _takes_adapter(block: nn.Module, name: str) -> bool:
    parent = block
    for part in name.split("."):
        if "router" in part or (part.endswith("gate") and hasattr(parent, "experts")):
            return False
        if part in ("out_proj", "dt_proj") and type(parent).__name__.endswith("Mixer"):
            return False  # a Mamba layer reads these weights without calling them, so an adapter would do nothing
        parent = parent.get_submodule(part)
    return True
