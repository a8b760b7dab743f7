"""What the commands that run under a launcher share: mistakes and help that print once."""

import argparse
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

from hpcddp.cli.parser import Parser
from hpcddp.config.flags import add_flags
from hpcddp.config.options import Options
from hpcddp.errors import UsageError
from hpcddp.launch import exits

if TYPE_CHECKING:
    from hpcddp.launch.job import Job

T = TypeVar("T")


def option_parser(
    command: str, description: str, names: Collection[str] | None = None, negatable: bool = False, **settings: object
) -> Parser:
    """A parser with flags for these options, or for all."""
    parser = Parser(command, description, add_help=False, **settings)
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    add_flags(parser, Options, names or [spec.name for spec in fields(Options)], negatable=negatable)
    return parser


def options_in(parsed: argparse.Namespace) -> dict[str, Any]:
    """The options that were given."""
    return {spec.name: getattr(parsed, spec.name) for spec in fields(Options) if hasattr(parsed, spec.name)}


def options_from(parsed: argparse.Namespace) -> Options:
    """The options among parsed arguments, checked."""
    return Options(**options_in(parsed))


def show_help(text: Callable[[], str]) -> int:
    """Without touching MPI, whose start can abort under a launcher that it does not know."""
    if exits.launcher_or_none().rank == 0:
        print(text(), end="")
        exits.write_status(0, None)
    return 0


def launch(parse: Callable[[], tuple[Options, T]], work: Callable[["Job", Options, T], int]) -> int:
    """Parse, meet the other ranks and do the work. A mistake in the options waits for the meeting, so that one rank
    reports it and all exit with the same status."""
    from hpcddp.world import join_job

    try:
        options, rest = parse()
    except UsageError as mistake:
        mistake.on_every_rank()
        if exits.launcher_or_none().protocol not in ("pmi", "pmix"):
            raise
        try:
            job = join_job(Options())
        except UsageError:
            raise mistake from None
        exits.mark_settled(mistake, job.rank == 0)
        if job.rank == 0:
            exits.write_status(mistake.exit_status, None)
        raise
    job = join_job(options)
    job.out = None
    with job.guard():
        status = work(job, options, rest)
    if job.rank == 0:
        exits.write_status(status, job.out)
    return status


def asks_for_help(argv: Sequence[str]) -> bool:
    """Decided before parsing, which may need a workload."""
    return "-h" in argv or "--help" in argv
