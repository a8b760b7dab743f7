"""The trained model, back in a plain script."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcddp.errors import UsageError
from hpcddp.storage.hdf5 import open_snapshot, unescape
from hpcddp.storage.manifest import NAME, Damaged, list_checkpoints, read_manifest, step_of, verify_files
from hpcddp.tensors.host import from_array
from hpcddp.tensors.objects import from_bytes


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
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


def _from_snapshot(path: Path) -> dict[str, Any]:
    with open_snapshot(path) as file:
        if left_out := file.attrs.get("left_out"):
            raise UsageError(f"{path} is {left_out}; load the run's model.h5 or a checkpoint.")
        loaded: dict[object, Tensor] = {}  # tied names share a dataset, and so a tensor
        state: dict[str, Any] = {}
        for kind in ("weights", "buffers"):
            for name, dataset in file[kind].items():
                if dataset.attrs.get("persistent", 1):
                    if dataset.id not in loaded:
                        loaded[dataset.id] = from_array(np.asarray(dataset[()]), dataset.attrs["dtype"])
                    keys = json.loads(dataset.attrs["keys"]) if "keys" in dataset.attrs else [unescape(name)]
                    state |= dict.fromkeys(keys, loaded[dataset.id])
        for name, dataset in file.get("extra_state", {}).items():
            state[unescape(name)] = from_bytes(torch.from_numpy(dataset[()]), f"{name} in {path}")
        return state


def _from_checkpoint(path: Path) -> dict[str, Any]:
    from hpcddp.storage.dcp import Reader

    manifest = read_manifest(path)
    verify_files(path, manifest)
    reader = Reader(path)
    state: dict[str, Any] = {}
    for key in reader.tensors():
        kind, _, name = key.partition("/")
        if kind == "weights" or (kind == "buffers" and name not in manifest["transient_buffers"]):
            keys = manifest.get("state_dict_keys", {}).get(name, [name, *manifest["aliases"].get(name, [])])
            state |= dict.fromkeys(keys, reader.read(key))
        elif kind == "extra_state":
            state[name] = from_bytes(reader.read(key), f"{name} in {path}")
    return state
