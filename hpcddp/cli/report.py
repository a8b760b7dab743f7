"""`hpcddp report`: one HTML page about a run, or about several."""

from collections.abc import Sequence
from pathlib import Path

from hpcddp.cli.parser import Parser

DESCRIPTION = """\
Write one HTML page about a run that finished, failed or is still going: its
verdict, findings, curves and ranks. With several runs, up to 24, it overlays
their curves and lists the options that differ. The page opens offline."""


def main(argv: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser("report", DESCRIPTION)
    parser.add_argument("folders", metavar="RUN_DIR", type=Path, nargs="+", help="a run's folder")
    default = "RUN_DIR/report.html; for several runs, comparison.html in the first one's folder"
    parser.add_argument("--out", metavar="FILE", type=Path, help=f"where to write (default: {default})")
    args = parser.parse_intermixed_args(argv)

    # Imported late, so that --help does not wait for NumPy and h5py.
    from hpcddp.report.page import write_report

    print(write_report(args.folders, args.out))
    return 0
