"""What a model's state_dict() holds beside its parameters and buffers, as get_extra_state() and hooks add it."""

import warnings
from typing import Any

from hpcddp.compat import plain_name
from hpcddp.parallel.model import ParallelModel
from hpcddp.tensors.layout import Layout
from hpcddp.tensors.objects import to_bytes
from hpcddp.tensors.placement import LocalTensor


def _entries(model: ParallelModel) -> dict[str, Any]:
    module, index = model.module, model.index
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    known = {name for name, _ in tensors}.union(*index.keys.values())
    return {key: value for key, value in module.state_dict().items() if key not in known}


def extra_state(model: ParallelModel) -> list[LocalTensor]:
    """The entries of the modules that this rank runs, as bytes."""
    found = []
    for key, value in _entries(model).items():
        holders = model.holders_of(plain_name(key))
        if model.mesh.rank in holders:
            stored = to_bytes(value, f"the model's state {key}")
            found.append(LocalTensor("extra_state", plain_name(key, keep="_orig_mod."), stored, Layout(holders), True))
    return found


def load_extra_state(model: ParallelModel, entries: dict[str, Any]) -> None:
    """Through the model's own load_state_dict(), in which every tensor is copied onto itself."""
    state = model.module.state_dict()
    keys = {plain_name(key, keep="_orig_mod."): key for key in state}
    state.update({keys.get(key, key): value for key, value in entries.items()})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*to a meta parameter")
        model.module.load_state_dict(state, strict=False)
