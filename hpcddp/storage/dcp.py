"""Tensors in torch.distributed.checkpoint's files.

hpcddp drives the library's planner and storage interfaces itself and coordinates over the host channel. So writing
needs no process group, which XLA's cannot serve, and can go on in a thread beside any backend.
"""

import pickle
from collections.abc import Sequence
from pathlib import Path, PosixPath
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from hpcddp.compat import CHECKPOINT_METADATA, checkpoint_location
from hpcddp.runs.folder import sync_to_disk
from hpcddp.storage.base_model import BaseModel
from hpcddp.storage.manifest import Damaged
from hpcddp.tensors.host import from_array, to_host
from hpcddp.tensors.layout import Box, Layout
from hpcddp.tensors.placement import LocalTensor


def _chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.sizes))


class RankFile:
    """One rank's file, filled a tensor at a time. The library's writer would keep every copy until the file ends."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.path = folder / f"__{rank}_0.distcp"
        self._items: list[WriteItem] = []
        self._results: list[WriteResult] = []

    def append(self, pieces: Sequence[LocalTensor]) -> None:
        with open(self.path, "ab") as file:
            for piece in pieces:
                for box in piece.boxes:
                    if box.first:
                        self._append_box(file, piece, box)

    def _append_box(self, file: BinaryIO, piece: LocalTensor, box: Box) -> None:
        values = to_host(to_host(piece.tensor)[box.local])
        if values.untyped_storage().nbytes() != values.nbytes:  # torch.save writes all that a view looks into
            values = values.clone()
        start, index = file.tell(), MetadataIndex(piece.key, box.offset)
        torch.save(values, file)
        length = file.tell() - start
        described = TensorWriteData(_chunk(box), TensorProperties(values.dtype), torch.Size(piece.whole_shape))
        self._items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=described))
        self._results.append(WriteResult(index, length, checkpoint_location(self.path.name, start, length)))

    def finish(self) -> tuple[SavePlan, list[Any]]:
        """Put it on disk. Returns what `write_metadata` needs to know of it."""
        sync_to_disk(self.path)
        return SavePlan(self._items), self._results


def write_metadata(folder: Path, written: Sequence[tuple[SavePlan, list[Any]]]) -> None:
    """Write the index of all ranks' files."""
    writer = dcp.FileSystemWriter(folder)
    writer.set_up_storage_writer(True)
    writer.finish(
        create_default_global_save_plan([plan for plan, _ in written])[1], [results for _, results in written]
    )


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name in ("Path", "PosixPath"):  # its module differs between Pythons
            return PosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in CHECKPOINT_METADATA.get(module, "").split():
            raise Damaged(f"its .metadata asks for {module}.{name}, which no checkpoint needs and could run code")
        return super().find_class(module, name)


class Reader(dcp.FileSystemReader):
    """The library's reader, but for its metadata, which it would unpickle without restriction.

    With `base`, which must have been verified, it also gives the weights that the checkpoint leaves to that model.
    """

    def __init__(self, folder: Path, base: BaseModel | None = None) -> None:
        super().__init__(folder)
        self._base = base
        self._references = {f"weights/{name}": reference for name, reference in base.weights.items()} if base else {}
        with open(folder / ".metadata", "rb") as file:
            self.metadata: Metadata = _Unpickler(file).load()
        self.set_up_storage_reader(self.metadata, False)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata

    def tensors(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        stored: dict[str, Any] = self.metadata.state_dict_metadata
        own = {key: (tuple(entry.size), entry.properties.dtype) for key, entry in stored.items()}
        return own | {key: (tuple(entry.shape), getattr(torch, entry.dtype)) for key, entry in self._references.items()}

    def read_into(self, pieces: Sequence[LocalTensor]) -> None:
        """Fill each piece from the stored tensor of its key, however that was sharded."""
        for piece in pieces:
            piece.assign(self._read_part(piece))

    def read(self, key: str) -> Tensor:
        """One stored tensor, whole."""
        stored: Any = self.metadata.state_dict_metadata[key]
        kind, _, name = key.partition("/")
        outline = torch.empty(stored.size, dtype=stored.properties.dtype, device="meta")
        return self._read_part(LocalTensor(kind, name, outline, Layout(())))

    def read_block(self, key: str, where: tuple[slice, ...]) -> Tensor:
        """A block of a stored tensor, given by a slice with both ends for each dimension."""
        stored: Any = self.metadata.state_dict_metadata[key]
        box = Box(where, where)
        values = torch.empty(box.sizes, dtype=stored.properties.dtype)
        self._fill(values, key, box)
        return values

    def _fill(self, values: Tensor, key: str, box: Box) -> None:
        if values.numel():
            stored: Any = self.metadata.state_dict_metadata[key]
            plan = LoadPlan(create_read_items_for_chunk_list(key, stored, [_chunk(box)]))
            self.read_data(plan, _LoadPlanner(values)).wait()

    def _read_part(self, piece: LocalTensor) -> Tensor:
        if self._base is not None and piece.key in self._references:
            source = self._base.tensor(piece.name)
            return piece.cut(from_array(source.array(), source.dtype), piece.tensor.dtype)
        stored: Any = self.metadata.state_dict_metadata[piece.key]
        values = torch.empty(piece.sizes, dtype=stored.properties.dtype)
        for box in piece.boxes if values.numel() else ():
            self._fill(values[box.local], piece.key, box)
        return values


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self._values = values

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._values
