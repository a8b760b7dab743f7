"""A text file as windows of bytes, memory-mapped."""

import codecs
import logging
import os
import re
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
HEAD_BYTES = 4096
NOT_TEXT = {
    rb"\x1f\x8b": "gzip",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd",
    rb"\xfd7zXZ\x00": "xz",
    rb"\x5d\x00\x00[\x00\x01\x04\x08\x10\x20\x40\x80]": "lzma",
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": "bzip2",
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": "lz4",
    rb"\x78[\x01\x9c\xda](?=.*[\x01-\x07])": "zlib",
    rb"\x1f\x9d": "compress",
    rb"LZIP\x01": "lzip",
    rb"\xff\x06\x00\x00sNaPpY": "Snappy",
    rb"PK(\x03\x04|\x05\x06|\x07\x08)": "zip",
    rb"7z\xbc\xaf\x27\x1c": "7z",
    rb"Rar!\x1a\x07": "RAR",
    rb".{257}ustar(\x0000|  \x00)": "tar",
    rb"PAR1\x15": "Parquet",
    rb"ARROW1\x00|\xff\xff\xff\xff": "Arrow",
    rb"\x89HDF\r\n": "HDF5",
    rb"\x93NUMPY": "NumPy",
    rb"SQLite format 3\x00": "SQLite",
    rb"\xd0\xcf\x11\xe0": "Microsoft Office",
    rb"%PDF-": "PDF",
}
# Text has few control codes besides white space and a terminal's escapes. In compressed data they are a tenth.
CONTROL_CODES = re.compile(rb"[\x01-\x07\x0e-\x1a\x1c-\x1f]")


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
    binary = b"\0" in head or len(CONTROL_CODES.findall(head)) > len(head) / 20
    if binary or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        log.warning(
            "%s looks like UTF-16, UTF-32, compressed or binary data. Its bytes are used as they are, so the loss "
            "is not comparable with that of UTF-8 text; convert it with, for example, `iconv -f UTF-16 -t UTF-8`.",
            path,
        )


def _peek(path: str) -> tuple[bytes, int]:
    """The file's first bytes and its size."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"{path} is a folder, pipe or device; give --data one text file (`cat` joins several).")
        with open(path, "rb") as file:
            head = file.read(HEAD_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Give --data a file that every node sees.") from None
    kind = binary_format(head)
    if kind:
        raise UsageError(f"{path} is in {kind} format, not plain text; extract the text and give that to --data.")
    return head, status.st_size


def binary_format(head: bytes) -> str | None:
    """The name of the compressed or binary format that a file's first bytes announce."""
    return next((kind for magic, kind in NOT_TEXT.items() if re.match(magic, head, re.DOTALL)), None)
