"""How a row's records are kept from attending to each other without a kernel: masks, or a call for each record.

A call for each record computes nothing for a pair of tokens from different records, and needs no mask of the row's
size. Masks keep all shapes fixed, and serve every family and kind of attention.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hpcddp.backends.attention import first_keys, hidden_keys
from hpcddp.workloads.llm.shared_prompts import taking_shared_prompts

BY_RECORD = "hpcddp_by_record"  # the names under which transformers knows the functions below
AS_ONE_ROW = "hpcddp_as_one_row"
_BLOCKED = -1e30  # finite in bfloat16 too


@dataclass(frozen=True)
class RecordMasks:
    """Makes a model's masks from the positions of its tokens, on their device.

    Given positions alone, most families find the records themselves, but they read a tensor's value to do so. That
    stalls an accelerator, and makes XLA's graph depend on the data.
    """

    windows: dict[str, int | None]
    """How far back each type of layer sees; None for no limit. It is empty for a model that makes its own masks."""

    @classmethod
    def of(cls, config: Any, context: int) -> "RecordMasks":
        """The masks for a model's types of layer. A window as long as the row limits nothing."""
        text = config.get_text_config()
        window = getattr(text, "sliding_window", None)
        if not window or window >= context:
            window = None
        types = getattr(text, "layer_types", None) or ["sliding_attention"]
        return cls({name: window if name == "sliding_attention" else None for name in sorted(set(types))})

    def added_to(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of a row or of a batch, with masks. Those that have some, or no positions, stay as they are."""
        if "attention_mask" in inputs or "position_ids" not in inputs or not self.windows:
            return dict(inputs)
        masks = {window: mask_of(inputs["position_ids"], window) for window in set(self.windows.values())}
        by_type = {name: masks[window] for name, window in self.windows.items()}
        return {**inputs, "attention_mask": by_type if len(masks) > 1 else masks.popitem()[1]}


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

    def added_to(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of that row for a model that `use_attention` has prepared."""
        return without_mask(inputs) | {"record_lengths": self}


def without_mask(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """transformers builds a mask of its own unless it is given one of four dimensions, so this adds an empty one."""
    return {**inputs, "attention_mask": torch.empty(0, 0, 0, 0, device=inputs["input_ids"].device)}


def attention_of(model: Any) -> str:
    """The name of the function by which a model attends, which transformers gives in no public way."""
    return str(model.config._attn_implementation)  # noqa: SLF001


def use_attention(model: Any, name: str) -> None:
    """Has one model attend by `BY_RECORD` or `AS_ONE_ROW`. A call without `record_lengths` gets transformers' SDPA."""
    import transformers

    transformers.AttentionInterface.register(
        name, taking_shared_prompts({BY_RECORD: _by_record, AS_ONE_ROW: _as_one_row}[name])
    )
    transformers.AttentionMaskInterface.register(name, transformers.AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(name)


@torch.compiler.disable  # or each batch's lengths would be compiled anew
def _by_record(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    record_lengths: RecordLengths | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if record_lengths is None:
        return _sdpa(module, query, key, value, attention_mask, **kwargs), None
    window, outputs, kwargs["is_causal"] = kwargs.get("sliding_window"), [], True
    for queries, keys, values in zip(*(each.split(list(record_lengths.lengths), 2) for each in (query, key, value))):
        band, length = None, queries.shape[2]
        if window and window < length:
            band = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)[None, None]
        outputs.append(_sdpa(module, queries, keys, values, band, **kwargs))
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0], None


def _as_one_row(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    record_lengths: RecordLengths | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """What the reference check compares `_by_record` with: one call, under a mask."""
    if record_lengths is not None:
        positions = torch.cat([torch.arange(length) for length in record_lengths.lengths])
        attention_mask = mask_of(positions[None], kwargs.get("sliding_window") or None).to(query)
    return _sdpa(module, query, key, value, attention_mask, **kwargs), None


def _sdpa(*args: Any, **kwargs: Any) -> Tensor:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    output: Tensor = sdpa_attention_forward(*args, **kwargs)[0]
    return output
