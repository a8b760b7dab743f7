"""Finding a snapshot and measuring its tensors, a slab at a time so that none has to fit in memory."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from hpcddp.errors import UsageError
from hpcddp.storage.base_model import BaseModel, Reference
from hpcddp.storage.hdf5 import escape, open_snapshot, read_base_model, unescape, widen
from hpcddp.storage.safetensors_header import FileTensor

KINDS = ("weights", "grads", "buffers")

# Measuring holds several float64 copies of a slab.
SLAB_ELEMENTS = 1 << 19


@dataclass
class Snapshot:
    """An open file and its root attributes."""

    path: Path
    file: h5py.File
    step: int
    world_size: int
    left_out: str
    run: dict[str, Any]
    base_model: BaseModel | None

    @property
    def is_model(self) -> bool:
        return not any(name in self.file for name in ("grads", "ranks", "digests"))

    def hosts(self) -> list[str]:
        return [host.decode(errors="replace") for host in self.file["hosts"][()]] if "hosts" in self.file else []

    def logical(self) -> dict[str, str]:
        """Where in the file each `kind/name` of the whole model is."""
        stored = {f"{kind}/{unescape(link)}": f"{kind}/{link}" for kind in KINDS for link in self.file.get(kind, ())}
        return {key: f"weights/{escape(key.partition('/')[2])}" for key in self.references} | stored

    @cached_property
    def references(self) -> dict[str, Reference]:
        """The weights that the file leaves to its base model, by `weights/name`."""
        weights = self.base_model.weights.values() if self.base_model else ()
        return {f"weights/{name}": reference for reference in weights for name in reference.names}

    def tensor(self, key: str, path: str) -> h5py.Dataset:
        """An entry of `logical`, from the file or from its base model."""
        if self.base_model is None or key not in self.references:
            return tensor_at(self.file, path)
        return _BaseDataset(self.base_model.verified(self.references[key].names[0]), self.references[key].dtype)


class _BaseDataset:
    """A base model's weight, with as much of a dataset's interface as measuring needs."""

    def __init__(self, stored: FileTensor, held_as: str) -> None:
        self._stored, self._array = stored, cache(stored.array)
        self.shape, self.size = stored.shape, math.prod(stored.shape)
        self.dtype = np.dtype(stored.numpy_type if held_as == stored.dtype else np.float32)
        self.attrs = {"dtype": stored.dtype if held_as == stored.dtype else "float32"}

    def __getitem__(self, index: Any) -> np.ndarray:
        slab = self._array()[index]
        return slab if self.attrs["dtype"] == self._stored.dtype else widen(slab, self._stored.dtype).astype(self.dtype)


@dataclass
class Gap:
    """How far apart two tensors of one shape are."""

    largest: float = 0.0  # the largest absolute difference; infinite where only one side is finite
    scale: float = 0.0  # the largest finite magnitude on either side
    unequal: int = 0  # how many values differ at all


def snapshots_in(folder: Path) -> list[Path]:
    """A run's snapshots, oldest first."""
    matches = ((re.fullmatch(r"step-(\d+)\.h5", path.name), path) for path in folder.glob("parity/step-*.h5"))
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]


def locate(path: Path) -> Path:
    """The file that a path stands for: itself, or a run's newest snapshot, or else the run's model.h5."""
    if not path.is_dir():
        return path
    if snapshots := snapshots_in(path):
        return snapshots[-1]
    if (path / "model.h5").exists():
        return path / "model.h5"
    raise UsageError(f"{path} holds neither parity/step-*.h5 nor model.h5; give a run's folder or one of those files.")


@contextmanager
def reading(path: Path) -> Iterator[Snapshot]:
    """An open snapshot with its attributes."""
    with open_snapshot(path) as file:
        try:
            attrs = file.attrs
            step, world_size, left_out = int(attrs["step"]), int(attrs["world_size"]), _text(attrs.get("left_out", ""))
            run = dict(json.loads(_text(attrs.get("run", "")) or "{}"))
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise UsageError(f"{path} has missing or damaged root attributes ({error}); use another file.") from None
        yield Snapshot(path, file, step, world_size, left_out, run, read_base_model(file))


@contextmanager
def explaining_damage(*paths: Path) -> Iterator[None]:
    """HDF5 finds damage past a file's header only on reaching it, and h5py raises any of these for it."""
    try:
        yield
    except (KeyError, OSError, RuntimeError) as error:
        names = " or ".join(map(str, paths))
        raise UsageError(f"{names} is damaged (HDF5 says: {error}); copy it again, or use another file.") from None


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def tensor_at(file: h5py.File, path: str) -> h5py.Dataset:
    """The dataset at this path, which must hold numbers."""
    found = file[path]
    if not isinstance(found, h5py.Dataset) or found.shape is None or found.dtype.kind not in "biufc":
        raise UsageError(f"{path} in {file.filename} is not an array of numbers; use a file that hpcddp wrote.")
    return found


def dtype_of(dataset: h5py.Dataset) -> str:
    """The torch type's name. NumPy's is the same for every type that it has."""
    return _text(dataset.attrs.get("dtype", dataset.dtype.name)).removeprefix("torch.")


def slabs(shape: tuple[int, ...]) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cover an array in order, each of at most `SLAB_ELEMENTS` values."""
    if math.prod(shape) <= SLAB_ELEMENTS:
        yield ()
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= SLAB_ELEMENTS)
    rows = SLAB_ELEMENTS // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], rows):
            yield (*outer, slice(start, start + rows))


def scan(dataset: h5py.Dataset, name: str) -> tuple[tuple[int, int], int]:
    """A digest of a tensor's type, shape and bits, and how many of its values are not finite.

    A buffer may hold infinities, as masks do, so only its NaNs count.
    """
    dtype = dtype_of(dataset)
    digest = xxhash.xxh3_128(f"{dtype}{dataset.shape}".encode())
    bad = 0
    for index in slabs(dataset.shape):
        slab = np.ravel(dataset[index])
        digest.update(slab.astype(slab.dtype.newbyteorder("<"), copy=False).view(np.uint8).data)
        if "float" in dtype or "complex" in dtype:
            values = slab if slab.dtype.kind in "fc" else widen(slab, dtype)
            bad += int(np.count_nonzero(np.isnan(values) if name.startswith("buffers/") else ~np.isfinite(values)))
    return divmod(digest.intdigest(), 1 << 64), bad


def measure(first: h5py.Dataset, second: h5py.Dataset) -> Gap:
    """How two stored tensors differ."""
    gap = Gap()
    types = dtype_of(first), dtype_of(second)
    whole_numbers = not any("float" in dtype or "complex" in dtype for dtype in types)
    for index in slabs(first.shape):
        stored = np.ravel(first[index]), np.ravel(second[index])
        a, b = map(widen, stored, types)
        for values in (a, b):
            gap.scale = max(gap.scale, float(np.abs(values).max(initial=0, where=np.isfinite(values))))
        unequal = stored[0] != stored[1] if whole_numbers else (a != b) & ~(np.isnan(a) & np.isnan(b))
        if unequal.any():
            with np.errstate(invalid="ignore", over="ignore"):
                largest = float(np.abs(a[unequal] - b[unequal]).max())
            # float64 cannot tell neighbouring integers apart above 2**53.
            gap.largest = max(gap.largest, math.inf if math.isnan(largest) else largest, float(whole_numbers))
            gap.unequal += int(np.count_nonzero(unequal))
    return gap
