"""The labels of `--objective classify`: numbers if any has a fraction's form, such as 0.5 or 2.0, and else classes."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hpcddp.corpus.records import BadRecord, ClassName, Label, brief
from hpcddp.corpus.tally import FRACTIONS, Tally
from hpcddp.data.token_store import TokenStore
from hpcddp.errors import UsageError, name_some

_FEW_CLASSES = 10  # as a scale of ratings has, of which a small file may show each once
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


def write_labels(folder: Path, labels: Sequence[Label], tally: Tally, files: Sequence[Path]) -> list[str] | None:
    """Stores each record's number, or its class's place among the classes, which it returns in their order."""
    names = {label for label in labels if isinstance(label, str)}
    words = sorted(name for name in names if not _WHOLE.fullmatch(name))
    fraction = next((label for label in labels if isinstance(label, float)), None)
    if words and fraction is not None:
        raise UsageError(
            f"the labels are both classes ({words[0]} in {tally.place_of(words[0], files)}) and numbers ({fraction} in "
            f"{tally.place_of(FRACTIONS, files)}); keep one kind. A class whose name is such a number must be a string "
            "in a JSON or Parquet file."
        )
    classes = None if fraction is not None else sorted(names, key=str if words else int)
    listed = {getattr(label, "classes", None) for label in labels}
    if len(listed) == 1 and (own := listed.pop()):  # the data set's own order, so that the ids stay its numbers
        classes = list(own)
    places = {name: place for place, name in enumerate(classes or ())}
    np.array([places.get(str(label), label) for label in labels], np.float64).tofile(folder / "labels")
    return classes


def check_classes(classes: Sequence[str], tally: Tally, data: str) -> None:
    """Refuses classes from which a new head could learn nothing."""
    if len(classes) == 1:
        raise UsageError(f"every record of {data} has the label {classes[0]}; give records of two classes or more.")
    lone = sum(count == 1 for count, *_ in tally.labels.values())
    if len(classes) > _FEW_CLASSES and 2 * lone > len(classes) and all(map(_WHOLE.fullmatch, classes)):
        raise UsageError(
            f"the labels of {data} are whole numbers, which are read as classes, and {lone:,} of these "
            f"{len(classes):,} classes have one record. To predict a number, write {classes[0]}.0 for {classes[0]}. If "
            f"they are classes, give them names, such as c{classes[0]}."
        )


def check_labels(store: TokenStore, names: Sequence[str] | None, files: Sequence[Path]) -> None:
    """Refuses records whose label is not among a model's `names`, or is no number where the model has none."""
    tally = Tally(**store.summary["tally"])
    if names is None:
        unknown = [name for name in tally.labels if name != FRACTIONS and not _WHOLE.fullmatch(name)]
    else:
        unknown = sorted(tally.labels.keys() - set(names))
    if unknown:
        shown = "a number as its label" if unknown[0] == FRACTIONS else f"the label {unknown[0]}"
        others = f" Others have {name_some(unknown[1:], 5)}." if unknown[1:] else ""
        raise UsageError(
            f"{tally.place_of(unknown[0], files)}: the record has {shown}, and the model's labels are "
            f"{'numbers' if names is None else name_some(names, 12)}; correct or remove all such records.{others}"
        )


class LabelValues:
    """Calling it on a record's number gives its label as a number, or as its class's place among `names`."""

    def __init__(self, store: TokenStore, names: Sequence[str] | None, files: Sequence[Path]) -> None:
        check_labels(store, names, files)
        self._store, self._ids = store, names and {name: place for place, name in enumerate(names)}

    def __call__(self, record: int) -> float:
        label = self._store.label(record)
        return self._ids[str(label)] if self._ids else float(label)
