"""Tokenized records on disk: their tokens end to end, whether each is trained on, and where each record ends."""

import json
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpcddp.data.token_shards import smallest_dtype

WINDOW = "window"


class TokenWriter:
    """Fills a folder that `TokenStore` reads. No record is longer than `context`, and each has a trained token."""

    def __init__(self, folder: Path, context: int, vocabulary: int) -> None:
        self._folder, self._context, self._dtype = folder, context, smallest_dtype(vocabulary)
        self._files = {name: open(folder / name, "wb") for name in ("tokens", "trained", "ends")}  # noqa: SIM115
        self._kinds: Counter[str] = Counter()
        self._counts = {"tokens": 0, "trained": 0, "cut": 0, "cut_away": 0, "empty": 0, "longest": 0}

    def __enter__(self) -> "TokenWriter":
        return self

    def __exit__(self, *failure: object) -> None:
        for file in self._files.values():
            file.close()
        summary = {"dtype": self._dtype, "kinds": self._kinds, **self._counts}
        (self._folder / "summary.json").write_text(json.dumps(summary))

    def add_record(self, kind: str, tokens: np.ndarray, trained: np.ndarray) -> None:
        context, counts = self._context, self._counts
        counts["longest"] = max(counts["longest"], len(tokens))
        if not trained[1:context].any():
            counts["cut_away" if trained[1:].any() else "empty"] += 1
            return
        if len(tokens) > context:
            counts["cut"] += 1
        self._append(kind, tokens[:context], trained[:context].copy(), np.array([min(len(tokens), context)]))

    def add_windows(self, blocks: Iterable[np.ndarray]) -> None:
        """Cuts one stream of tokens into consecutive windows. The last may be shorter."""
        rest = np.empty(0, self._dtype)
        for block in blocks:
            tokens = np.concatenate([rest, block.astype(self._dtype)])
            windows = len(tokens) // self._context
            whole, rest = np.split(tokens, [windows * self._context])
            self._append(WINDOW, whole, np.ones(len(whole), bool), np.full(windows, self._context))
        if len(rest) > 1:
            self._append(WINDOW, rest, np.ones(len(rest), bool), np.array([len(rest)]))

    def _append(self, kind: str, tokens: np.ndarray, trained: np.ndarray, lengths: np.ndarray) -> None:
        ends = lengths.cumsum(dtype=np.int64)
        trained[ends - lengths] = False  # nothing comes before a record's first token to predict it from
        self._files["tokens"].write(tokens.astype(self._dtype).tobytes())
        self._files["trained"].write(trained.tobytes())
        self._files["ends"].write((ends + self._counts["tokens"]).tobytes())
        self._kinds += {kind: len(lengths)}
        self._counts["tokens"] += len(tokens)
        self._counts["trained"] += int(trained.sum())


class TokenStore:
    """A folder that `TokenWriter` filled, memory-mapped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary: dict[str, Any] = json.loads((folder / "summary.json").read_text())

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return TokenStore, (self.folder,)

    def __len__(self) -> int:
        return int(sum(self.summary["kinds"].values()))

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A record's tokens, and which of them are trained on."""
        tokens, trained, ends = self._maps
        span = slice(ends[index - 1] if index else 0, ends[index])
        return tokens[span].astype(np.int64), np.array(trained[span])

    def lengths(self, records: np.ndarray) -> np.ndarray:
        ends = self._maps[2]
        return np.asarray(ends[records] - np.where(records > 0, ends[records - 1], 0))

    @cached_property
    def _maps(self) -> list[np.ndarray]:
        dtypes = {"tokens": self.summary["dtype"], "trained": "bool", "ends": "int64"}
        return [np.memmap(self.folder / name, dtype, "r") for name, dtype in dtypes.items()]
