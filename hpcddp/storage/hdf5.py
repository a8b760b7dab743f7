"""The snapshot format that docs/formats.md describes: names, stored types and digest tables. No torch, no MPI."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcddp.errors import UsageError, format_bytes
from hpcddp.storage.base_model import BaseModel

if TYPE_CHECKING:  # every rank needs `Table`, but only one opens files, and h5py takes 3 MB in each
    import h5py

FORMAT_VERSION = 1  # of a file that holds every weight itself
REFERRING_VERSION = 2  # of one that leaves some to a base model, and which an older reader must not take for whole

_ESCAPES = {"%": "%25", "/": "%2F", "\0": "%00"}
_WHOLE_NAMES = {".": "%2E", "": "%"}

# A chunk index costs more than compression saves on anything smaller.
_COMPRESS_ABOVE = 1 << 14

# Exponent bits, bias, and the bit patterns that are NaN (None: IEEE's infinities and NaNs).
_FLOAT8 = {
    "float8_e4m3fn": (4, 7, [0x7F, 0xFF]),
    "float8_e4m3fnuz": (4, 8, [0x80]),
    "float8_e5m2": (5, 15, None),
    "float8_e5m2fnuz": (5, 16, [0x80]),
}


@dataclass
class Table:
    """The digests of one set of ranks that should hold the same tensors: a `/digests/<n>` group."""

    ranks: np.ndarray  # int [R]
    tensors: list[str]  # K of `kind/name`, not escaped
    values: np.ndarray  # uint64 [V, K, 2]; zero where the tensor is absent
    variant: np.ndarray  # int [R]: each rank's row in `values` and `finite`
    finite: np.ndarray  # bool [V, K]
    compared: np.ndarray  # bool [K]


def escape(name: str) -> str:
    """A tensor's name as one HDF5 link name."""
    return _WHOLE_NAMES.get(name) or re.sub("[%/\0]", lambda match: _ESCAPES[match[0]], name)


def unescape(name: str) -> str:
    """The inverse of `escape`."""
    return "" if name == "%" else re.sub("%(25|2F|00|2E)", lambda match: chr(int(match[1], 16)), name)


def open_snapshot(path: str | os.PathLike[str]) -> h5py.File:
    """Open a snapshot or a model.h5 to read. Locking is off, since cluster file systems often refuse it."""
    import h5py

    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist; give a run's folder, a snapshot in its parity/ or its model.h5.")
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder; give a snapshot (parity/step-*.h5 in a run's folder) or a model.h5.")
    try:
        file = h5py.File(path, "r", locking=False)
    except OSError as error:
        raise UsageError(f"{path} {_why_unreadable(path, error)}.") from None
    try:
        _check_version(path, file)
    except BaseException:
        file.close()
        raise
    return file


def _why_unreadable(path: str | os.PathLike[str], error: OSError) -> str:
    if isinstance(error, PermissionError):
        return "cannot be read: permission denied; ask its owner for read access"
    size = os.path.getsize(path)
    if size == 0:
        return "is empty (0 bytes); copy it again, or use an earlier snapshot"
    if "truncated" in str(error):
        return f"is truncated at {format_bytes(size)}; copy it again, or use an earlier snapshot"
    if "signature not found" in str(error):
        return "is not an HDF5 file; give a snapshot (parity/step-*.h5 in a run's folder) or a model.h5"
    return f"is damaged, truncated or open for writing (HDF5 says: {error}); copy it again, or use an earlier snapshot"


def _check_version(path: str | os.PathLike[str], file: h5py.File) -> None:
    try:
        version = file.attrs.get("format_version")
    except (OSError, KeyError, RuntimeError) as error:
        raise UsageError(f"{path} is damaged (HDF5 says: {error}); copy it again.") from None
    if not isinstance(version, int | np.integer) or version < 1:
        raise UsageError(
            f"{path} is HDF5 but not an hpcddp snapshot: it has no valid format_version attribute; "
            "give a snapshot (parity/step-*.h5 in a run's folder) or a model.h5."
        )
    if version > REFERRING_VERSION:
        raise UsageError(
            f"{path} has snapshot format {version}, newer than the {REFERRING_VERSION} that this release reads; "
            "upgrade hpcddp."
        )


def write_base_model(file: h5py.File, base: BaseModel) -> None:
    """Record the base model, and raise the format version if weights are left to it."""
    _write(file, "base_model", np.frombuffer(json.dumps(base.to_json()).encode(), np.uint8))
    if base.weights:
        file.attrs["format_version"] = REFERRING_VERSION


def read_base_model(file: h5py.File) -> BaseModel | None:
    """None for a file that records none."""
    try:
        if "base_model" not in file and file.attrs["format_version"] < REFERRING_VERSION:
            return None
        return BaseModel.from_json(json.loads(file["base_model"][()].tobytes()))
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"{file.filename} is damaged ({error}); copy it again, or use another file.") from None


