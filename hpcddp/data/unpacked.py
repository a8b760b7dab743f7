"""Uncompressed copies that the processes of a node share, and that last only while one of them needs them.

Each process holds a shared lock on the copies that it reads, so a file that nobody has locked can go.
"""

import atexit
import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from hpcddp.errors import UsageError


def copies_folder() -> Path:
    """This user's folder in `$TMPDIR`, cleared of what killed jobs left there."""
    folder = Path(tempfile.gettempdir(), f"hpcddp-arrays-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UsageError(f"{folder} belongs to another user; set TMPDIR to a folder of your own.")
    _remove_unused(folder)
    return folder


def hold(copy: Path, write: Callable[[str], None]) -> None:
    """Keeps `copy` in place until this process exits. If it is missing, `write(path)` makes it."""
    while True:
        try:
            descriptor = _share(os.open(copy, os.O_RDONLY))
        except FileNotFoundError:
            descriptor = _create(copy, write)
        if os.fstat(descriptor).st_nlink:
            break
        os.close(descriptor)  # another job removed it before the lock was taken
    atexit.register(_release, descriptor, copy.parent)


def _create(copy: Path, write: Callable[[str], None]) -> int:
    descriptor, partial = tempfile.mkstemp(".partial", dir=copy.parent)
    _share(descriptor)
    try:
        write(partial)
        os.replace(partial, copy)
    except BaseException:
        _release(descriptor, copy.parent)
        raise
    return descriptor


def _share(descriptor: int) -> int:
    # Where the file system has no locks, nothing can be shown to be unused, and so nothing is removed.
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def _release(descriptor: int, folder: Path) -> None:
    os.close(descriptor)
    _remove_unused(folder)


def _remove_unused(folder: Path) -> None:
    for path in folder.glob("*"):
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_nlink:  # or else the name is now that of a newer copy
                path.unlink()
