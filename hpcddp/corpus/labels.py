"""The labels of `--objective classify`: numbers if any has a fraction's form, such as 0.5 or 2.0, and else classes."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hpcddp.corpus.records import BadRecord, ClassName, Label, brief
from hpcddp.data.token_store import TokenStore
from hpcddp.errors import UsageError, name_some

_WHOLE = re.compile(r"-?(0|[1-9]\d*)")
_FRACTION = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")


def parse_label(value: Any, is_cell: bool) -> Label:
    """A class's name, or a float. A CSV file's cell is always text, so there the way it is written decides."""
    if isinstance(value, ClassName):
        if value not in value.classes:
            raise BadRecord(f"label is {value}, which stands for none, as in many test splits; give labelled records")
        return value
    if isinstance(value, str):
        value = value.strip()
        return float(value) if is_cell and _FRACTION.fullmatch(value) else value
    if isinstance(value, bool | int):
        return json.dumps(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    raise BadRecord(f"label is {brief(value)}; give it one class, as a name or a whole number, or one finite number")


def write_labels(folder: Path, labels: Sequence[Label], files: str) -> list[str] | None:
    """Stores each record's number, or its class's place among the classes, which it returns in their order."""
    names = {label for label in labels if isinstance(label, str)}
    words = sorted(name for name in names if not _WHOLE.fullmatch(name))
    fraction = next((label for label in labels if isinstance(label, float)), None)
    if words and fraction is not None:
        raise UsageError(
            f"the labels of {files} are both classes ({name_some(words, 3)}) and numbers ({fraction}); keep one kind. "
            "A class with such a name must be a string in a JSON or Parquet file."
        )
    classes = None if fraction is not None else sorted(names, key=str if words else int)
    listed = {getattr(label, "classes", None) for label in labels}
    if len(listed) == 1 and (own := listed.pop()):  # the data set's own order, so that the ids stay its numbers
        classes = list(own)
    places = {name: place for place, name in enumerate(classes or ())}
    np.array([places.get(str(label), label) for label in labels], np.float64).tofile(folder / "labels")
    return classes


class LabelValues:
    """Calling it on a record's number gives its label as a number, or as its class's place among `names`."""

    def __init__(self, store: TokenStore, names: Sequence[str] | None) -> None:
        self._store, self._ids = store, names and {name: place for place, name in enumerate(names)}
        own = store.summary["classes"]
        if names is None:
            unknown = [name for name in own or () if not _WHOLE.fullmatch(name)]
        else:
            unknown = [str(store.label(0))] if own is None else sorted(set(own) - set(names))
        if unknown:
            known = "numbers" if names is None else name_some(names, 12)
            raise UsageError(
                f"some records have the label {name_some(unknown, 5)}, and the model's labels are {known}; correct or "
                "remove those records."
            )

    def __call__(self, record: int) -> float:
        label = self._store.label(record)
        return self._ids[str(label)] if self._ids else float(label)
