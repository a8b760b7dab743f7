"""`hpcddp train`."""

from collections.abc import Collection
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from hpcddp.cli import COMMANDS
from hpcddp.cli.launched import asks_for_help, launch, option_parser, options_from, show_help
from hpcddp.cli.parser import Parser
from hpcddp.config.flags import RESERVED
from hpcddp.config.options import Options, flag
from hpcddp.launch import signals
from hpcddp.workloads import loading

if TYPE_CHECKING:
    from hpcddp.launch.job import Job

DESCRIPTION = (
    "Train a workload on every rank and check that the result is right.\n\ncommands (each has its own --help):\n"
    + "\n".join(f"  {name:<9}{about}" for name, about in COMMANDS.items())
    + "\n\nA workload's fields are options too; `--workload NAME --help` lists them."
)


def make_parser(names: Collection[str] | None = None) -> Parser:
    """With the flags of these core options, or of all."""
    parser = option_parser("train", DESCRIPTION, names, usage="[mpirun -n N] hpcddp [train] [options]")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="set a field of the workload")
    return parser


def _help(spec: str | None) -> str:
    if spec is None:
        return make_parser().format_help()
    cls = loading.load_class(spec)
    return make_parser(loading.core_option_names(cls)).format_help() + "\n" + loading.flag_parser(cls).format_help()


def _has_unreserved_flag(words: list[str]) -> bool:
    """Whether some word is a core flag that only the workload's class can tell from a field of its own."""
    names = [spec.name for spec in fields(Options) if spec.name not in RESERVED]
    flags = {flag(prefix + name) for name in names for prefix in ("", "no_")}
    return any(word.partition("=")[0] in flags for word in words)


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    parser = make_parser(RESERVED)
    if asks_for_help(argv):
        return show_help(lambda: _help(getattr(parser.parse_known_args(argv)[0], "workload", None)))
    signals.listen()

    def parse() -> tuple[Options, tuple[list[str], list[str]]]:
        parsed, rest = parser.parse_known_args(argv)
        return options_from(parsed), (rest, parsed.set)

    def work(job: "Job", options: Options, rest: tuple[list[str], list[str]]) -> int:
        from hpcddp.training.startup import train

        flags, assignments = rest

        def complete_options() -> Options:
            nonlocal flags
            values, flags = loading.take_core_flags(loading.load_class(options.workload), flags)
            return replace(options, **values)

        def load_workload() -> object:
            return loading.instantiate(loading.load_class(options.workload), flags, assignments)

        # A workload's file may expect the device to be open, so it is imported earlier only where that is needed.
        early = complete_options if _has_unreserved_flag(flags) else None
        status = train(job, options, load_workload, complete_options=early).result.exit_status
        assert status is not None
        return status

    return launch(parse, work)
