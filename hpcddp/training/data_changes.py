"""Whether a resumed run still has its data, judged by a few samples."""

import dataclasses
import io
import json
import pickle
import random
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from hpcddp.checkpointing.checkpoints import Checkpoint
from hpcddp.data.batches import seed_generators
from hpcddp.errors import name_some
from hpcddp.launch.logs import log
from hpcddp.storage.weights import load_weights
from hpcddp.workloads.arrays import Arrays

SAMPLES = 16
Fingerprint = dict[str, str]  # a digest for each of some indices

_copies: list[object] = []  # kept, since a copy's `__del__` may close or remove what the original still uses


def fingerprint(dataset: Any) -> Fingerprint:
    """Digests of evenly spaced samples, but for those that cannot be read or that differ from one read to the next."""
    digests = {}
    with _generators_restored():
        try:
            dataset = _light_copy(dataset)
            _copies.append(dataset)
        except Exception:  # it holds something like an open file, so no loader worker could be given it either
            pass
        for index in sorted({(len(dataset) - 1) * place // (SAMPLES - 1) for place in range(SAMPLES)}):
            try:
                first, second = _read(dataset, index), _read(dataset, index)
            except Exception:  # training reports it, if its turn comes and is not skipped
                continue
            if first == second:
                digests[str(index)] = first
    return digests


def warn_of_changes(start: Checkpoint, now: Fingerprint, workload: Any) -> None:
    """Compare the data with that of the run which wrote `start`."""
    before = start.manifest["extra"]["train"].get("data_fingerprint", {})
    compared = [index for index in now if index in before]
    changed = [index for index in compared if now[index] != before[index]]
    if changed:
        log.warning(
            f"the data set has changed since {start.path.name} was saved: {len(changed)} of {len(compared)} samples "
            f"that were compared differ, the first at index {changed[0]}. The run goes on with the new data; if that "
            "is not meant, restore the data, or start a new run."
        )
    if isinstance(workload, Arrays):
        with _generators_restored():
            classes = _class_names(workload.model().state_dict())
        saved = _class_names(load_weights(start.path)) if classes else []
        if saved != classes:
            log.warning(
                f"the classes in {workload.data} have changed from {name_some(saved)} to {name_some(classes)}. The "
                "resumed model keeps the old names in output.classes; for the new ones, start a new run."
            )


def _class_names(state: Mapping[str, torch.Tensor]) -> list[str]:
    if "output.classes" not in state:
        return []
    return [str(name) for name in json.loads(bytes(state["output.classes"].tolist()))]


@contextmanager
def _generators_restored() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _light_copy(dataset: Any) -> Any:
    """A copy that shares the data itself. Reading it moves no generator of the original's, and opens no file there."""
    shared: list[Any] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            long = isinstance(value, list | tuple | dict | str | bytes) and len(value) > 1000
            array = isinstance(value, torch.Tensor | np.ndarray)
            if not (long or array or isinstance(value, type | types.FunctionType | types.ModuleType)):
                return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return shared[number]

    stream = io.BytesIO()
    Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(dataset)
    stream.seek(0)
    return Unpickler(stream).load()


def _read(dataset: Any, index: int) -> str:
    seed_generators("fingerprint", index)
    digest = xxhash.xxh3_64()
    for part in _contents(dataset[index]):
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.hexdigest()


def _contents(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        yield value.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, str | bytes | int | float | complex):
        yield repr(value).encode(errors="backslashreplace")
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _contents(value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _contents(item)
    elif dataclasses.is_dataclass(value):
        yield from _contents([getattr(value, spec.name) for spec in dataclasses.fields(value)])
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield from _contents(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
    elif callable(getattr(value, "to_dict", None)):  # a graph
        yield from _contents(value.to_dict())
