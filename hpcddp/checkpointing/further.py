"""Saving and loading `engine.further_state`. Ranks whose values are equal share one copy."""

from collections.abc import Collection
from functools import partial
from typing import Any

from hpcddp.engine.engine import Engine
from hpcddp.engine.further_state import SavedValues
from hpcddp.errors import UsageError, name_some
from hpcddp.storage.dcp import Reader
from hpcddp.storage.manifest import Manifest
from hpcddp.tensors.digests import digests_of
from hpcddp.tensors.layout import Layout
from hpcddp.tensors.objects import from_bytes, to_bytes
from hpcddp.tensors.placement import LocalTensor


def further_tensors(engine: Engine) -> list[LocalTensor]:
    """Those that have a layout."""
    return [piece for state in engine.further_state.values() for piece in state.tensors()]


def capture_values(engine: Engine) -> tuple[list[LocalTensor], Manifest]:
    """What this rank writes, and the manifest's entries. Every rank must call it."""
    if not engine.further_state:
        return [], {}
    model, mesh = engine.parallel, engine.parallel.mesh
    values = model.channel.together(
        lambda: {name: to_bytes(state.value(), f"the {name}'s state") for name, state in engine.further_state.items()}
    )
    everyone = model.channel.allgather(dict(zip(values, digests_of(list(values.values())))))
    own, writers = [], {}
    for name, value in values.items():
        first: dict[bytes, int] = {}
        writers[name] = [first.setdefault(digests[name], rank) for rank, digests in enumerate(everyone)]
        if writers[name][mesh.rank] == mesh.rank:
            own.append(LocalTensor("further", f"{name}/{mesh.rank}", value, Layout(model.alone)))
    return own, {"further": writers, "data_ranks": [mesh.at(rank).data_rank for rank in range(mesh.size)]}


def restore_further(
    engine: Engine, reader: Reader, stored: Collection[str], manifest: Manifest, same_layout: bool
) -> None:
    """Every rank must call it."""

    def read(name: str, rank: int) -> Any:
        return from_bytes(reader.read(f"further/{name}/{manifest['further'][name][rank]}"), f"the {name}'s state")

    def restore(name: str) -> None:
        state, writers = engine.further_state[name], manifest.get("further", {}).get(name)
        if writers is None:
            state.restore(None)
            return
        if missing := [piece.key for piece in state.tensors() if piece.key not in stored]:
            raise UsageError(f"the checkpoint lacks {name_some(missing, 3)}; build the run that it was saved from.")
        with engine.parallel.job.progress.long("reading a checkpoint"):
            reader.read_into(state.tensors())
        state.restore(SavedValues(partial(read, name), writers, manifest["data_ranks"], same_layout))

    for name in engine.further_state:
        engine.parallel.channel.together(partial(restore, name))
