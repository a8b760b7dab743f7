"""A classifier or regressor for the arrays in an HDF5 or .npz file."""

import json
import logging
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn

from hpcddp.data.arrays import IndexedDataset, Table
from hpcddp.data.scaling import Scale
from hpcddp.errors import UsageError, counted, name_some

log = logging.getLogger(__name__)


@dataclass
class Arrays:
    """A multilayer perceptron that classifies or regresses the rows of an HDF5 or .npz file."""

    data: str = field(metadata={"help": "an HDF5 or .npz file, of any size"})
    inputs: str = field(default="x", metadata={"help": "name or path of the input array in the file"})
    targets: str = field(default="y", metadata={"help": "name or path of the target array in the file"})
    task: Literal["auto", "classification", "regression"] = field(
        default="auto", metadata={"help": "what the targets are; auto stops where they could be either"}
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

    def __post_init__(self) -> None:
        for flag, value in (("--width", self.width), ("--depth", self.depth)):
            if value < 1:
                raise UsageError(f"{flag} {value} is too small; use 1 or more.")
        for flag, name in (("--inputs", self.inputs), ("--targets", self.targets)):
            if not name:
                raise UsageError(f"{flag} is empty; give the name of an array in {self.data}.")
        if self.task not in ("auto", "classification", "regression"):
            raise UsageError(f"--task {self.task} is unknown; use auto, classification or regression.")
        if self.holdout is not None and not 0 <= self.holdout < 1:
            raise UsageError(
                f"--holdout {self.holdout} is not a fraction; use at least 0 and less than 1, such as 0.2."
            )

    def prepare(self) -> None:
        """Makes the node's uncompressed copy, where the file needs one, and says how the file was understood."""
        table = self._table
        table.check_written(in_memory=False)
        for array in (table.inputs, table.targets):
            array.read(0, 1)
            if array.packing:
                log.warning(
                    "%s is packed, with scale_factor %g and add_offset %g. That does not change what is learned, but "
                    "the saved model takes and gives the stored numbers, not the unpacked ones.",
                    array,
                    *array.packing,
                )
        table.warn_of_blank_end()
        if table.labels:
            task = f"classification into {len(table.labels.classes):,} classes ({name_some(table.labels.classes)})"
        else:
            task = f"regression on {counted(table.targets.columns, 'target')}"
        rows, features = counted(table.split.rows, "row"), counted(table.inputs.columns, "feature")
        log.info("%s: %s of %s, %s held out; %s", self.data, rows, features, f"{table.split.held:,}", task)

    def model(self) -> nn.Sequential:
        table = self._table
        # Scaling shares a layer with a Linear, so that no pipeline stage can be left without parameters.
        first = _named(
            standardize=Standardize(table.input_scale),
            linear=nn.Linear(table.inputs.columns, self.width),
            relu=nn.ReLU(),
        )
        hidden = {
            f"hidden{number}": _named(linear=nn.Linear(self.width, self.width), relu=nn.ReLU())
            for number in range(1, self.depth)
        }
        if table.labels:
            last = _named(linear=nn.Linear(self.width, len(table.labels.classes)))
            names = json.dumps(table.labels.classes).encode()
            last.register_buffer("classes", torch.tensor(list(names), dtype=torch.uint8))
        else:
            last = _named(linear=nn.Linear(self.width, table.targets.columns), restore=Restore(table.target_scale))
        return _named(input=first, **hidden, output=last)

    def dataset(self) -> IndexedDataset:
        return IndexedDataset(self._table, held_out=False)

    def eval_dataset(self) -> IndexedDataset | None:
        return IndexedDataset(self._table, held_out=True) if self._table.split.held else None

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        if self._table.labels:
            return nn.functional.cross_entropy(output, target)
        # In standard deviations, so that one learning rate suits targets in any unit.
        return ((output - target) / self._table.target_scale.std.to(output.device)).square().mean()

    def metrics(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        if self._table.labels:
            return {"accuracy": (output.argmax(dim=1) == target).float().mean()}
        scale_factor, _ = self._table.targets.packing or (1, 0)
        return {"mean_absolute_error": (output - target).abs().mean() * abs(scale_factor)}

    @cached_property
    def _table(self) -> Table:
        return Table(self.data, self.inputs, self.targets, self.task, self.holdout, self.sparse)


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


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))
