"""Dataclass fields as command-line flags, for the core options and for a workload's."""

import argparse
import dataclasses
import enum
import types
import typing
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Literal

from hpcddp.config.options import flag

Converter = Callable[[str], Any]


def field_types(cls: type) -> dict[str, Any]:
    """The type of each field that the constructor takes, without `| None`."""
    try:
        hints = typing.get_type_hints(cls)
    except NameError:  # an annotation names something imported only for the type checker
        hints = {}
    found = {}
    for spec in dataclasses.fields(cls):
        hint = hints.get(spec.name, Any if spec.default in (None, dataclasses.MISSING) else type(spec.default))
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = next(option for option in typing.get_args(hint) if option is not type(None))
        if spec.init:
            found[spec.name] = hint
    return found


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


def add_flags(parser: argparse.ArgumentParser, cls: type, names: Collection[str], title: str = "") -> None:
    """Add a flag for each named field. One that is not given stays out of the parsed namespace."""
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
            settings["action"] = "store_true" if spec.default is False and not title else argparse.BooleanOptionalAction
        else:
            choices = "|".join(map(str, typing.get_args(hint))) if typing.get_origin(hint) is Literal else ""
            settings |= {"type": converter(hint), "metavar": choices or {int: "N", float: "X"}.get(hint, "TEXT")}
        if spec.name == "profile" and not title:
            settings |= {"nargs": "?", "const": "0", "metavar": "RANKS"}
        groups[heading].add_argument(flag(spec.name), dest=spec.name, **settings)
