"""Tensors in torch.distributed.checkpoint's files.

hpcddp drives the library's planner and storage interfaces itself and coordinates over the host channel. So writing
needs no process group, which XLA's cannot serve, and can go on in a thread beside any backend.
"""

import pickle
import warnings
from collections.abc import Sequence
from pathlib import Path, PosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from hpcddp.compat import CHECKPOINT_METADATA
from hpcddp.storage.manifest import Damaged
from hpcddp.tensors.layout import Box, Layout
from hpcddp.tensors.placement import LocalTensor


def _chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.sizes))


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Sequence[LocalTensor]) -> None:
        super().__init__()
        self._boxes = {(piece.key, box.offset): (piece, box) for piece in pieces for box in piece.boxes}

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        piece, box = self._boxes[write_item.index.fqn, tuple(write_item.index.offset or ())]
        return piece.host()[box.local] if len(piece.boxes) == 1 else piece.host()[box.local].clone()


def write_tensors(folder: Path, rank: int, pieces: Sequence[LocalTensor]) -> tuple[SavePlan, list[Any]]:
    """Write this rank's file. Returns what `write_metadata` needs to know of it."""
    warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="torch.distributed.checkpoint")  # torch 2.9
    items = [
        WriteItem(
            MetadataIndex(piece.key, box.offset),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(
                _chunk(box), TensorProperties(piece.tensor.dtype), torch.Size(piece.whole_shape)
            ),
        )
        for piece in pieces
        for box in piece.boxes
        if box.first
    ]
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(False)
    plan = writer.prepare_global_plan([SavePlan([])] * rank + [writer.prepare_local_plan(SavePlan(items))])[rank]
    return plan, writer.write_data(plan, _SavePlanner(pieces)).wait()


def write_metadata(folder: Path, written: Sequence[tuple[SavePlan, list[Any]]]) -> None:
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
    """The library's reader, but for its metadata, which it would unpickle without restriction."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with open(folder / ".metadata", "rb") as file:
            self.metadata: Metadata = _Unpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata

    def tensors(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        stored: dict[str, Any] = self.metadata.state_dict_metadata
        return {key: (tuple(each.size), each.properties.dtype) for key, each in stored.items()}

    def read_into(self, pieces: Sequence[LocalTensor]) -> None:
        """Fill each piece from the stored tensor of its key, however that was sharded."""
        self.set_up_storage_reader(self.metadata, False)
        for piece in pieces:
            stored: Any = self.metadata.state_dict_metadata[piece.key]
            values = torch.empty(piece.sizes, dtype=stored.properties.dtype)
            for box in piece.boxes if values.numel() else ():
                plan = LoadPlan(create_read_items_for_chunk_list(piece.key, stored, [_chunk(box)]))
                self.read_data(plan, _LoadPlanner(values[box.local])).wait()
            piece.assign(values)

    def read(self, key: str) -> Tensor:
        """One stored tensor, whole."""
        stored: Any = self.metadata.state_dict_metadata[key]
        kind, _, name = key.partition("/")
        whole = LocalTensor(kind, name, torch.empty(stored.size, dtype=stored.properties.dtype), Layout(()))
        self.read_into([whole])
        return whole.tensor


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self._values = values

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._values
