"""`hpcddp train`."""

from typing import TYPE_CHECKING

from hpcddp.cli import COMMANDS
from hpcddp.cli.launched import asks_for_help, launch, option_parser, options_from, show_help
from hpcddp.cli.parser import Parser
from hpcddp.config.options import Options
from hpcddp.launch import signals
from hpcddp.workloads import loading

if TYPE_CHECKING:
    from hpcddp.launch.job import Job

DESCRIPTION = (
    "Train a workload on every rank and check that the result is right.\n\ncommands (each has its own --help):\n"
    + "\n".join(f"  {name:<9}{about}" for name, about in COMMANDS.items())
    + "\n\nA workload's fields are options too; `--workload NAME --help` lists them."
)


def make_parser() -> Parser:
    parser = option_parser("train", DESCRIPTION, usage="[mpirun -n N] hpcddp [train] [options]")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="set a field of the workload")
    return parser


def main(argv: list[str]) -> int:
    parser = make_parser()
    if asks_for_help(argv):
        spec = getattr(parser.parse_known_args(argv)[0], "workload", None)
        return show_help(
            lambda: (
                parser.format_help()
                + ("\n" + loading.flag_parser(loading.load_class(spec)).format_help() if spec else "")
            )
        )
    signals.listen()

    def parse() -> tuple[Options, tuple[list[str], list[str]]]:
        parsed, rest = parser.parse_known_args(argv)
        return options_from(parsed), (rest, parsed.set)

    def work(job: "Job", options: Options, fields: tuple[list[str], list[str]]) -> int:
        from hpcddp.training.startup import train

        record = train(job, options, lambda: loading.instantiate(loading.load_class(options.workload), *fields))
        return record.result.exit_status or 0

    return launch(parse, work)
