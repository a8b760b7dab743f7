"""What was found in the data while it was tokenized. It is cached with the tokens, so that every run can say it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_MOST_COLUMNS = 32
FRACTIONS = ""  # stands for all labels that are floats, since no class has this name


@dataclass
class Tally:
    kinds: dict[str, int] = field(default_factory=dict)  # of the records that are learned
    cut: int = 0  # records that lose something to learn to the context
    cut_away: int = 0  # those of them that lose all
    empty: int = 0
    longest: int = 0  # tokens; estimated from its beginning, where a record is much longer than the context
    remarks: dict[str, list[Any]] = field(
        default_factory=dict
    )  # each one's count, and its first file's index and place
    labels: dict[str, list[Any]] = field(default_factory=dict)  # the same for each class
    unused_columns: list[str] = field(default_factory=list)
    named_columns: list[str] = field(default_factory=list)  # those of --columns that some record has
    stop_tokens: list[int] = field(default_factory=list)
    special_targets: list[int] = field(default_factory=list)

    def count(self, kind: str, records: int = 1) -> None:
        if records:
            self.kinds[kind] = self.kinds.get(kind, 0) + records

    def remark(self, text: str, file: int, place: str) -> None:
        self.remarks.setdefault(text, [0, file, place])[0] += 1

    def note_label(self, label: str | float, file: int, place: str) -> None:
        self.labels.setdefault(str(label) if isinstance(label, str) else FRACTIONS, [0, file, place])[0] += 1

    def place_of(self, label: str, files: Sequence[Path]) -> str:
        """The file and line of the first record with this label."""
        _, file, place = self.labels[label]
        return f"{files[file]}, {place}"

    def note_columns(self, unused: set[str], named: set[str]) -> None:
        self.unused_columns = sorted(unused.union(self.unused_columns))[:_MOST_COLUMNS]
        self.named_columns = sorted(named.union(self.named_columns))

    def note_tokens(self, stops: set[int], special: set[int]) -> None:
        self.stop_tokens = sorted(stops.union(self.stop_tokens))
        self.special_targets = sorted(special.union(self.special_targets))
