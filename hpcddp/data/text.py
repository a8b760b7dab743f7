"""A text file as windows of bytes, memory-mapped."""

import codecs
import logging
import os
import stat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from hpcddp.errors import UsageError, counted

log = logging.getLogger(__name__)

DEFAULT_HOLDOUT = 0.1
DEFAULT_HOLDOUT_BYTES = 2**20
NOT_TEXT = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\x00": "xz",
    b"BZh91AY&SY": "bzip2",
    b"PK\x03\x04": "zip",
    b"PAR1\x15": "Parquet",
    b"\x89HDF\r\n": "HDF5",
    b"%PDF-": "PDF",
}


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """For each offset, `context` bytes and the byte that follows each of them."""

    def __init__(self, path: str, context: int, offsets: range) -> None:
        self.path = path
        self.context = context
        self.offsets = offsets
        # A read-only map has no position or lock, so a forked worker may keep its parent's.
        self._bytes: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_bytes": None}

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if self._bytes is None:
            self._bytes = np.memmap(self.path, dtype=np.uint8, mode="r")
        start = self.offsets[index]
        window = torch.from_numpy(np.array(self._bytes[start : start + self.context + 1], dtype=np.int64))
        return window[:-1], window[1:]


def split_text(path: str, context: int, holdout: float | None) -> tuple[Windows, Windows | None]:
    """The training windows and the held-out ones at the file's end. No byte is predicted twice."""
    head, size = _peek(path)
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    offsets = range(start, size - context, context)
    needed = 1 if holdout == 0 else 2
    if len(offsets) < needed:
        raise UsageError(
            f"{path} has {counted(size - start, 'byte')} of text, and --context {context} needs "
            f"{needed * context + 1:,}; use a longer file or a smaller --context."
        )
    path = os.path.abspath(path)
    if holdout == 0:
        return Windows(path, context, offsets), None
    if holdout is None:
        held = min(round(DEFAULT_HOLDOUT * len(offsets)), DEFAULT_HOLDOUT_BYTES // context)
    else:
        held = round(holdout * len(offsets))
    held = min(max(held, 1), len(offsets) - 1)
    return Windows(path, context, offsets[:-held]), Windows(path, context, offsets[-held:])


def warn_if_wide(path: str) -> None:
    """UTF-16 and UTF-32 train like any other bytes, but their zeros flatter the loss and waste the context."""
    head, _ = _peek(path)
    if b"\0" in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        log.warning(
            "%s looks like UTF-16, UTF-32 or binary data. Its bytes are used as they are, so the loss is not "
            "comparable with that of UTF-8 text; convert it with, for example, `iconv -f UTF-16 -t UTF-8`.",
            path,
        )


def _peek(path: str) -> tuple[bytes, int]:
    """The file's first bytes and its size."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"{path} is a folder, pipe or device; give --data one text file (`cat` joins several).")
        with open(path, "rb") as file:
            head = file.read(256)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Give --data a file that every node sees.") from None
    for magic, kind in NOT_TEXT.items():
        if head.startswith(magic):
            raise UsageError(f"{path} is in {kind} format, not plain text; extract the text and give that to --data.")
    return head, status.st_size
