"""The records of a JSON, CSV, Parquet or Arrow file, one at a time, each with its place in the file."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from hpcddp.corpus.records import ClassName
from hpcddp.data.file_lists import kind_of
from hpcddp.data.text_files import open_text, unreadable
from hpcddp.errors import UsageError, name_some

LONGEST_RECORD = 2**26  # characters
BLOCK = 2**20
_SPACE = re.compile(r"[ \t\n\ufeff]*")  # `cat` leaves each file's byte order mark in the middle


class Widened(float):
    """A whole number in a table's column of floats, which may have been written as 1 or as 1.0."""


class Struct(dict[str, Any]):
    """An object in a table, without its null fields: a column's type gives each object the fields of all others."""

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__((name, value) for name, value in fields.items() if value is not None)
        self._fields = fields

    def with_nulls(self, names: Collection[str]) -> dict[str, Any]:
        """The object, if these fields are known to have been given."""
        return {name: value for name, value in self._fields.items() if value is not None or name in names}


def read_records(path: Path, forms: Collection[str], wanted: Collection[str], needs: str) -> Iterator[tuple[str, Any]]:
    """Pairs such as `("line 3", record)`. Of a table, only the columns that are `wanted` are read.

    A table with no column in `forms` is refused, with the advice that it should have what it `needs`.
    """
    kind = kind_of(path)
    if kind in ("parquet", "arrow"):
        yield from _table_rows(path, forms, wanted, needs)
        return
    with open_text(path) as file:
        yield from _csv_rows(file, path, forms, needs) if kind == "csv" else _JsonReader(file, path).records()


def _too_long(path: Path, place: str) -> UsageError:
    return UsageError(
        f"{path}, {place}: the record is longer than {LONGEST_RECORD:,} characters; split it, or give a long text as "
        "a .txt file."
    )


