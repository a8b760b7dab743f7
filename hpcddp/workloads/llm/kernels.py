"""Attention by one of the backend's kernels: what a model would ask of it, and the function that transformers calls."""

import copy
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpcddp.backends.attention import AttentionCall, AttentionKernel, Scoring, Tables
from hpcddp.compat import mark_any_length
from hpcddp.errors import UsageError
from hpcddp.workloads.llm.attention import chunk_of, install_attention, mask_of, stock_function, without_mask
from hpcddp.workloads.llm.stock import from_config

_ONLY_PASSING = ("position_ids", "cache_position")  # tensors that models give to attention, and that it does not use
Attend = Callable[..., Tensor]
_CALLS: dict[tuple[str, int], list[AttentionCall]] = {}  # by configuration and context


class NoKernel(UsageError):
    """A layer asks for what no kernel has. The trials find that, unless a subclass has changed the layer."""

    def __init__(self, reason: str, own: str | None = None) -> None:
        super().__init__(f"{reason}; add --attention {own}." if own else reason)
        self.reason = reason


class RecordTables(NamedTuple):
    """A batch's records as tensors on the device, so that a compiled block does not depend on their lengths."""

    positions: Tensor
    by_window: dict[int | None, Tables]
    longest: int
    chunks: "RecordTables | None" = None  # for the layers that attend within chunks


@dataclass(frozen=True)
class KernelUse:
    """A kernel, with what it must know to serve one model."""

    kernel: AttentionKernel
    windows: tuple[int | None, ...]
    dtype: torch.dtype
    context: int
    chunk: int | None = None

    def added_to(self, inputs: Mapping[str, Any], positions: Tensor, to_device: Callable[[Any], Any]) -> dict[str, Any]:
        """A batch's keywords for a model that `install` has prepared. Only `positions` is still on the host."""
        records = self._records(positions, to_device)
        if self.chunk:
            records = records._replace(chunks=self._records(positions % self.chunk, to_device))
        return without_mask(inputs) | {"record_tables": records}

    def _records(self, positions: Tensor, to_device: Callable[[Any], Any]) -> RecordTables:
        by_window = {window: self.kernel.tables(positions, window) for window in self.windows}
        longest = max(self.context, int(positions.max()) + 1)  # a subclass's rows may be longer
        records: RecordTables = to_device(RecordTables(positions, by_window, longest))
        for table in (table for tables in records.by_window.values() for table in tables if table.dim() == 1):
            mark_any_length(table)
        return records._replace(by_window={key: self.kernel.unfolded(each) for key, each in records.by_window.items()})

    def install(self, model: Any) -> None:
        """Has one model attend by the kernel."""
        _install(model, f"{self.kernel.name} {self.dtype}", self._attend)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, records: RecordTables, scoring: Scoring) -> Tensor:
        # Autocast does not know these kernels, and a rotary embedding leaves queries and keys in float32.
        operands = query.to(self.dtype), key.to(self.dtype), value.to(self.dtype)
        return self.kernel.attend(*operands, records.by_window[scoring.window], scoring).to(value.dtype)


def install_masks(model: Any) -> None:
    """Has one model take a kernel's arguments and use its own attention under a mask, for the reference check."""
    _install(model, "masks", None)


def attention_calls(config: Any, context: int) -> list[AttentionCall]:
    """The kinds of call that a model of this configuration makes in training, from a pass on the meta device."""
    key = config.to_json_string(use_diff=False), context
    if key not in _CALLS:  # a plan asks for each layout
        _CALLS[key] = _find_calls(config, context)
    return list(_CALLS[key])


def _find_calls(config: Any, context: int) -> list[AttentionCall]:
    calls: dict[AttentionCall, None] = {}

    def note(query: Tensor, key: Tensor, value: Tensor, records: RecordTables, scoring: Scoring) -> Tensor:
        calls[AttentionCall(query.shape[1], key.shape[1], query.shape[3], value.shape[3], scoring)] = None
        return value.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        with torch.device("meta"):
            model = from_config(_without_reads(config))
        _install(model, "shapes", note)
        positions = torch.arange(8, device="meta")[None]
        inputs = without_mask({"input_ids": positions, "position_ids": positions})
        model.train()(**inputs, record_tables=RecordTables(positions, {}, context), use_cache=False)
    return list(calls)


def _without_reads(config: Any) -> Any:
    """A copy whose model has the same heads, and reads no values: neither to route tokens nor to choose frequencies."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    if any("experts" in name and value for name, value in vars(text).items() if not name.startswith("_")):
        config.update({"_experts_implementation": "batched_mm"})
    given = getattr(text, "rope_parameters", None) or {}
    for rope in [given, *(each for each in given.values() if isinstance(each, dict))]:
        if rope.get("rope_type") in ("dynamic", "longrope"):
            rope["rope_type"] = "default"
    return config


def _install(model: Any, label: str, attend: Attend | None) -> None:
    name = f"hpcddp_{zlib.crc32(label.encode()):x}"  # transformers would act on a word such as "flash"
    install_attention(model, name, partial(_attention, attend))


def _attention(
    attend: Attend | None,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    own: str,
    record_tables: RecordTables | None = None,
    **kwargs: Any,
) -> Any:
    """A call without `record_tables`, as when a subclass generates text, gets the model's `own` attention."""
    window = kwargs.get("sliding_window") or None
    if record_tables is not None and record_tables.chunks is not None and chunk_of(module):
        record_tables = record_tables.chunks
    if record_tables is None or attend is None:
        if record_tables is not None:
            attention_mask = mask_of(record_tables.positions, window).to(query)
        return stock_function(module, own)(module, query, key, value, attention_mask, **kwargs)
    lacking = [name for name, each in kwargs.items() if isinstance(each, Tensor) and name not in _ONLY_PASSING]
    if lacking or kwargs.get("dropout"):
        raise NoKernel(f"no kernel takes the {(lacking or ['dropout'])[0]} of a {type(module).__name__}", own)
    scale = kwargs.get("scaling") or query.shape[3] ** -0.5
    scoring = Scoring(scale, window, kwargs.get("softcap"), record_tables.longest)
    return attend(query, key, value, record_tables, scoring).contiguous(), None
