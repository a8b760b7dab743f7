"""Which frozen weights still equal the base model's, so that a file can refer to them and not copy them."""

import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hpcddp.parallel.model import ParallelModel
from hpcddp.storage.base_model import BaseModel, Reference
from hpcddp.storage.joined import JoinedWeight
from hpcddp.storage.safetensors import StoredWeight
from hpcddp.storage.safetensors_header import FileTensor, file_tensors, find_tensor
from hpcddp.tensors.digests import host_digest
from hpcddp.tensors.fingerprint import fingerprint, fingerprints
from hpcddp.tensors.host import dtype_name, from_array
from hpcddp.tensors.placement import LocalTensor

Stamps = dict[Path, tuple[int, ...]]
Digest = bytes | int


class _Read(NamedTuple):
    expected: dict[str, Digest]
    references: dict[str, Reference | None]


class FrozenWeights:
    """A weight is left out only if every rank's part of it has the bits that the base model's file gives.

    The files are read once, while the first steps run, and again only if they are changed.
    """

    def __init__(self, model: ParallelModel, base: BaseModel) -> None:
        self._model, self._base = model, base
        # A workload may have loaded other models too, whose files a reader would not find.
        self._sources = {
            name: [(Path(each.path), each.key) for each in parts]
            for name, source in model.sources.items()
            if name in model.parameters and name in model.index.frozen and (parts := _as_stored(source))
            if all(
                (each.model, each.revision, each.file) == (base.name, base.commit, Path(each.path).name)
                for each in parts
            )
        }
        self._paths = {path for parts in self._sources.values() for path, _ in parts}
        self._stamps = self._stamp_files()
        self._reading: Future[_Read] | None = self._start_reading()
        self._expected: dict[str, Digest] = {}  # that this rank's part has in the file
        self._references: dict[str, Reference | None] = {}  # None where the files cannot serve

    def record(self) -> BaseModel:
        """The base model, with a reference for each weight that may be left out now. Every rank must call it."""
        model, stamps = self._model, self._stamp_files()
        if model.channel.any(stamps != self._stamps):
            self._stamps, self._reading = stamps, self._start_reading()
        if self._reading is not None:
            self._finish_reading(self._reading)
        with model.job.progress.long("comparing the frozen weights with the base model's"):
            now = _digests([model.weight(name) for name in self._sources])
        own = [name for name, digest in zip(self._sources, now) if digest != self._expected.get(name)]
        changed = set().union(*model.channel.allgather(own))
        kept = {name: found for name, found in self._references.items() if found and name not in changed}
        return replace(self._base, weights=kept, changed=[name for name in self._references if name not in kept])

    def _stamp_files(self) -> Stamps:
        """What shows that a file has been written to, replaced or removed."""
        stamps: Stamps = {}
        for path in self._paths:
            with suppress(OSError):
                status = os.stat(path)
                stamps[path] = status.st_size, status.st_mtime_ns, status.st_ino
        return stamps

    def _start_reading(self) -> Future[_Read]:
        reading: Future[_Read] = Future()
        pieces = [self._model.weight(name) for name in self._sources]

        def read() -> None:
            try:
                reading.set_result(self._read_files(pieces))
            except Exception as error:  # it is raised where the result is wanted
                reading.set_exception(error)

        threading.Thread(target=read, name="hpcddp-base-model").start()
        return reading

    def _read_files(self, pieces: list[LocalTensor]) -> _Read:
        """On a thread, which uses no device and no other rank. Peers on one node take turns at a tensor's digest."""
        model, read = self._model, _Read({}, {})
        files: dict[Path, dict[str, FileTensor]] = {}
        for path in self._paths:
            with suppress(OSError, ValueError):
                files[path] = file_tensors(path)
        for turn, (piece, parts) in enumerate(zip(pieces, self._sources.values())):
            if not threading.main_thread().is_alive():  # the run has ended without wanting them
                break
            name = piece.name
            stored = find_tensor([files.get(path, {}).get(key) for path, key in parts], piece.whole_shape)
            if stored is None:
                read.references[name] = None
                continue
            part = piece.cut(from_array(stored.array(), stored.dtype), piece.tensor.dtype)
            read.expected[name] = int(fingerprint(part)) if _stays_on_device(piece) else host_digest(part)
            nearby = [rank for rank in model.holders_of(name) if self._on_this_node(rank)]
            if nearby[turn % len(nearby)] == model.mesh.rank:
                read.references[name] = self._reference(name, stored)
        return read

    def _finish_reading(self, reading: Future[_Read]) -> None:
        """Nodes have their own copies of the files, which must agree."""
        with self._model.job.progress.long("reading the base model's weights"):
            self._expected, own = reading.result()
        self._reading, self._references = None, {}
        for theirs in self._model.channel.allgather(own):
            for name, reference in theirs.items():
                if self._references.setdefault(name, reference) != reference:
                    self._references[name] = None

    def _on_this_node(self, rank: int) -> bool:
        hosts = self._model.job.topology.hosts
        return hosts[rank] == hosts[self._model.mesh.rank]

    def _reference(self, name: str, stored: FileTensor) -> Reference:
        index = self._model.index
        names, dtype = [name, *index.aliases.get(name, [])], dtype_name(self._model.parameters[name].dtype)
        keys = index.keys.get(name, names)
        (file, key), *further = ([path.name, key] for path, key in self._sources[name])
        return Reference(file, key, stored.digest(), list(stored.shape), dtype, names, keys, further)


def _as_stored(source: StoredWeight) -> list[StoredWeight]:
    """The tensors of the files that hold a weight's values as they are, in their order, if any do."""
    if isinstance(source, JoinedWeight):
        return source.end_to_end()
    return [source] if type(source) is StoredWeight else []


def _stays_on_device(piece: LocalTensor) -> bool:
    """A GPU computes a fingerprint far sooner than it could copy the weight to the host."""
    return piece.tensor.is_cuda


def _digests(pieces: list[LocalTensor]) -> list[Digest]:
    on_device = [piece.tensor[tuple(map(slice, piece.sizes))] for piece in pieces if _stays_on_device(piece)]
    numbers = iter(fingerprints(on_device)[:, 0].tolist())
    return [next(numbers) if _stays_on_device(piece) else host_digest(piece.host()) for piece in pieces]
