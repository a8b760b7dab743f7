"""The library's folders of checkpoints. An engine prunes only the series that it wrote or resumed from there."""

import secrets
from pathlib import Path
from weakref import WeakKeyDictionary

from hpcddp.errors import UsageError
from hpcddp.launch.logs import log
from hpcddp.runs.folder import read_config
from hpcddp.storage.manifest import Manifest, is_of_train, list_checkpoints, read_manifests, refuse_foreign_steps

_series: WeakKeyDictionary[object, dict[Path, str | None]] = WeakKeyDictionary()  # for each engine, by folder


def adopt_series(engine: object, checkpoint: Path, manifest: Manifest) -> None:
    """The engine has resumed from this checkpoint, and goes on with its series in that folder."""
    _series.setdefault(engine, {})[checkpoint.parent.resolve()] = manifest.get("series")


def series_to_save(engine: object, folder: Path, step: int) -> str | None:
    """The series of the checkpoint that is about to be saved. Refuses a folder in which it would do harm."""
    folder = folder.resolve()
    manifests, config = read_manifests(folder), read_config(folder.parent)
    trains_there = folder.name == "checkpoints" and config is not None and config["command"] == "train"
    if trains_there or any(map(is_of_train, manifests.values())):
        raise UsageError(
            f"{folder} is for the checkpoints of a run of `hpcddp train`, and a run is never overwritten; save in "
            "another folder."
        )
    refuse_foreign_steps(folder, step - 1, step)
    known = _series.setdefault(engine, {})
    if folder not in known:
        known[folder] = secrets.token_hex(8)
        if manifests:
            log.warning(
                f"{folder} holds checkpoints that this engine did not resume from. They are kept, those from step "
                f"{step} on as superseded-*; to continue them, call hpcddp.resume first."
            )
    return known[folder]


def checkpoints_folder(path: Path) -> Path:
    """Where `resume` looks when it is given this path, which may be a run's folder."""
    if path.is_dir() and list_checkpoints(path):
        return path
    config = read_config(path)
    if read_manifests(path / "checkpoints") or (config is not None and list_checkpoints(path / "checkpoints")):
        return path / "checkpoints"
    if path.is_file() or (config is not None and config["command"] == "train"):
        raise UsageError(
            f"{path} holds no checkpoint to resume from; give a checkpoint or a folder of them, or take the weights "
            "alone with hpcddp.load_weights."
        )
    return path
