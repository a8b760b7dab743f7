"""The training and held-out rows, from the cache or into it."""

import importlib.metadata
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpcddp.corpus.files import read_records
from hpcddp.corpus.forms import Columns
from hpcddp.corpus.judged import Judged
from hpcddp.corpus.mixture import passes_of, repeated
from hpcddp.corpus.records import OF_PAIRS
from hpcddp.corpus.scored import Numbered, Scored
from hpcddp.corpus.tally import Tally
from hpcddp.corpus.tokenizing import Tokenizing
from hpcddp.data import packing, token_shards, token_store
from hpcddp.data.cache import cached, cached_from_files, content_digest
from hpcddp.data.file_lists import kind_of
from hpcddp.data.holdout import Holdout, Split, Splits
from hpcddp.data.packing import Rows, write_rows
from hpcddp.data.token_store import TokenStore, TokenWriter
from hpcddp.errors import UsageError, name_some

log = logging.getLogger(__name__)

DEFAULT_HOLDOUT = 0.05
DEFAULT_HOLDOUT_RECORDS = 1000
_REPORT_SECONDS = 30
Sources = dict[str, list[Path]]


def is_shard(path: Path) -> bool:
    """Whether the file holds tokens, and not text or records."""
    return kind_of(path) in ("npy", "bin")


def has_records(path: Path) -> bool:
    """Whether the file is more than a stream of tokens, whose windows fill their rows without packing."""
    return not is_shard(path) and kind_of(path) != "text"


def files_of(sources: Sources) -> list[Path]:
    return list(itertools.chain(*sources.values()))


@dataclass
class Loaded:
    """What --data or --eval-data came to."""

    sources: Sources
    files: list[Path]  # in the store's order
    store: TokenStore
    rows: Rows
    held_out: Rows | None = None
    passes: dict[str, float] = field(default_factory=dict)  # of an epoch over each entry, under --mix

    @property
    def names(self) -> str:
        return ",".join(self.sources)

    @property
    def records(self) -> dict[str, np.ndarray]:
        return _records_of(self.sources, self.files, self.store)

    @property
    def tally(self) -> Tally:
        return Tally(**self.store.summary["tally"])


