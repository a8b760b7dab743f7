"""The exceptions, each with its exit status, and the findings that they carry."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

EXIT_CRASH = 1
EXIT_USAGE = 2
EXIT_PARITY = 3
EXIT_STALL = 4
EXIT_STOPPED = 75

UNKNOWN_STEP = -1  # check_parity cannot always tell how many steps a model has taken


@dataclass
class Finding:
    """One diagnosis. docs/formats.md describes the fields."""

    check: str
    code: str
    step: int
    ranks: list[int]
    hosts: list[str]
    tensors: list[str]
    evidence: str
    cause: str
    advice: str
    module: str | None = None  # the first wrong one, where the check can tell

    def __str__(self) -> str:
        where = f"{name_ranks(self.ranks)} on {name_some(self.hosts)}"
        parts = [("module", self.module or ""), ("tensors", name_some(self.tensors))]
        parts += [("found", self.evidence), ("cause", self.cause)]
        lines = [f"{self.check} check{'' if self.step == UNKNOWN_STEP else f', step {self.step}'}: {where}"]
        for label, text in [*parts, ("try", self.advice)]:
            for number, paragraph in enumerate(text.splitlines()):
                lead = f"  {label + ':' if number == 0 else '':<9}"
                lines.append(
                    textwrap.fill(
                        paragraph,
                        110,
                        initial_indent=lead,
                        subsequent_indent=" " * 11,
                        break_long_words=False,
                        break_on_hyphens=False,
                    )
                )
        return "\n".join(lines)


class HpcddpError(Exception):
    """A failure that hpcddp explains in one message, without a traceback."""

    exit_status = EXIT_CRASH
    is_shared = False  # all ranks raise it together

    def on_every_rank(self) -> "HpcddpError":
        """Mark the error as one that all ranks raise together, so that none has to be aborted."""
        self.is_shared = True
        return self


class UsageError(HpcddpError):
    """Wrong usage, input or environment. The message gives the value, the rule and the fix."""

    exit_status = EXIT_USAGE


class ParityError(HpcddpError):
    """A check failed. Raised on every rank, with the same `findings` and the path of any `snapshot`."""

    exit_status = EXIT_PARITY
    is_shared = True

    def __init__(self, findings: Sequence[Finding], snapshot: str | None = None) -> None:
        super().__init__(findings, snapshot)
        self.findings = list(findings)
        self.snapshot = snapshot

    def __str__(self) -> str:
        text = "parity FAILED\n" + "\n".join(map(str, self.findings))
        return f"{text}\nsnapshot: {self.snapshot}" if self.snapshot else text


class StallError(HpcddpError):
    """The job made no progress within its timeout."""

    exit_status = EXIT_STALL


def name_ranks(ranks: Iterable[int], most: int = 12) -> str:
    """`rank 3`, or `ranks 0-31, 40`."""
    ordered = sorted(ranks)
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in spans]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {name_some(words, most)}"


def name_some(names: Sequence[object], most: int = 6) -> str:
    """`a, b, c and 7 more`."""
    shown = ", ".join(map(str, names[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def counted(number: int, noun: str) -> str:
    """`1 rank`, `2 ranks`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_bytes(size: float) -> str:
    """`512 B`, `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