def widen(array: np.ndarray, dtype: str) -> np.ndarray:
    """The values of a stored array as float64 or complex128. `dtype` is the torch type's name, without `torch.`."""
    array = np.asarray(array)
    # Widening a signalling NaN raises the invalid flag, and the NaN itself is what the caller wants.
    with np.errstate(invalid="ignore"):
        if dtype == "bfloat16":
            bits = array.astype(np.uint32)
            bits <<= 16
            return bits.view(np.float32).astype(np.float64)
        if dtype.startswith(("float8", "float4", "complex32", "bits")):
            return np.asarray(_float8_values(dtype)[array])
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _float8_values(dtype: str) -> np.ndarray:
    """What each of the 256 bit patterns means."""
    bits = np.arange(256)
    if dtype == "float8_e8m0fnu":
        return np.where(bits == 255, np.nan, 2.0 ** (bits - 127))
    if dtype not in _FLOAT8:
        raise UsageError(f"values of type {dtype} cannot be decoded by this release; read their bits with h5py.")
    exponent_bits, bias, nans = _FLOAT8[dtype]
    steps = 1 << (7 - exponent_bits)
    exponent, fraction = np.divmod(bits & 0x7F, steps)
    values = (fraction / steps + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if nans is None:
        values = np.where(exponent == (1 << exponent_bits) - 1, np.where(fraction == 0, np.inf, np.nan), values)
    else:
        values[nans] = np.nan
    return np.where(bits & 0x80, -values, values)


def write_tables(file: h5py.File, tables: Iterable[Table]) -> None:
    """Store the digest tables under /digests."""
    import h5py

    digests = file.create_group("digests")
    for number, table in enumerate(tables):
        group = digests.create_group(str(number))
        # Fixed-length strings can hold a NUL, compress, and need no 4 KiB heap.
        names = [name.encode() for name in table.tensors]
        width = max([1, *map(len, names)])
        _write(group, "tensors", np.array(names, h5py.string_dtype("utf-8", width)))
        if any(name.endswith(b"\0") for name in names):  # which the padding would swallow
            _write(group, "name_lengths", np.array([len(name) for name in names], np.int32))
        _write(group, "ranks", np.asarray(table.ranks, np.int32))
        _write(group, "variant", np.asarray(table.variant, np.int32))
        _write(group, "values", np.asarray(table.values, np.uint64))
        _write(group, "finite", np.asarray(table.finite, bool))
        _write(group, "compared", np.asarray(table.compared, bool))


def _write(group: h5py.Group, name: str, array: np.ndarray) -> None:
    settings: dict[str, Any] = {}
    if array.nbytes > _COMPRESS_ABOVE:
        # Variants mostly repeat each other, and rows this short keep the repeats inside deflate's 32 KiB window.
        most = (1 << 14,) if array.ndim == 1 else (256, 256, 2)
        settings = {"chunks": tuple(map(min, array.shape, most)), "compression": "gzip", "compression_opts": 1}
    group.create_dataset(name, data=array, track_times=False, **settings)


def read_tables(file: h5py.File) -> list[Table]:
    """The file's digest tables in order; none for a model.h5."""
    try:
        digests = file.get("digests", {})
        return [_read_table(digests[number]) for number in sorted(digests, key=int)]
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise UsageError(f"{file.filename} has a damaged digest table ({error}); use another snapshot.") from None


def _read_table(group: h5py.Group) -> Table:
    names = [bytes(name) for name in group["tensors"][()]]
    if "name_lengths" in group:
        names = [name.ljust(length, b"\0") for name, length in zip(names, group["name_lengths"][()])]
    table = Table(
        ranks=np.asarray(group["ranks"], np.int64),
        tensors=[name.decode() for name in names],
        values=np.asarray(group["values"][()], np.uint64),
        variant=np.asarray(group["variant"], np.int64),
        finite=np.asarray(group["finite"][()], bool),
        compared=np.asarray(group["compared"][()], bool),
    )
    shape = (len(table.values), len(names))
    if (
        (table.values.shape, table.finite.shape, table.compared.shape) != ((*shape, 2), shape, shape[1:])
        or table.variant.shape != table.ranks.shape
        or ((table.variant < 0) | (table.variant >= shape[0])).any()
    ):
        raise ValueError(f"the arrays in {group.name} do not fit each other")
    return table
