"""Tokenized records on disk. A record is one sequence of tokens, one for each turn of a chat, or a pair's two."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpcddp.data.token_shards import smallest_dtype

# The tokens end to end, whether each is trained on, where each sequence ends, and each record's first sequence.
_FILES = ("tokens", "trained", "ends", "firsts")


class TokenWriter:
    """Fills a folder that `TokenStore` reads."""

    def __init__(self, folder: Path, context: int, vocabulary: int) -> None:
        self._folder, self._context, self._dtype = folder, context, smallest_dtype(vocabulary)
        self._files = {name: open(folder / name, "wb") for name in _FILES}  # noqa: SIM115
        self._counts = {"records": 0, "sequences": 0, "tokens": 0, "trained": 0}
        self._file_ends: list[int] = []

    def __enter__(self) -> "TokenWriter":
        return self

    def __exit__(self, *failure: object) -> None:
        for file in self._files.values():
            file.close()

    def add_sequence(self, tokens: np.ndarray, trained: np.ndarray, begins_record: bool) -> None:
        """It must fit the context."""
        self._append(tokens, trained, np.array([len(tokens)]), begins_record)

    def add_windows(self, blocks: Iterable[np.ndarray]) -> int:
        """Cuts one stream of tokens into consecutive windows, each a record, and counts them. The last may be short."""
        rest, before = np.empty(0, self._dtype), self._counts["records"]
        for block in blocks:
            tokens = np.concatenate([rest, block.astype(self._dtype)])
            windows = len(tokens) // self._context
            whole, rest = np.split(tokens, [windows * self._context])
            self._append(whole, np.ones(len(whole), bool), np.full(windows, self._context), True)
        if len(rest) > 1:
            self.add_sequence(rest, np.ones(len(rest), bool), True)
        return self._counts["records"] - before

    def end_file(self) -> None:
        """The records since the last call are those of one file."""
        self._file_ends.append(self._counts["records"])

    def finish(self, **more: Any) -> None:
        """Writes the summary, with `more` in it."""
        self._files["firsts"].write(np.int64(self._counts["sequences"]).tobytes())
        summary = {"dtype": self._dtype, "files": self._file_ends, **self._counts, **more}
        (self._folder / "summary.json").write_text(json.dumps(summary))

    def _append(self, tokens: np.ndarray, trained: np.ndarray, lengths: np.ndarray, begin_records: bool) -> None:
        ends, counts = lengths.cumsum(dtype=np.int64), self._counts
        trained[ends - lengths] = False  # nothing comes before a sequence's first token to predict it from
        self._files["tokens"].write(tokens.astype(self._dtype).tobytes())
        self._files["trained"].write(trained.tobytes())
        self._files["ends"].write((ends + counts["tokens"]).tobytes())
        if begin_records:
            self._files["firsts"].write((np.arange(len(lengths), dtype=np.int64) + counts["sequences"]).tobytes())
            counts["records"] += len(lengths)
        counts["sequences"] += len(lengths)
        counts["tokens"] += len(tokens)
        counts["trained"] += int(trained.sum())


class TokenStore:
    """A folder that `TokenWriter` filled, memory-mapped. Its length is the number of records."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary: dict[str, Any] = json.loads((folder / "summary.json").read_text())

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return TokenStore, (self.folder,)

    def __len__(self) -> int:
        return int(self.summary["records"])

    def __getitem__(self, sequence: int) -> tuple[np.ndarray, np.ndarray]:
        """A sequence's tokens, and which of them are trained on."""
        tokens, trained, ends, _ = self._maps
        span = slice(ends[sequence - 1] if sequence else 0, ends[sequence])
        return tokens[span].astype(np.int64), np.array(trained[span])

    def label(self, record: int) -> str | float:
        """A labelled record's class or number."""
        classes, value = self.summary["classes"], float(self._labels[record])
        return value if classes is None else str(classes[int(value)])

    def sequences_of(self, records: np.ndarray) -> np.ndarray:
        """The numbers of all their sequences, in their order."""
        firsts = self._maps[3]
        counts = firsts[records + 1] - firsts[records]
        return np.asarray(np.repeat(firsts[records + 1] - counts.cumsum(), counts) + np.arange(counts.sum()))

    def lengths(self, sequences: np.ndarray) -> np.ndarray:
        return np.asarray(self._starts(sequences + 1) - self._starts(sequences))

    def tokens_in(self, records: np.ndarray) -> np.ndarray:
        """For each record, the tokens of all its sequences."""
        firsts = self._maps[3]
        return np.asarray(self._starts(firsts[records + 1]) - self._starts(firsts[records]))

    def _starts(self, sequences: np.ndarray) -> np.ndarray:
        return np.where(sequences > 0, self._maps[2][sequences - 1], 0)

    @cached_property
    def _labels(self) -> np.ndarray:
        return np.memmap(self.folder / "labels", np.float64, "r")

    @cached_property
    def _maps(self) -> list[np.ndarray]:
        dtypes = (self.summary["dtype"], "bool", "int64", "int64")
        return [np.memmap(self.folder / name, dtype, "r") for name, dtype in zip(_FILES, dtypes)]
