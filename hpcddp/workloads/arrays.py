"""A classifier or regressor for the rows of HDF5, .npz, CSV and Parquet files."""

import json
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hpcddp.data.arrays import Rows, SplitTable, Table
from hpcddp.data.file_lists import find_array_files
from hpcddp.data.holdout import Holdout
from hpcddp.data.overlap import without_held_out
from hpcddp.data.scaling import Scale
from hpcddp.errors import UsageError, counted, name_some
from hpcddp.workloads.auc import auc

log = logging.getLogger(__name__)

MAX_AUC_CLASSES = 100


@dataclass
class Arrays:
    """A multilayer perceptron that classifies or regresses the rows of HDF5, .npz, CSV or Parquet files."""

    data: str = field(metadata={"help": "HDF5, .npz, CSV or Parquet files, folders or patterns, with commas"})
    inputs: str = field(
        default="x",
        metadata={
            "help": "the input array, by its path or else by its name in any group and either case; for a table, "
            "columns or patterns with commas, where !NAME leaves one out and x is all but the targets"
        },
    )
    targets: str = field(default="y", metadata={"help": "the target array; for a table, columns with commas"})
    task: Literal["auto", "classification", "regression"] = field(
        default="auto",
        metadata={
            "help": "what the targets are; auto takes strings, booleans, one-hot rows and whole numbers from 0 or 1 "
            "for classes (up to 65,536) and fractions for a regression, and asks where they could be either"
        },
    )
    width: int = field(default=128, metadata={"help": "units in a hidden layer"})
    depth: int = field(default=2, metadata={"help": "hidden layers"})
    holdout: float | None = field(
        default=None,
        metadata={"help": "fraction of the rows kept for evaluation, 0 for none; if unset, 0.2 up to 10,000 rows"},
    )
    sparse: bool = field(
        default=False, metadata={"help": "read what was never written to an HDF5 array as its fill value"}
    )
    eval_data: str | None = field(default=None, metadata={"help": "held-out files, in place of a part of --data"})

    def __post_init__(self) -> None:
        for flag, value in (("--width", self.width), ("--depth", self.depth)):
            if value < 1:
                raise UsageError(f"{flag} {value} is too small; use 1 or more.")
        for flag, name in (("--inputs", self.inputs), ("--targets", self.targets)):
            if not name:
                raise UsageError(f"{flag} is empty; give the name of an array or a column in {self.data}.")
        if self.task not in ("auto", "classification", "regression"):
            raise UsageError(f"--task {self.task} is unknown; use auto, classification or regression.")
        if self.holdout is not None and not 0 <= self.holdout < 1:
            raise UsageError(
                f"--holdout {self.holdout} is not a fraction; use at least 0 and less than 1, such as 0.2."
            )
        if self.holdout and self.eval_data is not None:
            raise UsageError("--holdout and --eval-data both say what to evaluate on; drop one.")

    def prepare(self) -> None:
        """Makes the node's uncompressed copy, where a file needs one, and says how the files were understood."""
        table = self._table
        for each in filter(None, (table, self._eval_table)):
            each.check_written(in_memory=False)
            each.warn_of_blank_ends()
        for array in (table.inputs, table.targets):
            if array.packing:
                log.warning(
                    "%s is packed, with scale_factor %g and add_offset %g. That does not change what is learned, but "
                    "the saved model takes and gives the stored numbers, not the unpacked ones.",
                    array,
                    *array.packing,
                )
        if table.labels:
            task = f"classification into {len(table.labels.classes):,} classes ({name_some(table.labels.classes)})"
        else:
            task = f"regression on {counted(table.targets.columns, 'target')}"
        rows, features = counted(len(table.inputs), "row"), counted(table.inputs.columns, "feature")
        held = f"{len(self.eval_dataset() or ()):,} {'more ' if self._eval_table else ''}held out"
        log.info("%s: %s of %s, %s; %s", self.data, rows, features, held, task)

    def model(self) -> nn.Sequential:
        table = self._table
        # Scaling shares a layer with a Linear, so that no pipeline stage can be left without parameters.
        first = _named(
            standardize=Standardize(self._split.input_scale),
            linear=nn.Linear(table.inputs.columns, self.width),
            relu=nn.ReLU(),
        )
        hidden = {
            f"hidden{number}": _named(linear=nn.Linear(self.width, self.width), relu=nn.ReLU())
            for number in range(1, self.depth)
        }
        if table.labels:
            last = _named(linear=nn.Linear(self.width, len(table.labels.classes)))
            last.register_buffer("classes", _as_bytes(table.labels.classes))
        else:
            restore = Restore(self._split.target_scale)
            last = _named(linear=nn.Linear(self.width, table.targets.columns), restore=restore)
        return _named(input=first, **hidden, output=last)

    def dataset(self) -> Rows:
        return Rows(self._split, held_out=False)

    def eval_dataset(self) -> Rows | None:
        return Rows(self._split, True, self._eval_table) if self._eval_table or self._split.split.held else None

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        if self._table.labels:
            return nn.functional.cross_entropy(output, target)
        # In standard deviations, so that one learning rate suits targets in any unit.
        return ((output - target) / self._split.target_scale.std.to(output.device)).square().mean()

    def metrics(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        if self._table.labels:
            return {"accuracy": (output.argmax(dim=1) == target).float().mean()}
        scale_factor, _ = self._table.targets.packing or (1, 0)
        return {"mean_absolute_error": (output - target).abs().mean() * abs(scale_factor)}

    @property
    def score(self) -> Callable[[Any, Any], dict[str, float]] | None:
        """One rank holds all the outputs for it, so a regression or a great many classes go without."""
        classes = len(self._table.labels.classes) if self._table.labels else 0

        def score(outputs: Any, targets: Any) -> dict[str, float]:
            usual = isinstance(outputs, Tensor) and isinstance(targets, Tensor)  # a subclass may have others
            usual = usual and (outputs.shape[1:], targets.dim(), targets.dtype) == ((classes,), 1, torch.int64)
            return {"auc": auc(outputs, targets)} if usual else {}

        return score if 0 < classes <= MAX_AUC_CLASSES else None

    def hpcddp_check_loaded(self, model: nn.Module, exact: bool = True) -> None:
        """Saved weights bring their own class names. Only a warm start, which is not `exact`, may rename them."""
        columns, earlier = self._table.input_names, self.hpcddp_holdout.warm_columns
        if len(columns) == len(earlier) and columns != earlier:
            pairs = [f"{new} for {old}" for new, old in zip(columns, earlier) if new != old]
            log.warning(f"the weights were trained on other columns, and take these by place: {name_some(pairs)}.")
        names, labels = dict(model.named_buffers()).get("output.classes"), self._table.labels
        if names is None or names.is_meta or labels is None:
            return
        saved = json.loads(bytes(names.tolist()))
        if saved == labels.classes:
            return
        change = f"the weights have the classes {name_some(saved)}, and {self.data} has {name_some(labels.classes)}"
        if exact:
            raise UsageError(f"{change}; give --data the training files, and --eval-data those to evaluate.")
        log.warning(f"{change}. The outputs take the new names, in that order.")
        model.get_submodule("output").register_buffer("classes", _as_bytes(labels.classes).to(names.device))

    @cached_property
    def hpcddp_holdout(self) -> Holdout:
        """Which rows are held out, as checkpoints record it."""
        return Holdout()

    @cached_property
    def _table(self) -> Table:
        holdout = self.hpcddp_holdout
        files = holdout.order(without_held_out(find_array_files(self.data, "--data"), self._eval_files, holdout))
        table = Table(files, self.inputs, self.targets, self.task, self.sparse, holdout.earlier.get("columns", []))
        if table.input_names != holdout.warm_columns and set(table.input_names) == set(holdout.warm_columns):
            table = Table(files, self.inputs, self.targets, self.task, self.sparse, holdout.warm_columns)
        holdout.columns = table.input_names
        return table

    @cached_property
    def _eval_files(self) -> list[Path]:
        return [] if self.eval_data is None else find_array_files(self.eval_data, "--eval-data")

    @cached_property
    def _eval_table(self) -> Table | None:
        if self.eval_data is None:
            return None
        like = self._table
        return Table(self._eval_files, self.inputs, self.targets, self.task, self.sparse, like.input_names, like)

    @cached_property
    def _split(self) -> SplitTable:
        return SplitTable(self._table, self.holdout if self.eval_data is None else 0, self.hpcddp_holdout)


class Scaling(nn.Module):
    """Statistics as buffers, so that the saved weights take and give values in the file's own units."""

    mean: Tensor
    std: Tensor

    def __init__(self, scale: Scale) -> None:
        super().__init__()
        self.register_buffer("mean", scale.mean.clone())
        self.register_buffer("std", scale.std.clone())
        # No buffer, since a checkpoint holds every buffer, and earlier ones lack this.
        self.origin = None if scale.origin is None else scale.origin.tolist()
        if scale.remainder is not None:
            self.register_buffer("remainder", scale.remainder.clone())

    def centre(self) -> Tensor:
        """The part of the mean that the data set has not already taken off."""
        return self.mean if self.origin is None else self.mean - self.mean.new_tensor(self.origin)


class Standardize(Scaling):
    def forward(self, values: Tensor) -> Tensor:
        return (values - self.centre()) / self.std


class Restore(Scaling):
    def forward(self, values: Tensor) -> Tensor:
        return values * self.std + self.centre()


def _as_bytes(classes: list[Any]) -> Tensor:
    return torch.tensor(list(json.dumps(classes).encode()), dtype=torch.uint8)


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))
