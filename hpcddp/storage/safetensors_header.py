"""Which safetensors files a model has, and where each tensor lies in them. It needs neither torch nor MPI.

The library does not tell a tensor's place in its file, which digests and NumPy's memory maps need.
"""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from hpcddp.data.file_prints import file_digest
from hpcddp.errors import UsageError

TYPES = {  # torch's names, and the format's
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


@dataclass(frozen=True)
class FileTensor:
    """Where a tensor lies in a safetensors file."""

    path: Path
    offset: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: str  # torch's name; or the format's, if it is not among `TYPES`

    @property
    def has_array(self) -> bool:
        """Whether it holds floating-point values that `array` can give."""
        return self.dtype in ("float64", "float32", "float16", "bfloat16") and self.nbytes > 0

    @property
    def numpy_type(self) -> str:
        return "uint16" if self.dtype == "bfloat16" else self.dtype

    def array(self) -> np.ndarray:
        """Mapped from the file, so that only what is used is read. bfloat16 appears as uint16."""
        flat = np.memmap(self.path, self.numpy_type, "c", self.offset, (math.prod(self.shape),))
        return np.asarray(flat).reshape(self.shape)

    def digest(self) -> str:
        return file_digest(self.path, self.offset, self.nbytes)


@dataclass(frozen=True)
class _EndToEnd(FileTensor):
    """Its path and offset are those of its first piece."""

    pieces: tuple[FileTensor, ...]

    def array(self) -> np.ndarray:
        return np.concatenate([piece.array().ravel() for piece in self.pieces]).reshape(self.shape)

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest("".join(piece.digest() for piece in self.pieces).encode())


def find_tensor(found: Sequence[FileTensor | None], shape: Sequence[int]) -> FileTensor | None:
    """The tensor of this shape that is the one which was found, or several laid end to end. None if there is none."""
    pieces = tuple(piece for piece in found if piece is not None and piece.has_array)
    if len(pieces) < len(found) or len({piece.dtype for piece in pieces}) > 1:
        return None
    first, size = pieces[0], sum(math.prod(piece.shape) for piece in pieces)
    if len(pieces) == 1:
        return first if first.shape == tuple(shape) else None
    whole = _EndToEnd(first.path, first.offset, sum(each.nbytes for each in pieces), tuple(shape), first.dtype, pieces)
    return whole if size == math.prod(shape) else None


def file_tensors(path: Path) -> dict[str, FileTensor]:
    """A file's tensors, by key in sorted order. Raises `OSError` or `ValueError` for a bad file."""
    names = {stored: name for name, stored in TYPES.items()}
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LONGEST_HEADER:
            raise ValueError("it is not a safetensors file")
        text, size = file.read(length), os.fstat(file.fileno()).st_size
    found = {}
    try:
        for key, entry in sorted(json.loads(text).items()) if size >= 8 + length else ():
            if key != "__metadata__":
                (start, end), dtype = entry["data_offsets"], names.get(entry["dtype"], entry["dtype"])
                found[key] = FileTensor(path, 8 + length + start, end - start, tuple(entry["shape"]), dtype)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ValueError("it is not a safetensors file") from None
    expected = 8 + length + sum(tensor.nbytes for tensor in found.values())
    if size != expected:
        raise ValueError("it is cut short" if size < expected else "it is longer than its header says")
    return found


def files_at(path: Path) -> list[Path]:
    """The safetensors files that a path stands for: itself, or those of the model in a folder."""
    if not path.is_dir():
        return [path] if path.suffix == ".safetensors" else []
    if (path / "model.safetensors").exists():
        return [path / "model.safetensors"]
    index = path / "model.safetensors.index.json"
    if not index.exists():
        return sorted(path.glob("*.safetensors"))
    try:
        return [path / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{index} is not an index of safetensors files ({error!r}); copy it again.") from None
