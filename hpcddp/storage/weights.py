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
from hpcddp.runs.folder import AVERAGED_MODEL
from hpcddp.storage import safetensors
from hpcddp.storage.base_model import BaseModel
from hpcddp.storage.hdf5 import open_snapshot, read_base_model, unescape
from hpcddp.storage.manifest import (
    NAME,
    Damaged,
    Manifest,
    best_by_metric,
    list_checkpoints,
    monitored,
    read_manifest,
    step_of,
    verify_files,
)
from hpcddp.storage.quantized import WidenedWeight, plain_weights
from hpcddp.storage.safetensors_header import files_at
from hpcddp.tensors.host import from_array
from hpcddp.tensors.objects import from_bytes

Block = tuple[slice, ...]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that takes no memory until it is read."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    read_block: Callable[[Block], Tensor] | None = None  # where a part can be read without the rest
    widened: bool = False  # its file has it quantized

    def __getitem__(self, where: Block) -> Tensor:
        return self.read_block(where) if self.read_block and where else self.read()[where]

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass
class SavedModel:
    """A `state_dict` in a file."""

    path: Path
    step: int | None
    base_model: BaseModel | None
    manifest: Manifest | None = None  # of a checkpoint
    tensors: dict[str, LazyTensor] = field(default_factory=dict)  # tied keys share one object
    extra_state: dict[str, Any] = field(default_factory=dict)
    sparse: dict[LazyTensor, str] = field(default_factory=dict)  # the model's layouts of those stored as dense

    def __post_init__(self) -> None:
        base = self.base_model
        for name, reference in base.weights.items() if base else ():
            dtype = getattr(torch, reference.dtype)
            read = partial(_read_base, base, name, dtype)
            tensor = LazyTensor(tuple(reference.shape), dtype, read, read)
            self.tensors |= dict.fromkeys(reference.keys, tensor)


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A plain `state_dict` from a run's folder, a model.h5, a snapshot or a checkpoint. It needs no launcher.

    From a run's folder it takes model.h5, or the newest checkpoint that verifies if the run has gone on since.
    """
    with open_weights(find_weights(Path(path))) as saved:
        loaded = {tensor: tensor.read() for tensor in dict.fromkeys(saved.tensors.values())}
        loaded |= {tensor: loaded[tensor].to_sparse(layout=getattr(torch, how)) for tensor, how in saved.sparse.items()}
        return {key: loaded[tensor] for key, tensor in saved.tensors.items()} | saved.extra_state


def find_weights(path: Path, best: bool = False) -> Path:
    """The file, the folder of safetensors or the verified checkpoint that a path stands for."""
    return _source(_best_checkpoint(path) if best else path)


@contextmanager
def open_weights(source: Path, ema: bool = False) -> Iterator[SavedModel]:
    """Open what `find_weights` gave, or with `ema` its averaged weights."""
    if (source / NAME).exists():
        yield _from_checkpoint(source, ema)
    elif files := files_at(source):
        if ema:
            raise _no_average(source)
        yield SavedModel(source, None, None, tensors=lazy_safetensors(files))
    else:
        path = source.with_name(AVERAGED_MODEL) if ema else source
        if ema and not (source.name in ("model.h5", AVERAGED_MODEL) and path.exists()):
            raise _no_average(source)
        with open_snapshot(path) as file:
            yield _from_snapshot(path, file)


def lazy_safetensors(files: list[Path]) -> dict[str, LazyTensor]:
    """The tensors in these files, by key. No file stays open."""
    stored = plain_weights(files)
    readers = {key: partial(safetensors.read_slice, each) for key, each in stored.items()}
    return {
        key: LazyTensor(each.shape, each.dtype, readers[key], readers[key], isinstance(each, WidenedWeight))
        for key, each in stored.items()
    }


def _no_average(source: Path) -> UsageError:
    return UsageError(f"{source} has no averaged weights; drop --ema, or give a run that trained with --ema DECAY.")


def _best_checkpoint(run: Path) -> Path:
    """By the metric that the run went by last."""
    if not run.is_dir() or (run / NAME).exists():
        raise UsageError(f"--best chooses among a run's checkpoints, and {run} is not a run's folder; give that.")
    manifests, metric = {}, ("loss", "min")
    for path in checkpoints_in(run):
        try:
            manifests[path] = read_manifest(path)
        except Damaged as error:
            raise UsageError(f"{path} may be the best, but {error}; name a checkpoint, without --best.") from None
        metric = monitored(manifests[path])[:2]
    best = best_by_metric(manifests).get(metric)
    if best is None:
        raise UsageError(
            f"no checkpoint in {run} has a held-out {metric[0]}; drop --best, or train with held-out data and "
            "checkpoints."
        )
    return best


def checkpoints_in(folder: Path) -> list[Path]:
    """Of a run, or of a folder of checkpoints, oldest first."""
    return list_checkpoints(folder / "checkpoints") or list_checkpoints(folder)


def _source(path: Path) -> Path:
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
                warnings.warn(f"skipping the damaged checkpoint {checkpoint}: {error}", stacklevel=4)
    if finished < 0 and files_at(path) and not checkpoints_in(path):
        return path
    if finished < 0:
        raise UsageError(
            f"{path} holds no model.h5 and no whole checkpoint; give a run's folder, a snapshot or a checkpoint."
        )
    return path / "model.h5"


def _read_base(base: Any, name: str, dtype: torch.dtype, where: Block = ()) -> Tensor:
    stored = base.verified(name)
    return from_array(stored.array(), stored.dtype)[where].to(dtype, copy=True)  # not a map of a file that may change


def _read_dataset(dataset: Any, where: Block = ()) -> Tensor:
    return from_array(np.asarray(dataset[where]), dataset.attrs["dtype"])


def _from_snapshot(path: Path, file: Any) -> SavedModel:
    if left_out := file.attrs.get("left_out"):
        raise UsageError(f"{path} is {left_out}; load the run's model.h5 or a checkpoint.")
    saved = SavedModel(path, int(file.attrs["step"]), read_base_model(file))
    seen: dict[object, LazyTensor] = {}  # tied names share a dataset
    for kind in ("weights", "buffers"):
        for name, dataset in file[kind].items():
            if dataset.attrs.get("persistent", 1):
                dtype, read = getattr(torch, dataset.attrs["dtype"]), partial(_read_dataset, dataset)
                tensor = seen.setdefault(dataset.id, LazyTensor(dataset.shape, dtype, read, read))
                keys = json.loads(dataset.attrs["keys"]) if "keys" in dataset.attrs else [unescape(name)]
                saved.tensors |= dict.fromkeys(keys, tensor)
                if "layout" in dataset.attrs:
                    saved.sparse[tensor] = dataset.attrs["layout"]
    for name, dataset in file.get("extra_state", {}).items():
        saved.extra_state[unescape(name)] = from_bytes(torch.from_numpy(dataset[()]), f"{name} in {path}")
    return saved


def _from_checkpoint(path: Path, ema: bool) -> SavedModel:
    from hpcddp.storage.dcp import Reader

    manifest = read_manifest(path)
    try:
        reader = Reader(path)
    except Damaged as error:
        raise UsageError(f"{path} is damaged: {error}. Use an earlier checkpoint.") from None
    saved = SavedModel(path, manifest["step"], BaseModel.from_json(manifest.get("base_model")), manifest)
    stored = reader.tensors()
    if ema and not any(key.startswith("ema/") for key in stored):
        raise _no_average(path)
    preferred = "ema" if ema else "evaluated"  # which a schedule-free optimizer keeps apart from those that train
    for key, (shape, dtype) in stored.items():
        kind, _, name = key.partition("/")
        if kind == "weights" or (kind == "buffers" and name not in manifest["transient_buffers"]):
            keys = manifest.get("state_dict_keys", {}).get(name, [name, *manifest["aliases"].get(name, [])])
            taken = f"{preferred}/{name}" if f"{preferred}/{name}" in stored else key
            tensor = LazyTensor(shape, dtype, partial(reader.read, taken), partial(reader.read_block, taken))
            saved.tensors |= dict.fromkeys(keys, tensor)
            if name in manifest.get("sparse_buffers", {}):
                saved.sparse[tensor] = manifest["sparse_buffers"][name]
        elif kind == "extra_state":
            saved.extra_state[name] = from_bytes(reader.read(key), f"{name} in {path}")
    return saved
