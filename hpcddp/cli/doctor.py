"""`hpcddp doctor`."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from hpcddp.cli.launched import asks_for_help, launch, option_parser, options_from, show_help
from hpcddp.config.options import Options
from hpcddp.doctor.table import Table
from hpcddp.runs.folder import to_json

if TYPE_CHECKING:
    from hpcddp.launch.job import Job

OPTIONS = ("backend", "transport", "interface", "out", "startup_timeout")
DESCRIPTION = """Test whether training will work on this allocation. Launch it as you would launch the training.

--out is only tested, for being writable and shared; nothing is left in it.
Exit status: 0 if training will work, 2 for a failed check of the environment, 3 for a wrong answer, 4 for a hang."""


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    parser = option_parser("doctor", DESCRIPTION, OPTIONS, usage="[mpirun -n N] hpcddp doctor [options]")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    if asks_for_help(argv):
        return show_help(parser.format_help)
    diversion = ExitStack()

    def parse() -> tuple[Options, bool]:
        parsed = parser.parse_args(argv)
        if parsed.json:
            diversion.enter_context(_stdout_to_stderr())
        return options_from(parsed), parsed.json

    def work(job: "Job", options: Options, as_json: bool) -> int:
        from hpcddp.doctor.run import examine

        def show(table: Table) -> None:
            diversion.close()
            sys.stdout.write(f"{to_json(table.as_json(), 2) if as_json else table}\n")
            sys.stdout.flush()

        return examine(job, options, show)

    with diversion:
        return launch(parse, work)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Gloo and the vendors' runtimes print to standard output, where they would spoil the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
