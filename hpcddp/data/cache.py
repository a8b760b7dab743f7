"""Folders that are built once and named by what they were built from. Nodes and jobs may share them."""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from hpcddp.errors import UsageError

FORMAT = 1
_SIZES = "sizes.json"
# Up to this size, reading a file again is quick, and safer than trusting a coarse time stamp.
ALWAYS_READ_BYTES = 2**28


def cache_folder() -> Path:
    """Where tokenized data is kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hpcddp")
    return Path(os.environ.get("HPCDDP_CACHE") or default).expanduser().absolute()


def content_digest(path: Path, recheck: bool = False) -> str:
    """A digest of the file's bytes. It is remembered, so that one rank of a node reads the file and not all."""
    try:
        status = path.stat()
        stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        note = cache_folder() / "digests" / _name(stamp)
        if not (recheck and status.st_size <= ALWAYS_READ_BYTES):
            with contextlib.suppress(OSError, ValueError):
                return str(json.loads(note.read_text()))
        digest = xxhash.xxh3_128()
        with open(path, "rb") as file:
            for block in iter(lambda: file.read(2**22), b""):
                digest.update(block)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Give a file that every node can read.") from None
    with contextlib.suppress(OSError):  # a cache that is complete may be read-only
        note.parent.mkdir(parents=True, exist_ok=True)
        partial = note.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_text(json.dumps(digest.hexdigest()))
        partial.replace(note)
    return digest.hexdigest()


def cached(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """The folder for `key`, which is JSON. If there is none, `build(folder)` fills one, which then appears whole."""
    folder = cache_folder() / kind / _name(key)
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _locked(folder):
                if not folder.exists():
                    _build(folder, build)
    except OSError as error:
        raise UsageError(
            f"cannot write to the cache in {folder.parent}: {error.strerror or error}. Set HPCDDP_CACHE to a folder "
            "of your own with room."
        ) from None
    try:
        whole = json.loads((folder / _SIZES).read_text())["files"] == _sizes(folder)
    except (OSError, ValueError):
        whole = False
    if not whole:
        raise UsageError(f"the cache in {folder} has lost or changed files; delete that folder, and it is made again.")
    return folder


def _name(key: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([FORMAT, key], sort_keys=True).encode())


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.glob("[!.]*") if path.name != _SIZES}


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock only saves work. Where it does not reach other nodes, each builds, and the first to finish wins."""
    with open(folder.with_suffix(".lock"), "a") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
            for abandoned in folder.parent.glob(f"{folder.name}.{socket.gethostname()}.*.partial"):
                shutil.rmtree(abandoned)
        yield


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    partial = folder.with_name(f"{folder.name}.{socket.gethostname()}.{uuid.uuid4().hex}.partial")
    partial.mkdir()
    try:
        build(partial)
        (partial / _SIZES).write_text(json.dumps({"format": FORMAT, "files": _sizes(partial)}))
        for path in partial.iterdir():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
        try:
            partial.rename(folder)
        except OSError:
            if not folder.exists():
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
