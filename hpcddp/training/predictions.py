"""`evaluate --predictions`: one rank writes each batch's rows in their place, and holds no more than those."""

import dataclasses
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
from torch import Tensor

from hpcddp.errors import UsageError
from hpcddp.parallel.model import ParallelModel
from hpcddp.runs.folder import sync_to_disk, to_json
from hpcddp.runs.hdf5_files import new_hdf5
from hpcddp.storage.hdf5 import escape
from hpcddp.training.outputs import Column, collect, columns_of, first_with_outputs, with_columns

if TYPE_CHECKING:
    from hpcddp.workloads.llm.scores import RecordScores

FORMAT = 1
Arrays = dict[str, np.ndarray]


def refuse_taken(path: Path) -> None:
    """Only a new file will do."""
    if os.path.lexists(path):
        raise UsageError(f"{path} is there already, and evaluate overwrites nothing; give --predictions a new name.")
    if path.suffix not in (".h5", ".hdf5", ".hdf"):
        raise UsageError(f"--predictions writes HDF5, and {path} would not look it; name it {path.stem}.h5.")


@dataclasses.dataclass
class _Held:
    column: Column


def _by_path(value: Any, path: str) -> Iterator[tuple[str, Column]]:
    """A dict's parts go by their keys, and a tuple's by their places."""
    if isinstance(value, _Held):
        yield path, value.column
        return
    if isinstance(value, Mapping):
        parts = dict(value.items())
    elif dataclasses.is_dataclass(value):
        parts = {spec.name: getattr(value, spec.name) for spec in dataclasses.fields(value)}
    else:
        parts = dict(zip(getattr(value, "_fields", range(len(value))), value))
    for name, part in parts.items():
        yield from _by_path(part, f"{path}/{escape(str(name))}")


def _storable(array: np.ndarray) -> np.ndarray:
    return array.astype(h5py.string_dtype()) if array.dtype.kind in "US" else array


def _arrays(value: Any, rows: int, path: str) -> Arrays:
    """Those parts that have a row for each sample."""
    found = {}
    for name, column in _by_path(with_columns(value, [_Held(each) for each in columns_of(value, rows)]), path):
        if column is not None:
            found[name] = _storable(column.numpy() if isinstance(column, Tensor) else np.asarray(column))
    return {name: array for name, array in found.items() if array.dtype != object or array.dtype.metadata}


class Predictions:
    """A file that appears whole or not at all. Every rank must make each call."""

    def __init__(self, model: ParallelModel, path: Path, records: "RecordScores | None" = None) -> None:
        """With `records`, a sample holds several, and the file has a row for each of them."""
        self._model, self._path, self._records = model, path, records
        self._partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
        self._file: Any = None
        self._open_file = ExitStack()
        self._names: list[str] | None = None

    def __enter__(self) -> "Predictions":
        self._on_writer(self._open)
        return self

    def __exit__(self, *error: object) -> None:
        if self._file is not None:
            self._partial.unlink(missing_ok=True)
            with suppress(OSError):  # the file is given up, for a reason that has been reported
                self._open_file.close()

    def _on_writer(self, action: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                if self._model.mesh.rank == first_with_outputs(self._model):
                    action()
            except (OSError, RuntimeError) as error:
                raise UsageError(
                    f"cannot write {self._path}: {error}. Free some space or fix the permissions, or give another file."
                ) from None

        self._model.channel.together(attempt)

    def _open(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._open_file.enter_context(new_hdf5(self._partial))

    def begin(self, shares: list[range]) -> None:
        """Start a pass in which each data rank takes these samples."""
        self._left, self._samples = list(shares), len(self._records) if self._records else sum(map(len, shares))

    def add(self, output: Any, target: Any, rows: int) -> None:
        """Take each rank's next batch."""
        own = None
        if rows and self._records:
            own = self._model.mesh.data_rank, rows, self._records.arrays(output, target)
        elif rows:
            own = self._model.mesh.data_rank, rows, _arrays(output, rows, "outputs") | _arrays(target, rows, "targets")
        self._on_writer(partial(self._write, collect(self._model, own)))

    def _write(self, batches: list[tuple[int, int, Arrays]]) -> None:
        for data_rank, rows, arrays in batches:
            places, self._left[data_rank] = self._left[data_rank][:rows], self._left[data_rank][rows:]
            if len(places) < rows:
                raise _not_by_sample()
            where: Any = slice(places.start, places.stop)
            if self._records:
                where, numbers = self._records.places(places)
                order = where.argsort()  # HDF5 takes places only in rising order
                where, arrays = (
                    where[order],
                    {name: _storable(each[order]) for name, each in (arrays | numbers).items()},
                )
            if self._names is None:
                self._create(arrays)
            for name in self._names or ():
                dataset, array = self._file[name], arrays.get(name)
                if array is None:  # its first dimension only happened to be the number of samples
                    del self._file[name]
                    self._names = [each for each in self._names or () if each != name]
                elif array.shape[1:] != dataset.shape[1:]:
                    raise UsageError(
                        f"a sample's /{name} has the shape {dataset.shape[1:]} in one batch and {array.shape[1:]} in "
                        "another, and --predictions writes one array; pad every batch to one length."
                    )
                else:
                    dataset[where] = array

    def _create(self, arrays: Arrays) -> None:
        self._names = list(arrays)
        self._check_has_outputs()
        for name, array in arrays.items():
            self._file.create_dataset(name, (self._samples, *array.shape[1:]), array.dtype, track_times=False)

    def _check_has_outputs(self) -> None:
        if not any(name.startswith("outputs") for name in self._names or ()):
            raise _not_by_sample()

    def publish(self, weights: str, evaluation: Mapping[str, float]) -> None:
        """Give the file its name."""

        def finish() -> None:
            self._check_has_outputs()
            if any(self._left):
                raise _not_by_sample()
            self._file.attrs.update({"predictions_format": FORMAT, "weights": weights, "metrics": to_json(evaluation)})
            self._open_file.close()
            sync_to_disk(self._partial)
            refuse_taken(self._path)
            self._partial.rename(self._path)

        self._on_writer(finish)


def _not_by_sample() -> UsageError:
    return UsageError(
        "--predictions writes a row for each held-out sample, and the outputs or the targets have another number; keep "
        "the samples in their first dimension."
    )
