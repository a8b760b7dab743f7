"""The records of a JSON, CSV, Parquet or Arrow file, one at a time, each with its place in the file."""

import codecs
import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from hpcddp.data.file_lists import kind_of
from hpcddp.data.text import HEAD_BYTES, binary_format
from hpcddp.errors import UsageError, name_some

LONGEST_RECORD = 2**26  # characters
BLOCK = 2**20
_SPACE = re.compile(r"[ \t\n\ufeff]*")  # `cat` leaves each file's byte order mark in the middle


def read_records(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Pairs such as `("a.jsonl, line 3", record)`. A table must have one of `columns`, and only those are read."""
    kind = kind_of(path)
    if kind in ("parquet", "arrow"):
        for row, record in enumerate(_table_rows(path, columns), 1):
            yield f"{path}, row {row}", record
        return
    with open_text(path) as file:
        for line, record in _csv_rows(file, path, columns) if kind == "csv" else _JsonReader(file, path).records():
            yield f"{path}, line {line}", record


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """UTF-8 with any line endings. A byte that is not UTF-8 becomes a surrogate, for the reader to report by line."""
    import pyarrow

    try:
        with pyarrow.input_stream(str(path), compression="detect") as stream:
            buffered = io.BufferedReader(stream)
            _require_text(path, buffered.peek(HEAD_BYTES)[:HEAD_BYTES])
            yield io.TextIOWrapper(buffered, "utf-8-sig", "surrogateescape")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error}. If it is truncated or damaged, copy it again.") from None


def _require_text(path: Path, head: bytes) -> None:
    kind = binary_format(head)
    if kind:
        raise UsageError(f"{path} is in {kind} format, not what its name says; extract it, or correct its name.")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or head.count(b"\0") > len(head) / 8:
        raise UsageError(
            f"{path} is UTF-16, UTF-32 or binary data; save it as UTF-8, as with `iconv -f UTF-16 -t UTF-8`."
        )


class _JsonReader:
    """Values one after another, or the items of arrays, without the whole file in memory."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._decoder = json.JSONDecoder()
        self._text, self._position, self._line = "", 0, 1

    def records(self) -> Iterator[tuple[int, Any]]:
        while self._peek():
            if not self._take("["):
                yield self._value()
            elif not self._take("]"):
                yield self._value()
                while self._take(","):
                    yield self._value()
                if not self._take("]"):
                    raise self._invalid("the array needs a comma or its closing ] here")

    def _value(self) -> tuple[int, Any]:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
                break
            except RecursionError:
                raise self._invalid("it is nested too deeply") from None
            except ValueError as error:
                pending = len(self._text) - self._position
                if pending < LONGEST_RECORD and self._read(max(BLOCK, pending)):
                    continue
                at = getattr(error, "pos", self._position)
                near = self._text[max(self._position, at - 30) : at + 10]
                cause = f"{getattr(error, 'msg', error)} near {near!r}"
                if pending >= LONGEST_RECORD:
                    cause += f", or it is longer than {LONGEST_RECORD:,} characters"
                raise self._invalid(cause) from None
        line = self._line
        self._advance(end)
        return line, value

    def _peek(self) -> str:
        """The next character after white space, or nothing at the file's end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space is not None
            self._advance(space.end())
            if self._position < len(self._text) or not self._read(BLOCK):
                return self._text[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        if found:
            self._advance(self._position + 1)
        return found

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read(self, size: int) -> bool:
        more = self._file.read(size)
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _invalid(self, cause: str) -> UsageError:
        return UsageError(f"{self._path}, line {self._line}: the record is not valid JSON ({cause}); correct it.")


def _csv_rows(file: IO[str], path: Path, columns: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    skipped, first = next(((number, line) for number, line in enumerate(file) if line.strip(" \t\n,;")), (0, ""))
    if not first:
        return
    line = skipped + 1
    try:
        headers = {
            delimiter: [name.strip().lower() for name in next(csv.reader([first], delimiter=delimiter))]
            for delimiter in ("\t,;|" if ".tsv" in path.name.lower() else ",;\t|")
        }
        delimiter = max(headers, key=lambda delimiter: sum(name in columns for name in headers[delimiter]))
        header = headers[delimiter]
        _require_columns(f"{path}, line {line}", header, columns)
        # A leading space is part of a completion, unless the header shows that it comes with every separator.
        spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0
        rows = csv.reader(itertools.chain([first], file), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        for number, row in enumerate(rows):
            if number and any(cell.strip() for cell in row):
                if len(row) < len(header) or any(row[len(header) :]):
                    raise csv.Error(f"it has {len(row)} fields where the header has {len(header)}")
                yield line, {name: cell for name, cell in zip(header, row) if name in columns}
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: the row is not valid CSV ({error}); put a field that holds a separator, quote or "
            "line break in double quotes, and double each quote inside it."
        ) from None


def _table_rows(path: Path, columns: Collection[str]) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        if kind_of(path) == "arrow":
            from datasets import Dataset

            dataset = Dataset.from_file(str(path))
            yield from dataset.select_columns(_require_columns(str(path), dataset.column_names, columns))
            return
        with pyarrow.parquet.ParquetFile(path) as table:
            wanted = _require_columns(str(path), table.schema_arrow.names, columns)
            for batch in table.iter_batches(256, columns=wanted):
                yield from batch.to_pylist()
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise UsageError(f"cannot read {path}: {error}. If it is truncated or damaged, copy it again.") from None


def _require_columns(where: str, names: list[str], columns: Collection[str]) -> list[str]:
    found = [name for name in names if name in columns]
    if not found or len(set(found)) < len(found):
        raise UsageError(
            f"{where}: the columns are {name_some([repr(name[:40]) for name in names])}; the header must come first, "
            f"and name some of {', '.join(columns)}, each once."
        )
    return found
