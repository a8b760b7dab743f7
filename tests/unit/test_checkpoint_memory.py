"""A rank's checkpoint file is written without keeping copies."""

import weakref

import torch

from hpcddp.storage import dcp
from hpcddp.tensors.layout import Layout, Span
from hpcddp.tensors.placement import LocalTensor


def test_each_blocks_copy_is_gone_before_the_next_is_written(tmp_path, monkeypatch):
    save, earlier = torch.save, []

    def watching(tensor, file):
        assert not any(storage() for storage in earlier) and tensor.untyped_storage().nbytes() == tensor.nbytes
        earlier.append(weakref.ref(tensor.untyped_storage()))
        save(tensor, file)

    monkeypatch.setattr(torch, "save", watching)
    whole, written = torch.arange(24.0).view(4, 6), []
    for rank in range(2):  # each has two blocks of columns, as of a fused weight
        layout = Layout((rank,), (4, 6), ((Span(0, 4),), (Span(2 * rank, 2 * rank + 2), Span(4 + rank, 5 + rank))))
        values = whole[:, [2 * rank, 2 * rank + 1, 4 + rank]]
        file = dcp.RankFile(tmp_path, rank)
        file.append([LocalTensor("weights", "first", values, layout)])
        file.append([LocalTensor("weights", "second", -values, layout)])
        written.append(file.finish())
    dcp.write_metadata(tmp_path, written)
    reader = dcp.Reader(tmp_path)
    assert len(earlier) == 8
    assert torch.equal(reader.read("weights/first"), whole) and torch.equal(reader.read("weights/second"), -whole)
