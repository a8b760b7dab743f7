"""`hpcddp compare`: the ranks of one snapshot against each other, or one run against another."""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from hpcddp.cli.parser import Parser
from hpcddp.compare.result import FAILING, PASSING, Comparison, Entry
from hpcddp.errors import EXIT_PARITY, counted, name_ranks, name_some

DESCRIPTION = """\
With one file, compare its ranks with their peers, bit for bit. With two, compare
the weights, gradients and buffers of one run with the other's, within rounding.

A tensor passes when  max|a - b| <= atol + rtol * (its largest absolute value).
The defaults allow for another order of summation. Rounding grows over a long
run, and Adam can move weights 1e-4 apart on noise alone, so give such runs
--atol 1e-3. For runs that should repeat exactly, give --rtol 0 --atol 0.

Exit status: 0 equal, 3 different or not finite, 2 nothing could be compared."""

MOST_ROWS = 30


def main(argv: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser("compare", DESCRIPTION)
    parser.add_argument("a", metavar="A", type=Path, help="a snapshot, a model.h5, or a run's folder")
    parser.add_argument("b", metavar="B", type=Path, nargs="?", help="the same, from another run")
    default = "(default: 0 for one file; for two, by kind of tensor and precision)"
    parser.add_argument("--rtol", type=_tolerance, help=f"relative tolerance {default}")
    parser.add_argument("--atol", type=_tolerance, help=f"absolute tolerance {default}")
    parser.add_argument("--json", action="store_true", help="print every tensor's verdict as JSON")
    args = parser.parse_intermixed_args(argv)

    # Imported late, so that --help does not wait for NumPy and h5py.
    from hpcddp.compare.ranks import compare_ranks
    from hpcddp.compare.reader import locate
    from hpcddp.compare.runs import compare_runs

    if args.b is None:
        result = compare_ranks(locate(args.a), args.rtol or 0.0, args.atol or 0.0)
    else:
        result = compare_runs(locate(args.a), locate(args.b), args.rtol, args.atol)
    print(_as_json(result) if args.json else "\n".join(map(_printable, _lines(result))))
    return EXIT_PARITY if result.failed else 0


def _tolerance(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of 0 or more, such as 1e-5")
    return value


def _as_json(result: Comparison) -> str:
    # JSON has no infinity.
    body = asdict(result, dict_factory=lambda pairs: {key: None if v == math.inf else v for key, v in pairs})
    return json.dumps({"format": 1, "status": "different" if result.failed else "equal", **body}, allow_nan=False)


def _lines(result: Comparison) -> Iterator[str]:
    for side, file, step in zip(("A: ", "B: ") if len(result.files) == 2 else ("",), result.files, result.steps):
        yield f"{side}{file} (step {step})"
    compared = sorted((entry for entry in result.tensors if entry.status in FAILING + PASSING), key=_severity)
    failed = [entry for entry in compared if entry.status in FAILING]
    shown = failed or compared
    if shown:
        yield ""
        yield from _table(shown[:MOST_ROWS])
    if len(shown) > MOST_ROWS:
        yield f"... and {len(shown) - MOST_ROWS:,} more; --json lists them all"
    yield ""
    uncompared: dict[str, list[str]] = {}
    for entry in result.tensors:
        if entry.status not in FAILING + PASSING:
            uncompared.setdefault(f"{entry.status} ({entry.detail})", []).append(entry.name)
    for why, names in uncompared.items():
        yield f"{why}: {name_some(names, 4)}"
    for note in result.notes:
        yield f"note: {note}"
    yield _verdict(result, compared, failed)


def _severity(entry: Entry) -> tuple[int, float]:
    order = (*FAILING, "close", "equal").index(entry.status)
    return order, -(entry.difference or 0) / entry.tolerance if entry.tolerance else 0


def _table(entries: list[Entry]) -> Iterator[str]:
    columns = {
        "tensor": [_printable(entry.name) for entry in entries],
        "status": [entry.status for entry in entries],
        "difference": ["" if entry.difference is None else f"{entry.difference:.3g}" for entry in entries],
        "tolerance": ["" if entry.tolerance is None else f"{entry.tolerance:.3g}" for entry in entries],
        "where": [_where(entry.ranks, entry.hosts) for entry in entries],
        "detail": [entry.detail for entry in entries],
    }
    filled = [[title, *cells] for title, cells in columns.items() if any(cells)]
    widths = [max(map(len, column)) for column in filled]
    for row in zip(*filled):
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _where(ranks: list[int], hosts: list[str]) -> str:
    if not ranks:
        return ""
    return name_ranks(ranks, 4) + (f" on {name_some(hosts, 2)}" if hosts else "")


def _verdict(result: Comparison, compared: list[Entry], failed: list[Entry]) -> str:
    total = counted(len({entry.name for entry in compared}), "tensor")
    if not result.failed:
        close = sum(entry.status == "close" for entry in compared)
        return f"EQUAL: {total} compared, " + (f"{close:,} of them within tolerance" if close else "all identical")
    reasons = list(result.problems)
    if failed:
        ranks = sorted({rank for entry in failed for rank in entry.ranks})
        where = _where(ranks, sorted({host for entry in failed for host in entry.hosts}))
        reasons.append(f"{len({entry.name for entry in failed}):,} of {total} failed" + (where and f", at {where}"))
    return "DIFFERENT: " + "; ".join(reasons)


def _printable(text: str) -> str:
    """Names come from the file, and a control character in one would garble the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
