"""`hpcddp report`: a run's folder as one HTML page."""

from collections.abc import Sequence
from pathlib import Path

from hpcddp.cli.parser import Parser

DESCRIPTION = """\
Write one HTML page about a run that finished, failed or is still going: its
verdict, findings, curves and ranks. The page opens offline."""


def main(argv: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser("report", DESCRIPTION)
    parser.add_argument("folder", metavar="RUN_DIR", type=Path, help="the run's folder")
    parser.add_argument("--out", metavar="FILE", type=Path, help="where to write (default: RUN_DIR/report.html)")
    args = parser.parse_args(argv)

    # Imported late, so that --help does not wait for NumPy and h5py.
    from hpcddp.report.page import write_report

    print(write_report(args.folder, args.out))
    return 0
