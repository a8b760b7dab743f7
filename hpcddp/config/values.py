"""From a file's settings to the values of the core options and of a workload's fields."""

import argparse
import dataclasses
import difflib
import enum
import json
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from hpcddp.config.files import Setting, config_paths, read_settings
from hpcddp.config.flags import converter, field_types
from hpcddp.config.options import EXCLUSIVE, Options
from hpcddp.errors import UsageError

_SPELLINGS = {"yes": "true", "on": "true", "no": "false", "off": "false", ".inf": "inf", "-.inf": "-inf"}


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Core options, of which later ones win: `epochs` also over an earlier `steps`, which says the same thing."""
    values: dict[str, Any] = {}
    for layer in layers:
        replaced = [pair for pair in EXCLUSIVE if any(layer.get(name) is not None for name in pair)]
        values = {name: value for name, value in values.items() if not any(name in pair for pair in replaced)}
        values |= layer
    return values


def core_values(settings: Iterable[Setting], names: Collection[str]) -> dict[str, Any]:
    """`names` are those that mean a core option beside this workload."""
    return _values(Options, [each for each in settings if _is_core(each, names)])


def peek(words: Sequence[str], names: Collection[str]) -> dict[str, Any]:
    """What `--config` seems to give of these core options. Mistakes are reported by whoever reads it in full."""
    values: dict[str, Any] = {}
    for path in config_paths(words):
        with suppress(UsageError):
            if path.is_file() or path.is_dir():  # a pipe can be read only once
                values |= core_values([each for each in read_settings(path) if each.name in names], names)
    return values


def field_values_from(settings: Iterable[Setting], cls: type, core_names: Collection[str]) -> dict[str, Any]:
    """The workload's fields. Refuses a setting that is neither one of those nor a core option."""
    own, types = [each for each in settings if not _is_core(each, core_names)], field_types(cls)
    for setting in own:
        if setting.name not in types:
            raise _unknown(setting, cls, [*types, *(core_names if setting.owner == "either" else ())])
    return _values(cls, own)


def check_repeated(workload: Any, settings: Iterable[Setting]) -> None:
    """Refuse a workload that has not come out as a run recorded it, though it was given the recorded fields."""
    recorded = [each for each in settings if each.recorded and each.owner == "workload"]
    for name in _values(type(workload), recorded):
        setting = next(each for each in reversed(recorded) if each.name == name)
        if (now := _as_json(getattr(workload, name))) != setting.value:
            raise UsageError(
                f"{setting.where} has {name} = {setting.value}, of which {type(workload).__name__} makes {now}, so "
                f"this would be another run; give the run's original value with --set {name}=VALUE."
            )


def _is_core(setting: Setting, names: Collection[str]) -> bool:
    if setting.owner == "core":
        return setting.name in field_types(Options)
    return setting.owner == "either" and setting.name in names


def _unknown(setting: Setting, cls: type, known: list[str]) -> UsageError:
    close = difflib.get_close_matches(setting.name.lower().replace("learning_rate", "lr"), known, 1)
    if setting.owner == "core":
        fix = "a later release wrote it, so upgrade hpcddp."
    elif isinstance(setting.value, dict) and not difflib.get_close_matches(setting.name, known, 1, 0.8):
        fix = "options have no sections, so write those under it without indentation."
    elif close:
        fix = f"did you mean {close[0].replace('_', '-')}?"
    else:
        fix = f"its fields are {', '.join(field_types(cls)) or 'none'}. See `hpcddp --help`."
    what = "a field" if setting.owner == "workload" else "an option of train or"
    return UsageError(f"{setting.where}: {setting.name} is not {what} of the workload {cls.__name__}; {fix}")


def _as_json(value: Any) -> Any:
    """As a run records it."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def _values(cls: type, settings: list[Setting]) -> dict[str, Any]:
    specs, hints, values = {spec.name: spec for spec in dataclasses.fields(cls)}, field_types(cls), {}
    for setting in settings:
        spec, hint = specs[setting.name], hints[setting.name]
        default = spec.default if spec.default_factory is dataclasses.MISSING else spec.default_factory()
        if setting.recorded and default is not dataclasses.MISSING and _left_at_default(setting, hint, default):
            continue
        try:
            optional = default is None or "None" in str(spec.type) or "Optional" in str(spec.type)
            values[setting.name] = None if optional and setting.value is None else _convert(setting, hint)
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"{setting.where}: {setting.name}: {error}.") from None
    return values


def _left_at_default(setting: Setting, hint: Any, default: Any) -> bool:
    """A function or another object is recorded only as its description, and no flag can have set it."""
    return bool(_as_json(default) == setting.value) or not (_takes_text(hint) or _takes_data(hint, default))


def _takes_text(hint: Any) -> bool:
    origin = typing.get_origin(hint) or hint
    if origin in (list, tuple, Sequence):
        return all(item is Ellipsis or _takes_one(item) for item in typing.get_args(hint))
    return _takes_one(hint)


def _takes_one(hint: Any) -> bool:
    return (
        hint in (bool, int, float, str, Path) or typing.get_origin(hint) is Literal or isinstance(hint, enum.EnumMeta)
    )


def _takes_data(hint: Any, default: Any = None) -> bool:
    plain = default is None or isinstance(default, str | int | float | list | tuple | dict)
    return plain and (typing.get_origin(hint) or hint) in (Any, dict, Mapping, list, tuple, Sequence)


def _convert(setting: Setting, hint: Any) -> Any:
    text, origin = setting.text, typing.get_origin(hint) or hint
    if setting.value is None:
        raise argparse.ArgumentTypeError("it has no value; give one, or remove it")
    if not _takes_text(hint) and _takes_data(hint):
        return tuple(setting.value) if origin is tuple and isinstance(setting.value, list) else setting.value
    if text is None:
        raise argparse.ArgumentTypeError("it takes a value or a list of values, and nothing nested")
    if isinstance(text, str):
        return _from_text(text, hint)
    if origin in (list, tuple, Sequence):
        kinds = [item for item in typing.get_args(hint) if item is not Ellipsis] or [Any]
        items = [
            setting.value[index] if kinds == [Any] else _from_text(each, kinds[index % len(kinds)])
            for index, each in enumerate(text)
        ]
        return items if origin is list else tuple(items)
    if hint is not str or any("," in each for each in text):
        raise argparse.ArgumentTypeError("it takes one value, and not this list")
    return ",".join(text)  # as the flag lists files, patterns or numbers


def _from_text(text: str, hint: Any) -> Any:
    if isinstance(hint, enum.EnumMeta):  # a run records a member as JSON would
        members: Mapping[str, Any] = hint.__members__
        recorded = {str(_as_json(member)): name for name, member in members.items()}
        text = text if text in members else recorded.get(text, text)
    elif hint is bool or (hint is not str and text.lower().endswith(".inf") and hint is not Path):
        text = _SPELLINGS.get(text.lower(), text.lower())
    return converter(hint)(text)
