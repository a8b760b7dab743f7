"""Dataclass fields as command-line flags, for the core options and for a workload's."""

import argparse
import dataclasses
import enum
import inspect
import sys
import types
import typing
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

from hpcddp.config.options import flag

Converter = Callable[[str], Any]


# The core options of the first release. A workload may have a field with the name of any later one, whose flag
# then keeps meaning that field, so nothing is ever added here.
RESERVED = frozenset(
    "workload backend transport interface out strategy microbatches stages balance pipeline_schedule shard_size "
    "activation_checkpointing steps epochs batch_size global_batch_size seed deterministic workers optimizer lr "
    "momentum weight_decay warmup_steps schedule clip_norm clip_norm_type precision compile profile precompile "
    "cacheset compare_params parity_every cleanup snapshot_limit ignore_tensors audit reference on_mismatch "
    "checkpoint_every keep resume resume_from skip_steps stall_timeout startup_timeout log_interval eval_every "
    "tensorboard set help".split()
)


def field_types(cls: type) -> dict[str, Any]:
    """The type of each field that the constructor takes, without `| None`."""
    found = {}
    for spec in dataclasses.fields(cls):
        hint = _resolve(cls, spec)
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = next(option for option in typing.get_args(hint) if option is not type(None))
        if spec.init:
            found[spec.name] = hint
    return found


@cache
def _resolve(cls: type, spec: "dataclasses.Field[Any]") -> Any:
    """One field's annotation, which may name what is imported only for the type checker."""
    owner = next(base for base in cls.__mro__ if spec.name in inspect.get_annotations(base))
    usual = {name: getattr(typing, name) for name in typing.__all__} | {"Path": Path, "Sequence": Sequence}
    names = usual | dict(vars(owner)) | getattr(sys.modules.get(owner.__module__), "__dict__", {})
    alone = type("Field", (), {"__annotations__": {spec.name: spec.type}})
    try:
        return typing.get_type_hints(alone, names, names)[spec.name]
    except (NameError, AttributeError, TypeError):
        return Any if spec.default is None or spec.default is dataclasses.MISSING else type(spec.default)


def converter(hint: Any) -> Converter:
    """A function from text to a value of this type. It raises `ArgumentTypeError` with the rule."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Literal:
        return _one_of({str(choice): choice for choice in arguments})
    if hint is bool:
        return _one_of({"true": True, "false": False, "True": True, "False": False, "1": True, "0": False})
    if isinstance(origin, type) and issubclass(origin, enum.Enum):
        return _one_of(dict(origin.__members__))
    if origin in (list, tuple, Sequence):
        items = [converter(item) for item in arguments if item is not Ellipsis] or [str]
        build = list if origin is list else tuple
        return lambda text: build(items[i % len(items)](part) for i, part in enumerate(text.split(",")) if part)
    if hint in (str, Any, Path):
        return Path if hint is Path else str

    def convert(text: str) -> Any:
        if hint not in (int, float):
            raise argparse.ArgumentTypeError(f"a {hint} cannot be given as text; change the field's default instead")
        try:
            return hint(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (hint is int)}number") from None

    return convert


def _one_of(choices: dict[str, Any]) -> Converter:
    def convert(text: str) -> Any:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return choices[text]

    return convert


def add_flags(
    parser: argparse.ArgumentParser, cls: type, names: Collection[str], title: str = "", negatable: bool = False
) -> None:
    """Add a flag for each named field. One that is not given stays out of the parsed namespace.

    A core switch that is off by default has a --no- form only if `negatable`.
    """
    hints = field_types(cls)
    groups: dict[str, Any] = {}
    for spec in dataclasses.fields(cls):
        if spec.name not in names:
            continue
        heading, hint = title or spec.metadata["group"], hints[spec.name]
        if heading not in groups:
            groups[heading] = parser.add_argument_group(heading)
        text = str(spec.metadata.get("help", ""))
        if spec.default is not None and spec.default is not False and spec.default is not dataclasses.MISSING:
            text += f" (default {'on' if spec.default is True else spec.default})"
        settings: dict[str, Any] = {"default": argparse.SUPPRESS, "help": text.strip().replace("%", "%%")}
        if hint is bool:
            one_way = spec.default is False and not (title or negatable)
            settings["action"] = "store_true" if one_way else argparse.BooleanOptionalAction
        else:
            choices = "|".join(map(str, typing.get_args(hint))) if typing.get_origin(hint) is Literal else ""
            settings |= {"type": converter(hint), "metavar": choices or {int: "N", float: "X"}.get(hint, "TEXT")}
        if spec.name == "profile" and not title:
            settings |= {"nargs": "?", "const": "0", "metavar": "RANKS"}
        groups[heading].add_argument(flag(spec.name), dest=spec.name, **settings)
