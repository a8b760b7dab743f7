"""Whether an array of targets holds classes or quantities, and each row's class."""

from dataclasses import dataclass
from typing import Any, Literal

import h5py
import numpy as np

from hpcddp.data.joined_arrays import JoinedArray
from hpcddp.errors import UsageError, name_some

Task = Literal["auto", "classification", "regression"]

MOST_CLASSES = 2**16
MOST_GUESSED_CLASSES = 100


@dataclass
class Labels:
    classes: list[Any]
    """The labels as the file has them, sorted. For one-hot rows, the column numbers."""
    codes: np.ndarray
    """Each row's index into `classes`."""


def read_labels(targets: JoinedArray, task: Task) -> Labels | None:
    """The classes in `targets`, or None where it holds quantities for a regression."""
    is_text = _is_text(targets)
    if not is_text and targets.dtype.kind not in "biuf":
        raise UsageError(f"{targets} has dtype {targets.dtype}; save the targets as real numbers or as strings.")
    if is_text and task == "regression":
        raise UsageError(f"{targets} holds strings, and --task regression needs numbers; save it with .astype(float).")
    if is_text and targets.columns > 1:
        raise UsageError(f"{targets} has {targets.columns} strings in a row; save one label for each sample.")
    if task == "regression":
        return None
    guess = task == "auto" and not is_text
    fractional = targets.packing is not None and not all(number.is_integer() for number in targets.packing)
    if guess and (fractional or _holds_quantities(targets)):
        return None
    labels = _from_one_hot(targets) if targets.columns > 1 else _from_column(targets, is_text)
    if len(labels.classes) < 2:
        raise UsageError(f"every row of {targets} is {labels.classes[0]!r}; name an array that varies with --targets.")
    if guess and targets.columns == 1 and not _numbered_like_classes(labels):
        raise UsageError(
            f"{targets} is ambiguous: its {len(labels.classes):,} whole numbers ({name_some(labels.classes)}) could "
            "be classes or quantities; add --task classification or --task regression."
        )
    if task == "auto" and is_text and 2 * len(labels.classes) > len(targets):
        raise UsageError(
            f"{targets} is ambiguous: {len(labels.classes):,} different strings in {len(targets):,} rows "
            f"({name_some(labels.classes, 3)}) look like identifiers or numbers saved as text; save numbers with "
            ".astype(float), or add --task classification."
        )
    return labels


def read_known_labels(targets: JoinedArray, known: Labels) -> Labels:
    """Other rows' classes, numbered as in `known`."""
    own = _from_one_hot(targets) if targets.columns > 1 else _from_column(targets, _is_text(targets))
    numbers = {name: number for number, name in enumerate(known.classes)}
    if unknown := [name for name in own.classes if name not in numbers]:
        raise UsageError(
            f"{targets} has labels that --data lacks ({name_some(unknown)}), so the model has no output for them; "
            "remove those rows."
        )
    return Labels(known.classes, np.array([numbers[name] for name in own.classes], known.codes.dtype)[own.codes])


def _is_text(targets: JoinedArray) -> bool:
    return targets.dtype.kind == "U" or h5py.check_string_dtype(targets.dtype) is not None


def require_finite(array: JoinedArray, start: int, block: np.ndarray, limit: float = np.inf) -> None:
    """Refuses NaN, infinity and magnitudes over `limit` in `block`, whose first row is row `start` of `array`."""
    if block.dtype.kind != "f":
        return
    good = np.isfinite(block) & (np.abs(block) <= min(limit, float(np.finfo(block.dtype).max)))
    if not good.all():
        row, column = np.argwhere(~good)[0]
        value = block[row, column]
        cause = "too large for float32" if np.isfinite(value) else "not finite"
        part, row = array.locate(start + row)
        raise UsageError(
            f"{part} has {value} at row {row}, column {column} (counting from 0), which is {cause}; "
            "remove the row or replace the value."
        )


def _holds_quantities(targets: JoinedArray) -> bool:
    """Whether any value rules out labels: a fraction, or in rows of several values anything but 0 and 1."""
    for start, block in targets.blocks():
        require_finite(targets, start, block)
        if targets.columns > 1 and ((block != 0) & (block != 1)).any():
            return True
        if block.dtype.kind == "f" and (block != np.floor(block)).any():
            return True
    return False


def _numbered_like_classes(labels: Labels) -> bool:
    classes, count = labels.classes, len(labels.classes)
    consecutive = classes[0] in (0, 1) and classes[-1] == classes[0] + count - 1
    return count == 2 or (consecutive and count <= min(MOST_GUESSED_CLASSES, len(labels.codes) // 2))


def _from_one_hot(targets: JoinedArray) -> Labels:
    codes = np.empty(len(targets), np.min_scalar_type(targets.columns))
    for start, block in targets.blocks():
        require_finite(targets, start, block)
        wrong = ((block == 1).sum(axis=1) != 1) | ((block != 0).sum(axis=1) != 1)
        if wrong.any():
            row = int(wrong.argmax())
            part, number = targets.locate(start + row)
            raise UsageError(
                f"{part} is not one-hot: row {number} (counting from 0) is "
                f"[{name_some(block[row].tolist(), 12)}]; give each row a single 1, or fit the columns as numbers "
                "with --task regression."
            )
        codes[start : start + len(block)] = block.argmax(axis=1)
    return Labels(list(range(targets.columns)), codes)


def _from_column(targets: JoinedArray, is_text: bool) -> Labels:
    seen: dict[Any, int] = {}
    codes = np.empty(len(targets), np.uint16)
    for start, block in targets.blocks():
        require_finite(targets, start, block)
        values, first_rows, inverse = np.unique(block[:, 0], return_index=True, return_inverse=True)
        names = [_plain(value) for value in values.tolist()]
        if "" in names:
            part, row = targets.locate(start + first_rows[names.index("")])
            raise UsageError(f"{part} has an empty label at row {row} (counting from 0); label or remove the row.")
        numbers = np.array([seen.setdefault(name, len(seen)) for name in names])
        if len(seen) > MOST_CLASSES:
            fix = "save numbers with .astype(float)" if is_text else "for quantities use --task regression"
            raise UsageError(f"{targets} has more than {MOST_CLASSES:,} different values, the limit on classes; {fix}.")
        codes[start : start + len(block)] = numbers[inverse]
    classes = sorted(seen)
    position = np.argsort([seen[name] for name in classes]).astype(np.uint16)
    return Labels(classes, position[codes])


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        # Fortran and MATLAB pad strings with spaces.
        return value.strip()
    return int(value) if isinstance(value, float) and value.is_integer() else value
