"""What a run's files record of the model that it started from, and finding that model again. No torch, no MPI.

Frozen weights that still equal the base model's are not copied. A reference names their safetensors file and key,
and has the digest of their bytes there.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcddp.data.file_prints import file_digest
from hpcddp.errors import UsageError
from hpcddp.storage.safetensors_header import FileTensor, file_tensors, find_tensor

FOLDER_VARIABLE = "HPCDDP_BASE_MODEL"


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
    further: list[list[str]] = field(default_factory=list)  # the file and key of each piece that follows the first

    @property
    def pieces(self) -> list[list[str]]:
        """Experts that are one weight in the model may each have tensors of their own in the files."""
        return [[self.file, self.key], *self.further]


@dataclass
class BaseModel:
    """The record, as docs/formats.md describes it."""

    name: str
    folder: str
    commit: str | None = None  # on the Hub
    files: dict[str, str] = field(default_factory=dict)  # the digests of its configuration and tokenizer
    chat_template: str | None = None  # where the run had its own
    added_tokens: dict[str, int] = field(default_factory=dict)  # the ids of --add-tokens
    stop_tokens: list[int] | None = None  # that the model was trained to end its turns with, where that is known
    lora: dict[str, Any] | None = None  # the adapters' places and scale, as peft's configuration has them
    scorer: dict[str, Any] | None = None  # the labels and the padding token of a classifier or a reward model
    text_only: bool = False  # the run holds none of the model's towers for images or sound
    router_loss: float | None = None  # its coefficient, where the run trains with one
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
        names = {file for reference in self.weights.values() for file, _ in reference.pieces}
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
        found = find_tensor([self._tensors[file].get(key) for file, key in reference.pieces], reference.shape)
        if found is None:
            raise self.unusable(f"its {reference.file} has no {reference.key} of shape {reference.shape}")
        return found

    def verified(self, name: str) -> FileTensor:
        """`tensor`, having checked its digest."""
        found = self.tensor(name)
        if found.digest() != self.weights[name].xxh3_128:
            others = ", or another of the experts beside it," if self.weights[name].further else ""
            raise self.unusable(f"{self.weights[name].key} in {found.path}{others} has changed")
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
