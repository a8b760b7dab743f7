"""Weights in a pretrained model's safetensors files, read a slice at a time."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from hpcddp.errors import UsageError
from hpcddp.storage.safetensors_header import TYPES, file_tensors

_MAPPED_BYTES = 1 << 24


@dataclass(frozen=True)
class StoredWeight:
    """Where a tensor is stored. Slicing it reads that part, in the file's dtype."""

    model: str  # a name on the Hugging Face Hub, or an absolute folder
    revision: str | None  # the commit, for a model on the Hub
    file: str  # within the model
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    path: str  # the file on this machine

    def __getitem__(self, where: tuple[slice, ...]) -> Tensor:
        return read_slice(self, where)

    def read(self, ranges: list[range], values: Tensor) -> None:
        """Fills `values` with the block that has these indices in each dimension."""
        # Mapped pages count as a process's memory until the file is closed, so it is opened for a few rows at a time.
        count = max(1, _MAPPED_BYTES // (math.prod(self.shape[1:]) * self.dtype.itemsize))
        for start in range(0, len(values), count):
            part = [ranges[0][start : start + count], *ranges[1:]]
            values[start : start + count] = _mapped(self)[tuple(slice(each.start, each.stop) for each in part)]


def locate(path: str | os.PathLike[str]) -> tuple[str, str | None, str]:
    """The model, revision and file that a path stands for. The Hub's cache has them in its folders' names."""
    file = Path(os.path.abspath(path))
    for snapshot in file.parents:
        repository = snapshot.parent.parent.name
        if snapshot.parent.name == "snapshots" and repository.startswith("models--"):
            name = repository.removeprefix("models--").replace("--", "/")
            return name, snapshot.name, file.relative_to(snapshot).as_posix()
    return str(file.parent), None, file.name


def stored_weights(files: list[Path]) -> dict[str, StoredWeight]:
    """The tensors in these files, by key."""
    found: dict[str, StoredWeight] = {}
    for path in files:
        try:
            tensors = file_tensors(path)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"cannot read {path} as safetensors ({error}); check the path, or copy it again."
            ) from None
        for key, tensor in tensors.items():
            if key in found:
                raise UsageError(f"{key} is in both {found[key].path} and {path}; name the one file that you mean.")
            if tensor.dtype not in TYPES:
                raise UsageError(
                    f"{key} in {path} is of type {tensor.dtype}, which hpcddp cannot read; save it as bfloat16."
                )
            found[key] = StoredWeight(*locate(path), key, tensor.shape, getattr(torch, tensor.dtype), str(path))
    return found


def read_slice(stored: StoredWeight, where: tuple[slice, ...] = (), dtype: torch.dtype | None = None) -> Tensor:
    """A copy of a block of the tensor, or of all of it. Slices have no step."""
    where += (slice(None),) * (len(stored.shape) - len(where))
    ranges = [range(size)[cut] for size, cut in zip(stored.shape, where, strict=True)]
    values = torch.empty([len(indices) for indices in ranges], dtype=dtype or stored.dtype, device="cpu")
    if not values.numel():
        return values
    if not ranges:
        return values.copy_(_mapped(stored))
    stored.read(ranges, values)
    return values


def _mapped(stored: StoredWeight) -> Tensor:
    from safetensors import SafetensorError, safe_open

    fix = "restore the model's files, and leave them unchanged while a run uses them"
    try:
        with safe_open(stored.path, framework="pt") as file:
            tensor: Tensor = file.get_tensor(stored.key)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot read {stored.key} from {stored.path} ({error}); {fix}.") from None
    if (tuple(tensor.shape), tensor.dtype) != (stored.shape, stored.dtype):
        raise UsageError(
            f"{stored.key} in {stored.path} is {tensor.dtype} of shape {tuple(tensor.shape)}, and was {stored.dtype} "
            f"of shape {stored.shape}; {fix}."
        )
    return tensor