class _JsonReader:
    """Values one after another, or the items of arrays, without the whole file in memory."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._decoder = json.JSONDecoder()
        self._text, self._position, self._line = "", 0, 1

    def records(self) -> Iterator[tuple[str, Any]]:
        while self._peek():
            if not self._take("["):
                yield self._value("")
            elif not self._take("]"):
                for number in itertools.count(1):
                    yield self._value(f" (record {number})")  # a whole array may be on one line
                    if not self._take(","):
                        break
                if not self._take("]"):
                    raise self._invalid("the array needs a comma or its closing ] here")

    def _value(self, detail: str) -> tuple[str, Any]:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
                break
            except RecursionError:
                raise self._invalid("it is nested too deeply") from None
            except ValueError as error:
                pending = len(self._text) - self._position
                if self._read(min(max(BLOCK, pending), LONGEST_RECORD - pending)):
                    continue
                at = getattr(error, "pos", self._position)
                near = self._text[max(self._position, at - 30) : at + 10]
                cause = f"{getattr(error, 'msg', error)} near {near!r}"
                if pending >= LONGEST_RECORD and (at >= len(self._text) - 10 or "Unterminated" in cause):
                    raise _too_long(self._path, f"line {self._line}") from None
                raise self._invalid(cause) from None
        line = self._line
        self._advance(end)
        return f"line {line}{detail}", value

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


def _csv_rows(file: IO[str], path: Path, forms: Collection[str], needs: str) -> Iterator[tuple[str, dict[str, str]]]:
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
        delimiter = max(headers, key=lambda delimiter: sum(name in forms for name in headers[delimiter]))
        header = headers[delimiter]
        _require_columns(f"{path}, line {line}", header, forms, needs)
        # A leading space is part of a completion, unless the header shows that it comes with every separator.
        spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0
        rows = csv.reader(itertools.chain([first], file), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        for number, row in enumerate(rows):
            if number and any(cell.strip() for cell in row):
                if len(row) < len(header) or any(row[len(header) :]):
                    raise csv.Error(f"it has {len(row)} fields where the header has {len(header)}")
                yield f"line {line}", dict(zip(header, row))
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: the row is not valid CSV ({error}); put a field that holds a separator, quote or "
            "line break in double quotes, and double each quote inside it."
        ) from None


def _table_rows(
    path: Path, forms: Collection[str], wanted: Collection[str], needs: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow

    try:
        with contextlib.ExitStack() as stack:
            schema, batches = _open_table(path, stack)
            _require_columns(str(path), [name.strip().lower() for name in schema.names], forms, needs)
            readers = {field.name: _reader(field.type) for field in schema if field.name.strip().lower() in wanted}
            readers |= {name: reader for name, reader in _class_readers(schema).items() if name in readers}
            unread, row = dict.fromkeys(set(schema.names) - readers.keys(), True), 0
            for batch in batches(list(readers)):
                step = max(1, BLOCK * len(batch) // max(1, batch.nbytes))
                for start in range(0, len(batch), step):
                    rows = batch.slice(start, step)
                    if rows.nbytes > LONGEST_RECORD:
                        for at in (at for at in range(len(rows)) if rows.slice(at, 1).nbytes > LONGEST_RECORD):
                            raise _too_long(path, f"row {row + at + 1}")
                    for values in rows.to_pylist():
                        row += 1
                        yield f"row {row}", {name: read(values[name]) for name, read in readers.items()} | unread
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise unreadable(path, error) from None


def _class_readers(schema: Any) -> dict[str, Callable[[int | None], ClassName | None]]:
    """For each column of class numbers whose names `datasets` has recorded, a function that gives the name."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})

    def name_of(classes: tuple[str, ...], number: int | None) -> ClassName | None:
        if number is None:
            return None
        name = ClassName(classes[number] if 0 <= number < len(classes) else number)
        name.classes = classes
        return name

    return {
        column: partial(name_of, tuple(map(str, feature["names"])))
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _open_table(path: Path, stack: contextlib.ExitStack) -> tuple[Any, Callable[[list[str]], Iterator[Any]]]:
    """The schema, and a function that gives some columns in batches."""
    import pyarrow.ipc
    import pyarrow.parquet

    if kind_of(path) == "parquet":
        table = stack.enter_context(pyarrow.parquet.ParquetFile(path, buffer_size=BLOCK, pre_buffer=False))
        size = sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
        rows = min(256, 1 + BLOCK * table.metadata.num_rows // max(1, size))
        return table.schema_arrow, lambda names: table.iter_batches(rows, columns=names, use_threads=False)
    source = stack.enter_context(pyarrow.memory_map(str(path)))
    try:
        reader = batches = pyarrow.ipc.open_stream(source)  # as `datasets` writes it
    except pyarrow.ArrowInvalid:
        reader = pyarrow.ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    return reader.schema, lambda names: (batch.select(names) for batch in batches)


def _reader(kind: Any) -> Callable[[Any], Any]:
    """A function from what pyarrow gives for a value of this type to what JSON would give."""
    from pyarrow import types

    def unless_null(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda value: None if value is None else read(value)

    if getattr(kind, "extension_name", None) == "arrow.json":
        return unless_null(json.loads)
    if types.is_floating(kind):
        return unless_null(lambda number: Widened(number) if number.is_integer() else number)
    if types.is_struct(kind):
        fields = {field.name: _reader(field.type) for field in kind}
        return unless_null(lambda value: Struct({name: read(value[name]) for name, read in fields.items()}))
    if types.is_map(kind):
        item = _reader(kind.item_type)
        return unless_null(lambda pairs: {key: item(value) for key, value in pairs})
    if types.is_nested(kind) and hasattr(kind, "value_type") and not types.is_integer(kind.value_type):
        item = _reader(kind.value_type)
        return unless_null(lambda values: list(map(item, values)))
    return lambda value: value


def _require_columns(where: str, names: list[str], forms: Collection[str], needs: str) -> None:
    found = [name for name in names if name in forms]
    if not found or len(set(filter(None, names))) < len(list(filter(None, names))):
        raise UsageError(
            f"{where}: the columns are {name_some([repr(name[:40]) for name in names])}; the header must come first, "
            f"name each column once, and have {needs}."
        )
