"""docs/options.md: every command's and built-in workload's options, as `--help` has them."""

import argparse
from contextlib import suppress
from unittest import mock

from hpcddp.cli import COMMANDS, main
from hpcddp.cli.parser import Parser
from hpcddp.compare.runs import GRADIENT_NOISE, TOLERANCES
from hpcddp.workloads import loading
from tests.pages.markdown import page, prose, table


class Found(Exception):
    pass


def parser_of(command):
    """Most commands build their parser inside `main`, so it is caught as it is about to print its help."""
    with mock.patch.object(Parser, "format_help", autospec=True, side_effect=Found) as shown, suppress(Found):
        main([command, "--help"])
    return shown.call_args.args[0]


def spelling(action):
    if not action.option_strings:
        return f"`{action.metavar or action.dest.upper()}`"
    value = "|".join(action.choices or ()) or action.metavar or action.dest.upper()
    value = "" if action.nargs == 0 else f" [{value}]" if action.nargs == argparse.OPTIONAL else f" {value}"
    return ", ".join(f"`{flag}{value}`" for flag in action.option_strings)


def options_table(actions):
    rows = [(spelling(each), prose(each.help.replace("%%", "%"))) for each in actions if each.dest != "help"]
    return table(["Option", "Meaning"], rows)


def tolerances():
    yield "The defaults for two runs follow as `rtol`, `atol`. G is the largest gradient; the larger `atol` counts."
    rows = []
    for precision, kinds in TOLERANCES.items():
        noise = {"grads": f" or {GRADIENT_NOISE[precision]:g} G"}
        rows.append([precision, *(f"{rtol:g}, {atol:g}{noise.get(kind, '')}" for kind, (rtol, atol) in kinds.items())])
    yield table(["Precision", *TOLERANCES["fp32"]], rows)


def command_section(command):
    parser = parser_of(command)
    yield f"## {command}"
    if command != "train":
        yield from map(prose, parser.description.split("\n\n"))
        yield options_table(parser._actions)
        if command == "compare":
            yield from tolerances()
        return
    for group in parser._action_groups:
        if group._group_actions:
            yield from [] if group is parser._optionals else [f"### {group.title.capitalize()}"]
            yield options_table(group._group_actions)


def workload_section(name):
    cls = loading.load_class(name)
    return f"## {name}", prose(cls.__doc__), options_table(loading.flag_parser(cls)._actions)


def text():
    commands = [(f"[`{name}`](#{name})", about) for name, about in COMMANDS.items()]
    workloads = ", ".join(f"[`{name}`](#{name})" for name in loading.BUILT_IN)
    first, *others = COMMANDS
    return page(
        "Commands and options",
        "the program's `--help`",
        table(["Command", "Does"], commands),
        f"Each built-in workload adds options to those of `train`: {workloads}.",
        *command_section(first),
        *(part for name in reversed(loading.BUILT_IN) for part in workload_section(name)),
        *(part for command in others for part in command_section(command)),
    )