@dataclass
class Corpus:
    """Everything that decides the rows. The tokenizer is loaded only if the cache lacks them."""

    name: str
    tokenizer: Callable[[], Any]
    tokenizer_files: Callable[[], list[Path]]
    tokenizer_options: object  # what else decides the tokenizer, as JSON
    vocabulary: int
    context: int
    token_dtype: str | None
    columns: Columns
    pack: bool
    recheck: bool

    def load(self, sources: Sources, holdout: Holdout, fraction: float | None, shares: list[float] | None) -> Loaded:
        """Whole records are held out before they are repeated or packed, so neither changes which."""
        names, files = ",".join(sources), holdout.order(files_of(sources))
        store = self._store(names, "--data", files)
        split = holdout.split(len(store), _held_records(len(store), fraction, names))
        held_out = self._rows(store, split, True) if split.held else None
        if shares is None:
            return Loaded(sources, files, store, self._rows(store, split, False), held_out)
        is_held = np.zeros(len(store), bool)
        is_held[[split.row(index, True) for index in range(split.held)]] = True
        entries = {entry: records[~is_held[records]] for entry, records in _records_of(sources, files, store).items()}
        passes = passes_of({entry: int(store.tokens_in(records).sum()) for entry, records in entries.items()}, shares)
        # In the store's order, which a resume keeps even if the entries are then listed in another.
        ordered = sorted(zip(entries.values(), passes), key=lambda pair: int(pair[0][0]))
        blocks = (block for records, times in ordered for block in repeated(store, records, times, self.context))
        key = [[int(records[0]), len(records), times] for records, times in ordered]
        rows = self._packed(store, split, key, blocks)
        return Loaded(sources, files, store, rows, held_out, dict(zip(entries, passes)))

    def load_held_out(self, sources: Sources) -> Loaded:
        """All records of these files."""
        names, files = ",".join(sources), files_of(sources)
        store = self._store(names, "--eval-data", files)
        return Loaded(sources, files, store, self._rows(store, Splits((Split(len(store), 0),)), False))

    def read(self, path: Path) -> Iterator[tuple[str, Any]]:
        """The records of a file, as it has them."""
        return read_records(path, self.columns.forms, self.columns.wanted, self.columns.needs)

    def token_blocks(self, path: Path) -> Iterator[np.ndarray]:
        """The tokens of a shard or a text file."""
        if is_shard(path):
            return token_shards.read_shard(path, self.vocabulary, self.token_dtype)
        return self.tokenizing.text_blocks(path)

    @cached_property
    def tokenizing(self) -> Tokenizing:
        kind = {"sft": Tokenizing, "dpo": Judged}.get(self.columns.objective, Scored)
        return kind(self.tokenizer(), self.name, self.vocabulary, self.context, self.columns)

    def _store(self, names: str, flag: str, paths: list[Path]) -> TokenStore:
        key: list[object] = [self._code, self.vocabulary, self.context, self.token_dtype, self.columns.sources]
        objective = self.columns.objective
        for path in (path for path in paths if objective != "sft" and not has_records(path)):
            raise UsageError(
                f"{path} is one stream of text or tokens, which only --objective sft learns; give --objective "
                f"{objective} records in JSON, CSV or Parquet."
            )
        key += [objective]
        key += [[kind_of(path), ".tsv" in path.name.lower()] for path in paths]
        others = [] if all(map(is_shard, paths)) else self.tokenizer_files()
        if others:
            key += [self.tokenizer_options, [path.name for path in others]]
            key += map(importlib.metadata.version, ("transformers", "tokenizers", "jinja2", "pyarrow"))
        folder = cached_from_files("tokens", key, paths + others, lambda to: self._write(to, paths), self.recheck)
        store = TokenStore(folder)
        tally = Tally(**store.summary["tally"])
        for name, source in self.columns.sources.items():
            if source and source not in tally.named_columns and flag == "--data":
                unused = name_some([repr(column[:40]) for column in tally.unused_columns]) or "none"
                raise UsageError(
                    f"--columns {name}={source} names a column that no record of {names} has; correct it. The columns "
                    f"that are not used are {unused}."
                )
        if not len(store) and tally.cut_away:
            lack = "fits in" if objective == "reward" else "has a token to learn among its first"
            raise UsageError(
                f"no record of {names} {lack} {self.context}; raise --context. The "
                f"longest has about {tally.longest:,} tokens."
            )
        if not len(store):
            raise UsageError(f"{names} holds nothing to learn; give {flag} files that are not empty.")
        return store

    @cached_property
    def _code(self) -> list[str]:
        """The digests of the code that makes tokens and rows, so that no version uses another's."""
        modules = [Path(str(module.__file__)) for module in (packing, token_shards, token_store)]
        return [content_digest(path) for path in [*sorted(Path(__file__).parent.glob("*.py")), *modules]]

    def _write(self, folder: Path, paths: list[Path]) -> None:
        log.info(f"tokenizing {name_some(paths)}")
        tally, reported = Tally(), time.monotonic()
        with TokenWriter(folder, self.context, self.vocabulary) as writer:
            for number, path in enumerate(paths):
                if not has_records(path):
                    tally.count("window", writer.add_windows(self.token_blocks(path)))
                for sequence in (
                    self.tokenizing.sequences(path, self.read(path), tally, number) if has_records(path) else ()
                ):
                    writer.add_sequence(*sequence)
                    if time.monotonic() - reported > _REPORT_SECONDS:
                        log.info(f"tokenized {sum(tally.kinds.values()):,} records, and now those of {path}")
                        reported = time.monotonic()
                writer.end_file()
            numbered = None if self.columns.objective == "sft" else self.tokenizing
            classes = numbered.write_facts(folder, tally, paths) if isinstance(numbered, Numbered) else None
            writer.finish(tally=asdict(tally), classes=classes)

    def _rows(self, store: TokenStore, split: Splits, held_out: bool) -> Rows:
        count, step = split.held if held_out else split.rows - split.held, packing.RECORDS_AT_ONCE
        blocks = (
            np.array([split.row(index, held_out) for index in range(start, min(start + step, count))])
            for start in range(0, count, step)
        )
        return self._packed(store, split, held_out, blocks)

    def _packed(self, store: TokenStore, split: Splits, which: object, blocks: Iterable[np.ndarray]) -> Rows:
        key = [store.folder.name, [[part.rows, part.held] for part in split.parts], which, self.pack]
        together = 2 if self.columns.objective in OF_PAIRS else 1
        length = together * self.context
        folder = cached("rows", key, lambda folder: write_rows(folder, store, blocks, length, self.pack, together))
        return Rows(store, folder, length)


def _records_of(sources: Sources, files: list[Path], store: TokenStore) -> dict[str, np.ndarray]:
    """The numbers in the store of each entry's records."""
    ends = store.summary["files"]
    spans = {path: np.arange(start, stop) for path, start, stop in zip(files, [0, *ends], ends)}
    return {
        entry: np.sort(np.concatenate([np.arange(0), *(spans[path] for path in paths)]))
        for entry, paths in sources.items()
    }


def _held_records(records: int, holdout: float | None, data: str) -> int:
    if holdout == 0:
        return 0
    if holdout is None:
        held = min(round(DEFAULT_HOLDOUT * records), DEFAULT_HOLDOUT_RECORDS)
    elif records < 2:
        raise UsageError(f"{data} has one record, too few to hold one out; use --holdout 0.")
    else:
        held = round(holdout * records)
    return min(max(held, 1), records - 1)
