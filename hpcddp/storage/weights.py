"""The trained model, from whichever file holds it: whole for a plain script, or a tensor at a time."""

import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcddp.errors import UsageError
from hpcddp.storage.base_model import BaseModel
from hpcddp.storage.hdf5 import open_snapshot, read_base_model, unescape
from hpcddp.storage.manifest import NAME, Damaged, Manifest, list_checkpoints, read_manifest, step_of, verify_files
from hpcddp.tensors.host import from_array
from hpcddp.tensors.objects import from_bytes


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that takes no memory until it is read."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass
class SavedModel:
    """A `state_dict` in a file."""

    path: Path
    step: int
    base_model: BaseModel | None
    manifest: Manifest | None = None  # of a checkpoint
    tensors: dict[str, LazyTensor] = field(default_factory=dict)  # tied keys share one object
    extra_state: dict[str, Any] = field(default_factory=dict)
    sparse: dict[LazyTensor, str] = field(default_factory=dict)  # the model's layouts of those stored as dense

    def __post_init__(self) -> None:
        base = self.base_model
        for name, reference in base.weights.items() if base else ():
            dtype = getattr(torch, reference.dtype)
            tensor = LazyTensor(tuple(reference.shape), dtype, partial(_read_base, base, name, dtype))
            self.tensors |= dict.fromkeys(reference.keys, tensor)


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A plain `state_dict` from a run's folder, a model.h5, a snapshot or a checkpoint. It needs no launcher.

    From a run's folder it takes model.h5, or the newest checkpoint that verifies if the run has gone on since.
    """
    with open_weights(Path(path)) as saved:
        loaded = {tensor: tensor.read() for tensor in dict.fromkeys(saved.tensors.values())}
        loaded |= {tensor: loaded[tensor].to_sparse(layout=getattr(torch, how)) for tensor, how in saved.sparse.items()}
        return {key: loaded[tensor] for key, tensor in saved.tensors.items()} | saved.extra_state


@contextmanager
def open_weights(path: Path) -> Iterator[SavedModel]:
    """What `load_weights` would load."""
    source = _source(path)
    if source.is_dir():
        yield _from_checkpoint(source)
    else:
        with open_snapshot(source) as file:
            yield _from_snapshot(source, file)


def checkpoints_in(folder: Path) -> list[Path]:
    """Of a run, or of a folder of checkpoints, oldest first."""
    return list_checkpoints(folder / "checkpoints") or list_checkpoints(folder)


def _source(path: Path) -> Path:
    """The HDF5 file or the verified checkpoint that a path stands for."""
    if not path.is_dir():
        return path
    if (path / NAME).exists():
        try:
            verify_files(path, read_manifest(path))
        except Damaged as error:
            raise UsageError(f"{path} is damaged: {error}. Use an earlier checkpoint.") from None
        return path
    finished = -1
    if (path / "model.h5").exists():
        with open_snapshot(path / "model.h5") as file:
            finished = int(file.attrs["step"])
    for checkpoint in reversed(checkpoints_in(path)):
        if step_of(checkpoint) > finished:
            try:
                verify_files(checkpoint, read_manifest(checkpoint))
                return checkpoint
            except Damaged as error:
                warnings.warn(f"skipping the damaged checkpoint {checkpoint}: {error}", stacklevel=5)
    if finished < 0:
        raise UsageError(
            f"{path} holds no model.h5 and no whole checkpoint; give a run's folder, a snapshot or a checkpoint."
        )
    return path / "model.h5"


def _read_base(base: Any, name: str, dtype: torch.dtype) -> Tensor:
    stored = base.verified(name)
    return from_array(stored.array(), stored.dtype).to(dtype, copy=True)  # and not a map of a file that may change


def _read_dataset(dataset: Any) -> Tensor:
    return from_array(np.asarray(dataset[()]), dataset.attrs["dtype"])


def _from_snapshot(path: Path, file: Any) -> SavedModel:
    if left_out := file.attrs.get("left_out"):
        raise UsageError(f"{path} is {left_out}; load the run's model.h5 or a checkpoint.")
    saved = SavedModel(path, int(file.attrs["step"]), read_base_model(file))
    seen: dict[object, LazyTensor] = {}  # tied names share a dataset
    for kind in ("weights", "buffers"):
        for name, dataset in file[kind].items():
            if dataset.attrs.get("persistent", 1):
                dtype = getattr(torch, dataset.attrs["dtype"])
                tensor = seen.setdefault(dataset.id, LazyTensor(dataset.shape, dtype, partial(_read_dataset, dataset)))
                keys = json.loads(dataset.attrs["keys"]) if "keys" in dataset.attrs else [unescape(name)]
                saved.tensors |= dict.fromkeys(keys, tensor)
                if "layout" in dataset.attrs:
                    saved.sparse[tensor] = dataset.attrs["layout"]
    for name, dataset in file.get("extra_state", {}).items():
        saved.extra_state[unescape(name)] = from_bytes(torch.from_numpy(dataset[()]), f"{name} in {path}")
    return saved


def _from_checkpoint(path: Path) -> SavedModel:
    from hpcddp.storage.dcp import Reader

    manifest = read_manifest(path)
    try:
        reader = Reader(path)
    except Damaged as error:
        raise UsageError(f"{path} is damaged: {error}. Use an earlier checkpoint.") from None
    saved = SavedModel(path, manifest["step"], BaseModel.from_json(manifest.get("base_model")), manifest)
    for key, (shape, dtype) in reader.tensors().items():
        kind, _, name = key.partition("/")
        if kind == "weights" or (kind == "buffers" and name not in manifest["transient_buffers"]):
            keys = manifest.get("state_dict_keys", {}).get(name, [name, *manifest["aliases"].get(name, [])])
            tensor = LazyTensor(shape, dtype, partial(reader.read, key))
            saved.tensors |= dict.fromkeys(keys, tensor)
            if name in manifest.get("sparse_buffers", {}):
                saved.sparse[tensor] = manifest["sparse_buffers"][name]
        elif kind == "extra_state":
            saved.extra_state[name] = from_bytes(reader.read(key), f"{name} in {path}")
    return saved
