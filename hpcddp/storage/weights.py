"""The trained model, back in a plain script."""

import os
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hpcddp.errors import UsageError
from hpcddp.storage.hdf5 import open_snapshot, unescape
from hpcddp.storage.manifest import NAME, Damaged, list_checkpoints, read_manifest, step_of, verify_files
from hpcddp.tensors.host import from_array
from hpcddp.tensors.placement import LocalTensor


def load_weights(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """A plain `state_dict` from a run's folder, a model.h5, a snapshot or a checkpoint. It needs no launcher.

    From a run's folder it takes model.h5, or the newest checkpoint that verifies if the run has gone on since.
    """
    path = Path(path)
    if not path.is_dir():
        return _from_snapshot(path)
    if (path / NAME).exists():
        try:
            return _from_checkpoint(path)
        except Damaged as error:
            raise UsageError(f"{path} is damaged: {error}. Use an earlier checkpoint.") from None
    finished = -1
    if (path / "model.h5").exists():
        with open_snapshot(path / "model.h5") as file:
            finished = int(file.attrs["step"])
    for checkpoint in reversed(list_checkpoints(path / "checkpoints") or list_checkpoints(path)):
        if step_of(checkpoint) > finished:
            try:
                return _from_checkpoint(checkpoint)
            except Damaged as error:
                warnings.warn(f"skipping the damaged checkpoint {checkpoint}: {error}", stacklevel=2)
    if finished < 0:
        raise UsageError(
            f"{path} holds no model.h5 and no whole checkpoint; give a run's folder, a snapshot or a checkpoint."
        )
    return _from_snapshot(path / "model.h5")


def _from_snapshot(path: Path) -> dict[str, Tensor]:
    with open_snapshot(path) as file:
        if left_out := file.attrs.get("left_out"):
            raise UsageError(f"{path} is {left_out}; load the run's model.h5 or a checkpoint.")
        loaded: dict[object, Tensor] = {}  # tied names share a dataset, and so a tensor
        state = {}
        for kind in ("weights", "buffers"):
            for name, dataset in file[kind].items():
                if dataset.attrs.get("persistent", 1):
                    if dataset.id not in loaded:
                        loaded[dataset.id] = from_array(np.asarray(dataset[()]), dataset.attrs["dtype"])
                    state[unescape(name)] = loaded[dataset.id]
        return state


def _from_checkpoint(path: Path) -> dict[str, Tensor]:
    from hpcddp.storage.dcp import Reader

    manifest = read_manifest(path)
    verify_files(path, manifest)
    reader, pieces = Reader(path), []
    for key, (shape, dtype) in reader.tensors().items():
        kind, _, name = key.partition("/")
        if kind == "weights" or (kind == "buffers" and name not in manifest["transient_buffers"]):
            pieces.append(LocalTensor(kind, name, torch.empty(shape, dtype=dtype), ()))
    reader.read_into(pieces)
    return {name: piece.tensor for piece in pieces for name in [piece.name, *manifest["aliases"].get(piece.name, [])]}
