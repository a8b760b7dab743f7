"""How a row's records are kept from attending to each other without a kernel: masks, or a call for each record.

A call for each record computes nothing for a pair of tokens from different records, and needs no mask of the row's
size. Masks keep all shapes fixed, and serve every family and kind of attention.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hpcddp.backends.attention import first_keys, hidden_keys
from hpcddp.workloads.llm.shared_prompts import taking_shared_prompts
from hpcddp.workloads.llm.stock import quietly

BY_RECORD = "hpcddp_by_record"  # the names under which transformers knows the functions below
AS_ONE_ROW = "hpcddp_as_one_row"
_CHUNKED = "chunked_attention"
_BLOCKED = -1e30  # finite in bfloat16 too


@dataclass(frozen=True)
class RecordMasks:
    """Makes a model's masks from the positions of its tokens, on their device.

    Given positions alone, most families find the records themselves, but they read a tensor's value to do so. That
    stalls an accelerator, and makes XLA's graph depend on the data.
    """

    windows: dict[str, int | None]
    """How far back each type of layer sees; None for no limit. It is empty for a model that makes its own masks."""
    chunk: int | None = None
    """The tokens of each chunk of a record, if some layers attend only within those."""

    @classmethod
    def of(cls, config: Any, context: int) -> "RecordMasks":
        """The masks for a model's types of layer. A window as long as the row limits nothing."""
        text = config.get_text_config()
        window = getattr(text, "sliding_window", None)
        if not window or window >= context:
            window = None
        types = getattr(text, "layer_types", None) or ["sliding_attention"]
        chunk = text.attention_chunk_size if _CHUNKED in types and text.attention_chunk_size < context else None
        return cls({name: window if name == "sliding_attention" else None for name in sorted(set(types))}, chunk)

    def added_to(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of a row or of a batch, with masks. Those that have some, or no positions, stay as they are."""
        if "attention_mask" in inputs or "position_ids" not in inputs or not self.windows:
            return dict(inputs)
        masks = {window: mask_of(inputs["position_ids"], window) for window in set(self.windows.values())}
        by_type = {name: masks[window] for name, window in self.windows.items()}
        if self.chunk:
            by_type[_CHUNKED] = mask_of(inputs["position_ids"] % self.chunk, None)
        return {**inputs, "attention_mask": by_type if self.chunk or len(masks) > 1 else masks.popitem()[1]}


def chunk_of(module: Any) -> int | None:
    """The tokens of a chunk, if this layer attends within chunks. To it, each is then a record of its own."""
    types = getattr(getattr(module, "config", None), "layer_types", None) or ()
    return module.config.attention_chunk_size if _CHUNKED in types and types[module.layer_idx] == _CHUNKED else None


def mask_of(positions: Tensor, window: int | None) -> Tensor:
    """The mask under which a token sees those before it in its record, up to the window."""
    return as_added_mask(hidden_keys(first_keys(positions, window)))


def as_added_mask(hidden: Tensor) -> Tensor:
    """Hides these keys by a mask that is added to the scores, a form that both eager attention and SDPA take."""
    return torch.zeros(hidden.shape, device=hidden.device).masked_fill_(hidden, _BLOCKED).unsqueeze(-3)


@dataclass(frozen=True)
class RecordLengths:
    """The lengths of the records that make up a row. They stay on the host, so reading them waits for no device."""

    lengths: tuple[int, ...]
    strip: int = 512  # the most queries of a call that needs a mask

    def added_to(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of that row for a model that `use_attention` has prepared."""
        return without_mask(inputs) | {"record_lengths": self}

    def seen_by(self, module: nn.Module) -> list[int]:
        """The lengths of the parts of the row within which this layer attends."""
        chunk = chunk_of(module) or max(self.lengths)
        return [min(chunk, length - start) for length in self.lengths for start in range(0, length, chunk)]


def without_mask(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """transformers builds a mask of its own unless it is given one of four dimensions, so this adds an empty one."""
    return {**inputs, "attention_mask": torch.empty(0, 0, 0, 0, device=inputs["input_ids"].device)}


def attention_of(model: Any) -> str:
    """The name of the function by which a model attends, which transformers gives in no public way."""
    return str(model.config._attn_implementation)  # noqa: SLF001


def use_attention(model: Any, name: str) -> None:
    """Has one model attend by `BY_RECORD` or `AS_ONE_ROW`. A call without `record_lengths` gets its own attention."""
    install_attention(model, name, {BY_RECORD: _by_record, AS_ONE_ROW: _as_one_row}[name])


def install_attention(model: Any, name: str, function: Callable[..., Any]) -> None:
    """Has one model attend by this function, whose keyword `own` says if that is otherwise by "sdpa" or "eager"."""
    import transformers

    own = "eager" if attention_of(model).endswith("eager") else "sdpa"
    transformers.AttentionInterface.register(f"{name}_or_{own}", taking_shared_prompts(partial(function, own=own)))
    transformers.AttentionMaskInterface.register(f"{name}_or_{own}", transformers.AttentionMaskInterface()[own])
    with quietly():  # or it would warn that it finds no tower to set this for
        model.set_attn_implementation(f"{name}_or_{own}")


def stock_function(module: nn.Module, own: str) -> Any:
    """transformers has one function for SDPA, and an eager one in each family's file."""
    from transformers import AttentionInterface

    return AttentionInterface()[own] if own == "sdpa" else sys.modules[type(module).__module__].eager_attention_forward


@torch.compiler.disable  # or each batch's lengths would be compiled anew
def _by_record(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    own: str,
    record_lengths: RecordLengths | None = None,
    **kwargs: Any,
) -> Any:
    if record_lengths is None:
        return stock_function(module, own)(module, query, key, value, attention_mask, **kwargs)
    attend = partial(stock_function(module, own), module, **kwargs | {"is_causal": True})
    window, outputs = kwargs.get("sliding_window") or None, []
    for record in zip(*(each.split(record_lengths.seen_by(module), 2) for each in (query, key, value))):
        length = record[0].shape[2]
        if own == "sdpa" and length <= (window or length):
            outputs.append(attend(*record, None)[0])
        else:
            outputs += _in_strips(partial(_under_band, attend, window), record, window, record_lengths.strip)
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0], None


def _in_strips(attend: Callable[..., Tensor], record: Any, window: int | None, strip: int) -> list[Tensor]:
    """A record's attention, for a strip of its queries at a time.

    Backward computes each strip again, so that neither masks nor scores add up to the square of the record's length.
    """
    query, key, value = record
    if query.shape[2] <= strip:
        return [attend(query, key, value)]
    outputs = []
    for number, queries in enumerate(query.split(strip, 2)):
        seen = slice(max(0, number * strip - window + 1) if window else 0, (number + 1) * strip)
        outputs.append(checkpoint(attend, queries, key[:, :, seen], value[:, :, seen], use_reentrant=False))
    return outputs


def _under_band(attend: Callable[..., Any], window: int | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The queries are those of the last keys, and each sees the keys up to its own, within the window."""
    keys = torch.arange(key.shape[2], device=key.device)
    own = keys[-query.shape[2] :, None]
    hidden = (keys > own) | (keys <= own - (window or len(keys)))
    output: Tensor = attend(query, key, value, as_added_mask(hidden[None]).to(query.dtype))[0]
    return output


def _as_one_row(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    own: str,
    record_lengths: RecordLengths | None = None,
    **kwargs: Any,
) -> Any:
    """What the reference check compares `_by_record` with: one call, under a mask."""
    if record_lengths is not None:
        positions = torch.cat([torch.arange(length) for length in record_lengths.seen_by(module)])
        attention_mask = mask_of(positions[None], kwargs.get("sliding_window") or None).to(query)
    return stock_function(module, own)(module, query, key, value, attention_mask, **kwargs)[0], None
