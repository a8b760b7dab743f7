"""What `llm` does to a sample, and to a batch on the host, before the model sees it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hpcddp.data.token_rows import IGNORED, Record, Sample, make_row, tokens_of
from hpcddp.engine.router_loss import WEIGHTS
from hpcddp.tensors.nested import map_leaves
from hpcddp.workloads.llm.attention import RecordLengths, RecordMasks
from hpcddp.workloads.llm.routing import record_weights

_TRIMMED_TO = 64  # tokens; a GPU's attention keeps a plan for each length


@dataclass(frozen=True)
class SampleForm:
    """Calling it on a row's records gives their sample."""

    context: int
    positions: bool = True
    """A row of one record may go without, and must for a family that takes none."""
    masks: RecordMasks | None = None
    """Only where the stock model is called on samples as they are, and would not find the records by itself."""
    weighs: Literal["tokens", "records"] | None = None
    """What the router loss of a mixture of experts is a mean over."""

    def __call__(self, records: Iterable[Record]) -> Sample:
        records = list(records)
        inputs, target = make_row(records, self.context)
        if self.weighs:
            inputs[WEIGHTS] = record_weights(records, self.context, by_tokens=self.weighs == "tokens")
        if not self.positions:
            del inputs["position_ids"]
        return inputs if self.masks is None else self.masks.added_to(inputs), target


def holds_records(inputs: Any) -> bool:
    """Whether a batch is tokens and perhaps positions as `make_row` lays them out. A subclass's data may be other."""
    if not isinstance(inputs, Mapping) or inputs.keys() - {"position_ids", WEIGHTS} != {"input_ids"}:
        return False
    positions = inputs.get("position_ids")
    if positions is None:
        return True
    following = nn.functional.pad(positions[:, :-1] + 1, (1, 0))
    return bool(((positions == 0) | (positions == following)).all())


def join_records(inputs: Mapping[str, Any], target: Any, multiple: int) -> tuple[dict[str, Any], Any, RecordLengths]:
    """Makes one row of a batch's records, and gives its keywords, its targets and the records' lengths.

    What follows a record's last needed position changes no loss, and is left out. So is the batch's padding, though
    the row is padded to a `multiple` of tokens.
    """
    positions = _positions(inputs).flatten()
    places, record = torch.arange(len(positions)), (positions == 0).cumsum(0)
    trained = places.masked_fill(~_needed(inputs, target).flatten(), -1)
    last = torch.full((len(positions) + 1,), -1).scatter_reduce_(0, record, trained, "amax")
    kept = places <= last[record]
    kept[0] = True  # a model needs a token, even where there is nothing to learn
    padding = (0, -int(kept.sum()) % multiple)

    def joined(values: Tensor, filler: int) -> Tensor:
        return nn.functional.pad(values.flatten()[kept], padding, value=filler)[None]

    positions = joined(positions, 0)
    lengths = RecordLengths(tuple((positions[0] == 0).cumsum(0).bincount()[1:].tolist()))
    target = map_leaves(lambda values: joined(values, IGNORED), target)
    keywords = {name: joined(values, IGNORED if name == WEIGHTS else 0) for name, values in inputs.items()}
    return keywords | {"position_ids": positions}, target, lengths


def _needed(inputs: Mapping[str, Any], target: Any) -> Tensor:
    """The positions that a loss reads: the trained ones, and in a mixture of experts those of the router loss."""
    needed: Tensor = (tokens_of(target) != IGNORED) | (inputs.get(WEIGHTS, IGNORED) != IGNORED)
    return needed


def with_padding_as_record(inputs: Mapping[str, Any], target: Any) -> Tensor:
    """A batch's positions, in which each row's padding is one record. A kernel sets memory aside for every record."""
    positions = _positions(inputs)
    unused = (positions == 0) & (inputs["input_ids"] == 0) & (True if target is None else tokens_of(target) == IGNORED)
    padding = unused.flip(1).cumprod(1).flip(1)
    return positions + (padding.cumsum(1) - 1).clamp(min=0)


def _positions(inputs: Mapping[str, Any]) -> Tensor:
    tokens = inputs["input_ids"]
    positions: Tensor = inputs.get("position_ids", torch.arange(tokens.shape[1]).expand(tokens.shape))
    return positions


def trim_rows(inputs: Mapping[str, Any], target: Any, multiple: int) -> Sample:
    """Drops the columns after the batch's last trained one, as far as leaves a `multiple` of tokens."""
    trained = _needed(inputs, target).any(0)
    needed = 1 + int((trained * torch.arange(len(trained))).max())
    length = needed + -needed % (_TRIMMED_TO * multiple)
    trimmed: Sample = map_leaves(lambda each: each[:, :length], (dict(inputs), target))
    return trimmed


def short_row(inputs: Mapping[str, Any], target: Any, length: int, scored: bool = False) -> Sample:
    """The first tokens of a batch as a sample for a check: two records, of which nearly all tokens are trained.

    Records that are `scored` have the label 0 at their ends instead.
    """
    tokens = inputs["input_ids"][:1, :length]
    short, index = {"input_ids": tokens}, torch.arange(tokens.shape[1])[None]
    second = tokens.shape[1] // 3
    if "position_ids" in inputs:
        short["position_ids"] = torch.where(index < second, index, index - second)
    following = tokens.roll(-1, 1).masked_fill(index % 8 == 1, IGNORED)
    if scored:
        following = torch.where((index == second - 1) | (index == index.max()), 0, IGNORED)
    if not isinstance(target, Mapping):
        return short, following
    # The pair is ranked so wrongly that its gradient does not hang on the rounding of two long sums.
    rejected = index >= second
    return short, {"tokens": following, "sequence": rejected.long(), "value": rejected * -100.0}
