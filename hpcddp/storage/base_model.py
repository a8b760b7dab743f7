"""What a run's files record of the model that it started from, and finding that model again. No torch, no MPI.

Frozen weights that still equal the base model's are not copied. A reference names their safetensors file and key,
and has the digest of their bytes there.
"""

import json
import math
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hpcddp.errors import UsageError
from hpcddp.storage.manifest import file_digest

FOLDER_VARIABLE = "HPCDDP_BASE_MODEL"

# safetensors' name for a type: torch's name, and how NumPy holds its bits.
_TYPES = {"F64": ("float64", "<f8"), "F32": ("float32", "<f4"), "F16": ("float16", "<f2"), "BF16": ("bfloat16", "<u2")}
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


@dataclass(frozen=True)
class FileTensor:
    """Where a floating-point tensor lies in a safetensors file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str
    numpy_type: str

    def array(self) -> np.ndarray:
        """Mapped from the file, so that only what is used is read. bfloat16 appears as uint16."""
        flat = np.memmap(self.path, self.numpy_type, "c", self.offset, (math.prod(self.shape),))
        return np.asarray(flat).reshape(self.shape)

    def digest(self) -> str:
        """XXH3-128 of its bytes, or of as many as the file has."""
        digest, left = xxhash.xxh3_128(), math.prod(self.shape) * np.dtype(self.numpy_type).itemsize
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            for done in range(0, left, 1 << 20):
                digest.update(file.read(min(left - done, 1 << 20)))
        return digest.hexdigest()


def file_tensors(path: Path) -> dict[str, FileTensor]:
    """The tensors that can be referred to in a file, by key. Raises `OSError` or `ValueError` for a bad file."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LONGEST_HEADER:
            raise ValueError("it is not a safetensors file")
        header, size = json.loads(file.read(length)), os.fstat(file.fileno()).st_size
    try:
        header.pop("__metadata__", None)
        if any(8 + length + entry["data_offsets"][1] > size for entry in header.values()):
            raise ValueError("it is cut short")
        return {
            key: FileTensor(path, 8 + length + entry["data_offsets"][0], tuple(entry["shape"]), *_TYPES[entry["dtype"]])
            for key, entry in header.items()
            if entry["dtype"] in _TYPES and all(entry["shape"])
        }
    except (AttributeError, LookupError, TypeError):
        raise ValueError("it is not a safetensors file") from None


@dataclass(frozen=True)
class Reference:
    """A weight that a file leaves to the base model."""

    file: str
    key: str
    xxh3_128: str
    shape: list[int]
    dtype: str  # as the run holds it
    names: list[str]  # a tied weight has several
    keys: list[str]  # in state_dict()


@dataclass
class BaseModel:
    """The record, as docs/formats.md describes it."""

    name: str
    folder: str
    commit: str | None = None  # on the Hub
    files: dict[str, str] = field(default_factory=dict)  # the digests of its configuration and tokenizer
    chat_template: str | None = None  # where the run had its own
    weights: dict[str, Reference] = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)  # frozen weights that no longer equal the base model's

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None) -> "BaseModel | None":
        """The inverse of `to_json`; None for a file that has no record."""
        if stored is None:
            return None
        weights = {name: Reference(**_known(Reference, entry)) for name, entry in stored["weights"].items()}
        return cls(**_known(cls, stored | {"weights": weights}))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def find(self, files: Collection[str]) -> Path:
        """The folder that has these files now. A model on the Hub is fetched again, at the run's commit."""
        chosen = os.environ.get(FOLDER_VARIABLE)
        folder = Path(chosen or self.folder).expanduser()
        missing = [name for name in sorted(files) if not os.path.exists(folder / name)]
        if not missing:
            return folder
        if self.commit is not None and not chosen:
            # The Hub's client may be absent, and lets through the errors of whichever HTTP library it uses.
            with suppress(Exception):
                from huggingface_hub import hf_hub_download

                return [Path(hf_hub_download(self.name, name, revision=self.commit)) for name in files][0].parent
        raise self.unusable(f"{folder / missing[0]} is missing")

    def has_changed(self, path: Path) -> bool:
        """Whether one of `files` is no longer what it was."""
        try:
            return file_digest(path) != self.files[path.name]
        except OSError as error:
            raise self.unusable(f"{path} cannot be read ({error.strerror})") from None

    def unusable(self, problem: str) -> UsageError:
        """The one message for a base model that is missing or has changed."""
        if self.commit is None:
            fix = (
                f"Put the original back as {self.folder}; a link will do. To read the run without resuming it, you "
                f"may instead set {FOLDER_VARIABLE} to the original's folder."
            )
        else:
            fix = (
                f"Run `hf download {self.name} --revision {self.commit} --local-dir FOLDER` where there is a network, "
                f"and set {FOLDER_VARIABLE} to that folder."
            )
        return UsageError(f"this run needs its base model, {self.name}, as it was in training, but {problem}. {fix}")

    @cached_property
    def _tensors(self) -> dict[str, dict[str, FileTensor]]:
        names = {reference.file for reference in self.weights.values()}
        folder, found = self.find(names), {}
        for name in sorted(names):
            try:
                found[name] = file_tensors(folder / name)
            except (OSError, ValueError) as error:
                raise self.unusable(f"{folder / name} cannot be read ({error})") from None
        return found

    def tensor(self, name: str) -> FileTensor:
        """Where a weight lies now. Its values count only once it has been verified."""
        reference = self.weights[name]
        found = self._tensors[reference.file].get(reference.key)
        if found is None or list(found.shape) != reference.shape:
            raise self.unusable(f"its {reference.file} has no {reference.key} of shape {reference.shape}")
        return found

    def verified(self, name: str) -> FileTensor:
        """`tensor`, having checked its digest."""
        found = self.tensor(name)
        if found.digest() != self.weights[name].xxh3_128:
            raise self.unusable(f"{self.weights[name].key} in {found.path} has changed")
        return found

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Check the configuration and every `parts`-th weight, so that ranks can share the work."""
        if part == 0:
            config = self.find(["config.json"]) / "config.json"
            if self.has_changed(config):
                raise self.unusable(f"{config} has changed")
        for name in list(self.weights)[part::parts]:
            self.verified(name)


def _known(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """A later release may add keys without a new format version."""
    return {spec.name: stored[spec.name] for spec in fields(kind) if spec.name in stored}
