"""Files of tokens that another program wrote."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hpcddp.data.file_lists import kind_of
from hpcddp.errors import UsageError

BLOCK = 2**22
# llm.c and modded-nanogpt begin a shard with 256 int32 values, the first of which says what follows.
_HEADERS = {20240520: "uint16", 20240801: "uint32"}
_HEADER_BYTES = 1024


def smallest_dtype(vocabulary: int) -> str:
    """Of those that token files use."""
    return "uint16" if vocabulary <= 2**16 else "uint32"


def read_shard(path: Path, vocabulary: int, raw_dtype: str | None) -> Iterator[np.ndarray]:
    """The tokens of a `.npy` or raw `.bin` file, a block at a time."""
    raw = kind_of(path) == "bin"
    tokens = _map_raw(path, raw_dtype, vocabulary) if raw else _map_npy(path)
    rows = max(1, BLOCK * len(tokens) // max(1, tokens.size))
    done = 0
    for start in range(0, len(tokens), rows):
        block = np.ravel(tokens[start : start + rows])
        outside = np.flatnonzero((block < 0) | (block >= vocabulary))
        if len(outside):
            width = f", and that its tokens are {tokens.dtype} (--token-dtype)" if raw else ""
            raise UsageError(
                f"{path} has token {block[outside[0]]} at position {done + outside[0]:,} (counting from 0), outside "
                f"the model's vocabulary of {vocabulary:,}; check that this model's tokenizer made it{width}."
            )
        done += len(block)
        yield block


def _map_npy(path: Path) -> np.ndarray:
    try:
        tokens = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise UsageError(f"cannot read {path}: {error}. Save one array of tokens with numpy.save.") from None
    if tokens.dtype.kind not in "iu" or not tokens.ndim:
        raise UsageError(f"{path} holds {tokens.dtype} of shape {tokens.shape}; save an array of whole numbers.")
    return tokens


def _map_raw(path: Path, chosen: str | None, vocabulary: int) -> np.ndarray:
    with open(path, "rb") as file:
        announced = _HEADERS.get(int.from_bytes(file.read(4), "little"))
    offset = _HEADER_BYTES if announced else 0
    dtype = np.dtype(announced or chosen or smallest_dtype(vocabulary))
    size = path.stat().st_size - offset
    if size < 0 or size % dtype.itemsize:
        raise UsageError(
            f"{path} does not hold a whole number of {dtype} tokens; copy it again, or give the right --token-dtype."
        )
    if not size:
        return np.empty(0, dtype)
    tokens = np.memmap(path, dtype, "r", offset)
    head = tokens[:4096]
    if not (chosen or announced) and len(head) >= 8 and not head[1::2].any():
        raise UsageError(
            f"read as {dtype}, every second token of {path} is 0, so its tokens are probably wider; say which they "
            "are with --token-dtype uint16, uint32 or int64."
        )
    return tokens
