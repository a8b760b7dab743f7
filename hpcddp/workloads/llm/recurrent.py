"""Lets records share a row in a model with recurrent or convolutional layers, whose state no mask can reset.

Such a layer is called on rows of its own, which hold one record each. Records of like length share a call, so little
of it is padding. The rest of the model keeps the packed row.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hpcddp.parallel.tensor.layers import change_hidden
from hpcddp.workloads.llm.batches import with_padding_as_record

KEYWORD = "record_rows"
_SHARE, _FEW = 0.25, 8  # a record is padded by at most this share of its row, or else by this many tokens


class RecordRows(NamedTuple):
    """How a batch's tokens are moved into rows of one record, and back."""

    groups: tuple[Tensor, ...]  # for each call, the place in the batch of each token of its rows
    back: Tensor  # for each token of the batch, its place among all those rows' tokens

    @classmethod
    def of(cls, positions: Tensor) -> "RecordRows":
        """`positions` are on the host, and start at 0 in each record."""
        first = positions.numpy() == 0
        first[:, 0] = True
        starts = np.flatnonzero(first)
        lengths = np.diff(starts, append=first.size)
        waiting = np.argsort(-lengths, kind="stable")
        groups, back, placed = [], np.empty(first.size, np.int64), 0
        while len(waiting):
            longest = lengths[waiting[0]]
            taken, waiting = np.split(waiting, [(longest - lengths[waiting] <= max(_FEW, _SHARE * longest)).sum()])
            columns, ends = np.arange(longest), lengths[taken, None]
            places = starts[taken, None] + np.minimum(columns, ends - 1)  # what follows a record cannot change it
            back[places[columns < ends]] = placed + np.flatnonzero(columns < ends)
            groups.append(torch.from_numpy(places))
            placed += places.size
        return cls(tuple(groups), torch.from_numpy(back))


class _OnOwnRows:
    """The forward() of a layer that carries a state along its row."""

    def __init__(self, layer: nn.Module) -> None:
        self._forward = layer.forward

    @torch.compiler.disable  # or each batch's lengths would be compiled anew
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rows: RecordRows | None = kwargs.pop(KEYWORD, None)
        if rows is None:
            return self._forward(*args, **kwargs)
        kwargs |= dict.fromkeys(kwargs.keys() & {"attention_mask"})
        hidden = args[0] if args else kwargs["hidden_states"]
        outputs = []
        for places in rows.groups:
            own = hidden.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)
            positional, named = change_hidden(lambda _: own, args, kwargs)  # noqa: B023
            outputs.append(self._forward(*positional, **named).flatten(0, 1))
        return torch.cat(outputs).index_select(0, rows.back).unflatten(0, hidden.shape[:2])


def recurrent_layers(body: nn.Module) -> list[nn.Module]:
    """The parts of its blocks that have a convolution along the row, as every recurrent layer of transformers does."""
    blocks = [block for child in body.children() if isinstance(child, nn.ModuleList) for block in child]
    layers = [layer for block in blocks for layer in block.children()]
    return [layer for layer in layers if any(isinstance(part, nn.Conv1d) for part in layer.children())]


def carries_state(body: nn.Module) -> list[nn.Module]:
    """Those of its recurrent layers that would still carry a state from one record to the next."""
    return [layer for layer in recurrent_layers(body) if not isinstance(layer.forward, _OnOwnRows)]


def separate_records(body: nn.Module) -> None:
    """From now on, a call with `position_ids` keeps records apart in the recurrent layers too."""
    if layers := carries_state(body):
        body.register_forward_pre_hook(_find_records, with_kwargs=True)
        for layer in layers:
            layer.forward = _OnOwnRows(layer)


def _find_records(body: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Serves a caller that has not given the rows. It waits for the device, which `llm`'s own calls avoid."""
    positions, tokens = kwargs.get("position_ids"), kwargs.get("input_ids")
    if KEYWORD in kwargs or positions is None or positions.dim() != 2 or positions.device.type in ("xla", "meta"):
        return None
    if kwargs.get("use_cache"):  # it generates, from one text in each row
        return None
    shape = (kwargs["inputs_embeds"] if tokens is None else tokens).shape[:2]
    on_host = positions.expand(shape).cpu()
    if tokens is not None:
        on_host = with_padding_as_record({"input_ids": tokens.cpu(), "position_ids": on_host}, None)
    if on_host[:, 1:].all():  # each row is one record
        return None
    rows, device = RecordRows.of(on_host), positions.device
    return args, {**kwargs, KEYWORD: RecordRows(tuple(each.to(device) for each in rows.groups), rows.back.to(device))}
