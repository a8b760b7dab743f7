"""A checkpoint's manifest, and the folder of checkpoints. docs/formats.md describes both."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import xxhash

from hpcddp.errors import UsageError
from hpcddp.runs.folder import sync_to_disk

FORMAT = 1
NAME = "manifest.json"
Manifest = dict[str, Any]


class Damaged(UsageError):
    """A checkpoint is not as it was written."""


def file_digest(path: Path) -> str:
    digest, block = xxhash.xxh3_128(), bytearray(1 << 20)
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(block):
            digest.update(memoryview(block)[:count])
    return digest.hexdigest()


def _digest(content: Manifest) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def write_manifest(folder: Path, content: Manifest) -> None:
    content = json.loads(json.dumps({"format": FORMAT, **content}))
    (folder / NAME).write_text(json.dumps({**content, "digest": _digest(content)}, indent=1))
    sync_to_disk(folder / NAME)


def read_manifest(folder: Path) -> Manifest:
    try:
        content = dict(json.loads((folder / NAME).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise Damaged(f"its {NAME} cannot be read ({error})") from None
    if content.pop("digest", None) != _digest(content):
        raise Damaged(f"its {NAME} does not match its own digest")
    if content["format"] > FORMAT:
        raise UsageError(
            f"{folder} has checkpoint format {content['format']}, newer than this release's {FORMAT}; upgrade hpcddp."
        )
    return content


def verify_files(folder: Path, manifest: Manifest, part: int = 0, parts: int = 1) -> None:
    """Check every `parts`-th file, so that ranks can share the work."""
    for name, wanted in sorted(manifest["files"].items())[part::parts]:
        try:
            size = (folder / name).stat().st_size
            if size != wanted["bytes"]:
                raise Damaged(f"{name} has {size:,} of its {wanted['bytes']:,} bytes")
            if file_digest(folder / name) != wanted["xxh3_128"]:
                raise Damaged(f"{name} does not match its digest")
        except OSError as error:
            raise Damaged(f"{name} cannot be read ({error.strerror})") from None


def list_checkpoints(folder: Path) -> list[Path]:
    """Published checkpoints, oldest first."""
    return sorted((path for path in folder.glob("step-*") if re.fullmatch("step-[0-9]+", path.name)), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def set_aside(folder: Path, after_step: int) -> list[Path]:
    """Keep, where no resume will find them, the checkpoints of a course that the run is leaving."""
    moved = []
    for path in list_checkpoints(folder):
        if step_of(path) > after_step:
            number = len(list(folder.glob(f"superseded-*-{path.name}"))) + 1
            moved.append(path.rename(folder / f"superseded-{number}-{path.name}"))
    return moved


def prune(folder: Path, keep: int) -> None:
    """Remove all but the newest few and the one with the best evaluation loss. The newest was just written."""
    published, losses = list_checkpoints(folder), {}
    for path in published:
        try:
            loss = read_manifest(path)["eval_loss"]
        except UsageError:
            continue
        if loss is not None:
            losses[path] = loss
    best = min(losses, key=losses.__getitem__, default=None)
    for path in published[:-keep]:
        if path != best:  # renamed first, so that a kill never leaves half a checkpoint under a real name
            path.rename(path.with_name(f"{path.name}.old.partial"))
    for path in folder.glob("step-*.partial"):
        shutil.rmtree(path, ignore_errors=True)
