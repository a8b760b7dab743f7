"""`hpcddp run`."""

import argparse
from typing import TYPE_CHECKING

from hpcddp.cli.launched import launch, option_parser, options_from, show_help
from hpcddp.config.options import SCRIPT_OPTIONS, Options
from hpcddp.errors import UsageError

if TYPE_CHECKING:
    from hpcddp.launch.job import Job

DESCRIPTION = """Run an unchanged torchrun-style script, checking parity on its optimizers' steps.

Everything after the script is the script's own. With --transport mpi, its gloo process group runs over MPI."""


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    usage = "[mpirun -n N] hpcddp run [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser = option_parser("run", DESCRIPTION, SCRIPT_OPTIONS, usage=usage)
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")

    def parse() -> tuple[Options, tuple[list[str], bool]]:
        parsed = parser.parse_args(argv)
        script = parsed.script[1:] if parsed.script[:1] == ["--"] else parsed.script
        if not script:
            raise UsageError("run needs a script, as in `hpcddp run train.py ARGS`, or -m MODULE.")
        return options_from(parsed), (script, parsed.module)

    def work(job: "Job", options: Options, script: tuple[list[str], bool]) -> int:
        from hpcddp.attach.script import run_script

        return run_script(job, options, *script)

    try:
        if parser.parse_args(argv).help:
            return show_help(parser.format_help)
    except UsageError:
        pass  # reported once by `launch`
    return launch(parse, work)
