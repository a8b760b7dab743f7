"""Pipeline stages of a Hugging Face decoder or encoder, with no wrapper written for it.

Every stage runs the model's own forward(), which makes the masks and positions. Blocks before its own do nothing, its
first block is given what the stage before sent, and the call of the block after its last ends the pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpcddp.errors import UsageError
from hpcddp.parallel.blocks import count_parameters
from hpcddp.parallel.tensor.layers import change_hidden
from hpcddp.tensors.nested import call, tensors_in

_FIX = "Add a layers(model) method that lists the modules in the order that they run, or use --strategy fsdp alone."
_FROM_EVERY_BLOCK = ("output_hidden_states", "output_attentions", "output_router_logits")
# What Gemma passes beside the hidden states: the keyword of earlier blocks' keys and values, and the method that makes
# an input for each block from the tokens.
_SHARED_KEYS, _PER_LAYER = "shared_kv_states", "project_per_layer_inputs"


@dataclass(frozen=True)
class Decoder:
    """A model's modules, by the stage that they belong to."""

    embeddings: list[nn.Module]
    blocks: list[nn.Module]
    head: list[nn.Module]
    everywhere: list[nn.Module]  # without weights, such as the rotary embedding


def find_decoder(model: nn.Module) -> Decoder | None:
    """None unless it is a Hugging Face model, perhaps under PEFT, with one list of blocks."""
    config = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", True):
        return None
    lists = {path: module for path, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    path = max(lists, key=lambda key: count_parameters(lists[key]), default=None)
    if path is None:
        return None
    if asked := [name for name in _FROM_EVERY_BLOCK if getattr(config, name, False)]:
        raise UsageError(f"the model's config sets {asked[0]}, but no stage has every block's. {_FIX}")
    decoder, parent = Decoder([], list(lists[path]), [], []), model
    for step in path.split("."):
        for name, child in parent.named_children():
            if name == step:
                continue
            if not count_parameters(child):
                decoder.everywhere.append(child)
            elif _table_in(child) is not None or name.startswith("per_layer_"):
                decoder.embeddings.append(child)
            else:
                decoder.head.append(child)
        parent = parent.get_submodule(step)
    return decoder


def _table_in(module: nn.Module) -> nn.Embedding | None:
    return next((each for each in module.modules() if isinstance(each, nn.Embedding)), None)


class _StageDone(Exception):
    pass


class DecoderStage(nn.Module):
    """Its children are the modules that this rank holds."""

    def __init__(self, model: nn.Module, decoder: Decoder, own: range, name: str, carried: dict[str, Any]) -> None:
        """`own` are the numbers of its blocks, and `name` is what a refusal calls the model.

        `carried` is what the forward pass gathers from block to block.
        """
        super().__init__()
        self._name, self._carried = name, carried
        first, last = own.start == 0, own.stop == len(decoder.blocks)
        self.blocks = nn.ModuleList(decoder.blocks[own.start : own.stop])
        self.others = nn.ModuleList([*(decoder.embeddings if first else []), *(decoder.head if last else [])])
        self._model = (model,)  # in a tuple, or it would be a child
        self._call: dict[str, Any] = {"checked": first}
        self._order = list(range(own.stop))
        for number in self._order:
            decoder.blocks[number].register_forward_pre_hook(partial(self._note_call, number))
        if not first:
            for embedding in decoder.embeddings:
                if (table := _table_in(embedding)) is not None:
                    embedding.forward = partial(self._embed, table.embedding_dim, table.weight.dtype)
            for block in decoder.blocks[: own.start]:
                block.forward = self._skip
            self.blocks[0].register_forward_pre_hook(self._take, with_kwargs=True)
        if not last:
            decoder.blocks[own.stop].register_forward_pre_hook(self._give, with_kwargs=True, prepend=True)
        for owner in (module for module in model.modules() if hasattr(type(module), _PER_LAYER)):
            setattr(owner, _PER_LAYER, partial(self._per_layer_inputs, getattr(owner, _PER_LAYER), own))

    def _note_call(self, number: int, *_: Any) -> None:
        self._call["blocks"].append(number)

    def _embed(self, width: int, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
        """Not a number, so that it shows if anything but the skipped blocks uses it."""
        ids = next(tensors_in((args, kwargs)))
        self._call["skipped"] = torch.full((*ids.shape[:2], width), math.nan, dtype=dtype, device=ids.device)
        return self._call["skipped"]

    def _skip(self, *_: Any, **__: Any) -> Any:
        return self._call["skipped"]

    def _take(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        received = self._call["received"]
        self._carried.update(received.get("carried", {}))
        if _SHARED_KEYS in received:
            kwargs[_SHARED_KEYS].update(received[_SHARED_KEYS])
        return change_hidden(lambda _: received["hidden"], args, kwargs)

    def _per_layer_inputs(self, make: Callable[..., Tensor], own: range, *args: Any, **kwargs: Any) -> Tensor:
        """The first stage makes them, and each stage passes on those of the blocks after its own."""
        if own.start == 0:
            inputs = make(*args, **kwargs)
        else:
            inputs = nn.functional.pad(self._call["received"][_PER_LAYER], (0, 0, own.start, 0))
        self._call["beside"][_PER_LAYER] = inputs[:, :, own.stop :]
        return inputs

    def _give(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        if kwargs.get(_SHARED_KEYS):
            self._call["beside"][_SHARED_KEYS] = dict(kwargs[_SHARED_KEYS])
        if self._carried:
            self._call["beside"]["carried"] = dict(self._carried)
        raise _StageDone({"hidden": args[0] if args else kwargs["hidden_states"], **self._call["beside"]})

    def forward(self, inputs: Any, received: dict[str, Any] | None) -> Any:
        self._call |= {"received": received, "blocks": [], "beside": {}}
        checked, self._call["checked"] = self._call["checked"], True
        try:
            output = call(self._model[0], inputs)
        except _StageDone as done:
            output = done.args[0]
        except (KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
            if checked:
                raise
            raise self._refusal(f"{type(error).__name__}: {error}") from error
        finally:
            self._call["received"] = self._call["beside"] = None
        if self._call["blocks"] != self._order:
            raise self._refusal("it does not call each block once and in order")
        if not checked and received is not None and received["hidden"].isfinite().all() and _has_nan(output):
            raise self._refusal("a later block or the head uses an earlier one's output")
        return output

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"{self._name} does more than pass its hidden states from block to block ({reason}). {_FIX}")


def _has_nan(output: Any) -> bool:
    first = next(tensors_in(output))
    return bool(vars(first).get("part", first).isnan().any())  # split logits are not gathered for this
