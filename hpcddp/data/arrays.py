"""A file's inputs and targets as training and held-out samples."""

import logging
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from hpcddp.data.array_files import StoredArray
from hpcddp.data.holdout import Split
from hpcddp.data.labels import Task, read_labels, require_finite
from hpcddp.data.scaling import Scale, measure_scale
from hpcddp.errors import UsageError, counted

log = logging.getLogger(__name__)

DEFAULT_HOLDOUT = 0.2
DEFAULT_HOLDOUT_ROWS = 10_000
STATISTICS_ROWS = 2048
STATISTICS_VALUES = 2**22
BLANK_ROWS = 8
FLOAT32_MAX = float(np.finfo(np.float32).max)


class Table:
    """The checked contents of an array file. `labels` is None for a regression."""

    def __init__(
        self, path: str, inputs: str, targets: str, task: Task, holdout: float | None, sparse: bool = False
    ) -> None:
        self.sparse = sparse
        self.inputs = StoredArray(path, inputs, "--inputs")
        self.targets = StoredArray(path, targets, "--targets")
        self._check_layout()
        self.split = Split(len(self.inputs), self._held_rows(holdout))
        self.check_written(in_memory=True)
        self.labels = read_labels(self.targets, task)
        # Larger arrays are checked row by row as training reads them.
        for array in [self.inputs] if self.labels else [self.inputs, self.targets]:
            if array.in_memory:
                for start, block in array.blocks():
                    require_finite(array, start, block, FLOAT32_MAX)

    def check_written(self, in_memory: bool) -> None:
        """Looks for holes in the small arrays, or in the large ones, whose index takes long to read."""
        for array in (self.inputs, self.targets):
            hole = array.hole() if array.in_memory == in_memory else None
            if hole is None or self.sparse:
                continue
            fix = "run the program that writes it to the end, or add --sparse if the fill value is meant"
            if hole.whole_rows:
                raise UsageError(f"{hole.description}; {fix}.")
            log.warning(f"{hole.description}; {fix}.")

    def warn_of_blank_end(self) -> None:
        """An array that is not chunked keeps no record of what was written, so only its values can tell."""
        rows = len(self.inputs)
        if self.sparse or rows < 2 * BLANK_ROWS or self.targets.dtype.kind not in "biuf":
            return
        if not any(array.read(rows - BLANK_ROWS, rows).any() for array in (self.targets, self.inputs)):
            log.warning(
                f"the last rows of {self.inputs} and their targets are all zero, as if they were never written; run "
                "the program that writes them to the end, or add --sparse if the zeros are meant."
            )

    @cached_property
    def input_scale(self) -> Scale:
        return self._scale(self.inputs)

    @cached_property
    def target_scale(self) -> Scale:
        return self._scale(self.targets)

    def _scale(self, array: StoredArray) -> Scale:
        """From training rows all over the file."""
        training = self.split.rows - self.split.held
        count = min(training, STATISTICS_ROWS, max(16, STATISTICS_VALUES // array.columns))
        spread = Split(training, count)
        sample = np.stack([_row(array, self.split.training_row(spread.held_row(i))) for i in range(count)])
        return measure_scale(sample, str(array))

    def _check_layout(self) -> None:
        inputs, targets = self.inputs, self.targets
        if inputs.dtype.kind not in "biuf":
            raise UsageError(f"{inputs} has dtype {inputs.dtype}; save the inputs as one array of real numbers.")
        if len(inputs) != len(targets):
            transposed = len(targets) in inputs.shape[1:] or len(inputs) in targets.shape[1:]
            fix = "transpose so that samples come first" if transposed else "check whether one was cut short"
            raise UsageError(
                f"{inputs} has shape {inputs.shape} but '{targets.name}' has shape {targets.shape}, and both need "
                f"one row for each sample; {fix}."
            )

    def _held_rows(self, holdout: float | None) -> int:
        rows = len(self.inputs)
        if holdout == 0:
            return 0
        if rows < 2:
            raise UsageError(f"{self.inputs} has {counted(rows, 'row')}, too few to hold one out; use --holdout 0.")
        held = min(round(DEFAULT_HOLDOUT * rows), DEFAULT_HOLDOUT_ROWS) if holdout is None else round(holdout * rows)
        return min(max(held, 1), rows - 1)


class IndexedDataset(Dataset[tuple[Tensor, Tensor]]):
    """One side of a table's split: flat float32 inputs, each with a class index or flat float32 targets."""

    def __init__(self, table: Table, held_out: bool) -> None:
        self.table = table
        self.held_out = held_out

    def __len__(self) -> int:
        split = self.table.split
        return split.held if self.held_out else split.rows - split.held

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        table = self.table
        index = range(len(self))[index]
        row = table.split.held_row(index) if self.held_out else table.split.training_row(index)
        inputs = table.input_scale.to_float32(_row(table.inputs, row))
        if table.labels:
            return inputs, torch.tensor(int(table.labels.codes[row]))
        return inputs, table.target_scale.to_float32(_row(table.targets, row))


def _row(array: StoredArray, row: int) -> np.ndarray:
    block = array.read(row, row + 1)
    require_finite(array, row, block, FLOAT32_MAX)
    return block[0]
