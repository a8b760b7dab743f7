"""A new folder that appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hpcddp.errors import UsageError
from hpcddp.runs.folder import sync_to_disk


def refuse_taken(out: Path) -> None:
    """Only a new or empty folder will do."""
    if out.suffix == ".safetensors":
        raise UsageError(f"{out} would be a folder, with model.safetensors in it; name it {out.with_suffix('')}.")
    if not os.path.lexists(out):
        return
    if not out.is_dir() or any(out.iterdir()):
        raise UsageError(f"{out} is there already, and export overwrites nothing; give a new or empty folder.")
    if out.samefile(".") or os.path.ismount(out.resolve()):
        raise UsageError(f"{out} is in use and cannot be replaced in one step; give a folder in it: {out / 'model'}")


@contextmanager
def publishing(out: Path) -> Iterator[Path]:
    """Gives a folder to fill, which then takes the name `out`."""
    final = out.resolve()
    partial = final.with_name(f"{final.name}.{secrets.token_hex(4)}.partial")
    try:
        refuse_taken(out)
        partial.mkdir(parents=True)
        try:
            yield partial
            for path in [*partial.rglob("*"), partial]:
                sync_to_disk(path)
            refuse_taken(out)
            partial.rename(final)  # which the system, too, refuses over anything but an empty folder
            sync_to_disk(final.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise UsageError(
            f"cannot export to {out}: {error}. Free some space or fix the permissions, or give another folder."
        ) from None
