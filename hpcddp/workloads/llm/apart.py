"""What some families need, beside masks, for the records of one row to stay apart."""

from typing import Any

from torch import nn

from hpcddp.workloads.llm.chunks import count_by_record, counts_along_rows
from hpcddp.workloads.llm.recurrent import carries_state, recurrent_layers, separate_records


def keep_records_apart(model: Any) -> Any:
    """Changes a model in place, once it has its adapters. A row of one record gives what it did before."""
    for body in _bodies(model):
        separate_records(body)
        count_by_record(body)
    return model


def why_records_mix(model: nn.Module, context: int, any_shape: bool) -> str | None:
    """Why this model cannot take packed rows on this device, though its family's trial has passed."""
    for body in _bodies(model):
        if recurrent_layers(body) and not any_shape:
            return "its recurrent layers take each record by itself, and this device compiles a program for each shape"
        if carries_state(body):
            return "the recurrent layers that model() has built carry information from one record to the next"
        if any(map(counts_along_rows, body.modules())) and context >= body.config.floor_scale:
            return "the attention that model() has built depends on where in the row a record lies"
    return None


def _bodies(model: nn.Module) -> list[Any]:
    """The models of transformers in it that have a list of blocks."""
    from transformers import PreTrainedModel

    stock = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return [body for body in stock if any(isinstance(child, nn.ModuleList) for child in body.children())]
