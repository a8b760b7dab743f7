"""What a command leaves open of its layout, and a layout as options again. It needs no torch."""

from dataclasses import replace
from typing import Any

from hpcddp.config.options import DEFAULT_BATCH_SIZE, Options, flag
from hpcddp.config.settings import EngineConfig

LAYOUT_OPTIONS = (
    "strategy",
    "shard_size",
    "tensor_parallel",
    "sequence_parallel",
    "stages",
    "microbatches",
    "activation_checkpointing",
    "keep_activations",
)


def fixed_config(options: Options) -> EngineConfig:
    """The layout with nothing added to what the user fixed. It decides the global batch, whichever layout is taken."""
    if options.strategy == "auto":
        options = replace(options, strategy="fsdp" if options.shard_size else "ddp")
    if options.tensor_parallel is None:
        options = replace(options, sequence_parallel=False)
    return EngineConfig.from_options(options)


def global_batch_size(options: Options, ranks: int) -> int:
    """The samples of a step."""
    data_size = fixed_config(options).mesh(ranks).data_size
    return options.global_batch_size or (options.batch_size or DEFAULT_BATCH_SIZE) * data_size


def layout_of(config: EngineConfig) -> dict[str, Any]:
    """The values of the options that a plan chooses among."""
    return {name: getattr(config, name) for name in LAYOUT_OPTIONS}


def keeps_fixed(layout: dict[str, Any], options: Options) -> bool:
    """Whether the layout has every value that the user gave."""
    given = {name: getattr(options, name) for name in LAYOUT_OPTIONS}
    fixed = {name: value for name, value in given.items() if value and value != "auto"}
    if options.balance is not None:
        fixed["stages"] = fixed_config(options).stage_count(1)
    layout = layout | {"stages": layout["stages"] or 1}
    return all(layout[name] == value for name, value in fixed.items())


def layout_words(config: EngineConfig) -> list[str]:
    """The options that give this layout, without those that change nothing."""
    plain = layout_of(EngineConfig())
    if config.strategy != "pipeline":
        plain["microbatches"] = config.stages or 1
    words, layout = ["--strategy", config.strategy], layout_of(config)
    if config.keep_activations:  # which says it too
        del layout["activation_checkpointing"]
    for name, value in layout.items():
        if value is True:
            words.append(flag(name))
        elif name != "strategy" and value and value != plain[name]:
            words += [flag(name), str(value)]
    return words
