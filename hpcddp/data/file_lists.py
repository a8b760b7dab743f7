"""From an option's paths, folders and patterns to files of known kinds."""

import glob
import os
from pathlib import Path

from hpcddp.errors import UsageError

KINDS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
    ".npy": "npy",
    ".bin": "bin",
}
COMPRESSIONS = (".gz", ".bz2", ".zst", ".lz4")
_COMPRESSIBLE = ("json", "csv", "text")
# What `datasets` writes beside the data.
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_KNOWN = f"{', '.join(KINDS)}; JSON, CSV and text may also end in {', '.join(COMPRESSIONS)}"


def kind_of(path: Path) -> str | None:
    """The format that the file's name announces."""
    if path.suffix in COMPRESSIONS:
        kind = KINDS.get(path.with_suffix("").suffix.lower())
        return kind if kind in _COMPRESSIBLE else None
    return KINDS.get(path.suffix.lower())


def find_files(names: str, flag: str) -> list[Path]:
    """Each file once, in the order given; those of a folder or pattern in the order of their names."""
    parts = [names] if os.path.exists(names) else [part.strip() for part in names.split(",") if part.strip()]
    if not parts:
        raise UsageError(f"{flag} is empty; give files, folders or patterns, with commas between them.")
    files: dict[Path, Path] = {}
    for part in map(os.path.expanduser, parts):
        matches = [part] if os.path.exists(part) else sorted(glob.glob(part, recursive=True))
        if not matches:
            raise UsageError(f"{flag} {part} matches no file in {os.getcwd()}; give a path that every node can read.")
        for match in map(Path, matches):
            for path in _in_folder(match, flag) if match.is_dir() else [match]:
                if not path.is_file():
                    raise UsageError(f"{path} is a pipe, device or broken link; save the data to a file for {flag}.")
                if kind_of(path) is None:
                    raise UsageError(f"the name of {path} does not say its format; {flag} reads {_KNOWN}.")
                files.setdefault(path.resolve(), path)
    return list(files.values())


def _in_folder(folder: Path, flag: str) -> list[Path]:
    # glob leaves out hidden files and folders, such as an editor's copies.
    everything = map(Path, sorted(glob.glob(os.path.join(glob.escape(str(folder)), "**"), recursive=True)))
    files = [path for path in everything if kind_of(path) and not path.is_dir() and path.name not in _DESCRIPTIONS]
    if not files:
        raise UsageError(f"{folder} holds no data file; {flag} reads {_KNOWN}.")
    return files
