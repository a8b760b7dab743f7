"""An engine's state as tensors and JSON, keyed by plain names so that any layout can load it."""

import json
import random
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcddp.checks.checker import buffer_digests
from hpcddp.errors import UsageError, name_some
from hpcddp.parallel.base import Strategy
from hpcddp.storage.dcp import Reader
from hpcddp.storage.manifest import Manifest
from hpcddp.tensors.nested import share
from hpcddp.tensors.placement import LocalTensor, group_settings

_SPLIT_BYTES = 1 << 22


def optimizer_scalars(strategy: Strategy) -> dict[str, dict[str, Any]]:
    """The optimizer state that is no tensor, from all ranks, on rank 0."""
    own = {
        name: scalars
        for name in strategy.parameters
        if (
            scalars := {
                key: each
                for key, each in (strategy.optimizer_state(name) or {}).items()
                if not isinstance(each, Tensor)
            }
        )
    }

    def check() -> None:
        try:
            json.dumps(own)
        except TypeError as error:
            raise UsageError(
                f"a checkpoint holds only tensors and JSON, and this optimizer's state does not fit ({error}); use "
                "--checkpoint-every off."
            ) from None

    strategy.channel.together(check)
    return {name: scalars for theirs in strategy.channel.gather(own) for name, scalars in theirs.items()}


def _layout(strategy: Strategy) -> list[object]:
    split = strategy.plan.split
    return [strategy.job.size, split.strategy, split.stages, strategy.backend.name]


def _generators(strategy: Strategy) -> dict[str, Tensor]:
    """The user's own random streams. The engine needs none: it seeds each step afresh."""
    numpy: Any = np.random.get_state()
    text = json.dumps([random.getstate(), [numpy[0], numpy[1].tolist(), *numpy[2:]]])
    states = {"torch": torch.get_rng_state(), "python": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}
    device = strategy.backend.rng_state()
    return states if device is None else {**states, "device": device}


def _set_generators(strategy: Strategy, states: dict[str, Tensor]) -> None:
    if "device" in states:
        strategy.backend.set_rng_state(states["device"])
    torch.set_rng_state(states["torch"])
    python, numpy = json.loads(states["python"].numpy().tobytes())
    random.setstate((python[0], tuple(python[1]), python[2]))
    np.random.set_state((numpy[0], np.array(numpy[1], np.uint32), numpy[2], numpy[3], numpy[4]))


def _own_share(piece: LocalTensor, rank: int, split: bool) -> LocalTensor | None:
    """Peers take turns at writing what they all hold, and with `split` each writes some rows of a large tensor."""
    turn = (piece.peers.index(rank) + zlib.crc32(piece.key.encode())) % len(piece.peers)
    rows = piece.sizes[0] if piece.sizes else 1
    parts = (
        min(len(piece.peers), rows, piece.tensor.numel() * piece.tensor.element_size() // _SPLIT_BYTES) if split else 1
    )
    if parts < 2 or not (piece.tensor.is_cpu or piece.tensor.is_cuda):  # elsewhere a slice is a compilation
        return piece if turn == 0 and (piece.shape is None or all(piece.sizes)) else None
    if turn >= parts:
        return None
    span, offset = share(rows, parts, turn), piece.offset or (0,) * len(piece.sizes)
    tensor = piece.tensor.detach()[span.start : span.stop]
    return replace(piece, tensor=tensor, shape=piece.whole_shape, offset=(offset[0] + span.start, *offset[1:]))


def capture(strategy: Strategy, split: bool) -> tuple[list[LocalTensor], Manifest]:
    """What this rank writes, and on rank 0 the JSON. Every rank must call it."""
    rank, channel = strategy.job.rank, strategy.channel
    pieces = [piece for piece in strategy.pieces(gradients=False) if piece.kind != "settings"]
    buffers = [piece for piece in pieces if piece.kind == "buffers"]
    digests = buffer_digests(buffers)
    first: dict[str, bytes] = {}
    for theirs in channel.allgather({each.name: digests[each.name] for each in buffers if each.peers[0] == rank}):
        first |= theirs
    own = [each for each in buffers if each.peers[0] == rank]
    own += [replace(each, kind=f"ranks/{rank}/buffers") for each in buffers if digests[each.name] != first[each.name]]
    # An optimizer's step counts are alike on all ranks that have the parameter, whichever part of it they hold.
    writers: dict[str, int] = {}
    counts = [
        each for each in pieces if each.kind == "optimizer" and each.shape is None and len(each.peers) < channel.size
    ]
    for other, keys in enumerate(
        channel.allgather([each.key for each in counts if each.peers[0] == rank and not each.tensor.dim()])
    ):
        writers |= dict.fromkeys(keys, other)
    for piece in pieces:
        if piece.key in writers:
            own += [piece] * (writers[piece.key] == rank)
        elif piece.kind != "buffers" and (part := _own_share(piece, rank, split)):
            own.append(part)
    own += [
        LocalTensor(f"ranks/{rank}/rng", name, state, strategy.alone) for name, state in _generators(strategy).items()
    ]
    channel.together(lambda: _refuse_odd_state(strategy, pieces))
    return own, {
        "step": strategy.steps,
        "seed": strategy.seed,
        "layout": _layout(strategy),
        "aliases": strategy.names.aliases,
        "transient_buffers": sorted(strategy.names.transient),
        "local_buffers": sorted(strategy.local_buffers),
        "optimizer": {
            "class": strategy.optimizer_class.__name__,
            "groups": group_settings(strategy.optimizer),
            "scalars": optimizer_scalars(strategy),
        },
    }


def _refuse_odd_state(strategy: Strategy, pieces: list[LocalTensor]) -> None:
    for piece in pieces:
        if piece.kind == "optimizer" and piece.shape is None and piece.tensor.dim():
            name = piece.name.rpartition(":")[0]
            if strategy.state_template(name).shape != strategy.names.shapes[name] or strategy.weights(name).shape:
                raise UsageError(
                    f"optimizer state {piece.name} is not shaped like its sharded parameter, so a checkpoint cannot "
                    "piece it together; use --strategy ddp, or --checkpoint-every off."
                )


def restore(strategy: Strategy, reader: Reader, manifest: Manifest, keep_lr: bool) -> None:
    """Every rank must call it, with a checkpoint that has been verified."""
    stored, saved = reader.tensors(), manifest["optimizer"]
    strategy.channel.together(lambda: _check_fit(strategy, stored, saved["class"]))
    for name in strategy.parameters:
        if (state := strategy.optimizer_state(name)) is not None:
            state.clear()
            state.update(saved["scalars"].get(name, {}))
    for key, (shape, dtype) in stored.items():
        name, _, field = key.removeprefix("optimizer/").rpartition(":")
        if (
            key.startswith("optimizer/")
            and name in strategy.parameters
            and (state := strategy.optimizer_state(name)) is not None
        ):
            template = strategy.state_template(name)
            if shape == strategy.names.shapes[name] and field != "step":
                state[field] = torch.zeros_like(template, dtype=dtype, requires_grad=False)
            else:  # torch keeps step counts on the host, unless the update is one kernel
                fused = any(group.get("fused") or group.get("capturable") for group in strategy.optimizer.param_groups)
                state[field] = torch.zeros(shape, dtype=dtype, device=template.device if shape or fused else "cpu")
    same_layout, mine = manifest["layout"] == _layout(strategy), f"ranks/{strategy.job.rank}"
    pieces = [piece for piece in strategy.pieces(gradients=False) if piece.kind != "settings"]
    for piece in pieces:
        if same_layout and f"{mine}/{piece.key}" in stored:
            piece.kind = f"{mine}/{piece.kind}"
    generators = {
        key.rpartition("/")[2]: torch.empty(shape, dtype=dtype)
        for key, (shape, dtype) in stored.items()
        if same_layout and key.startswith(f"{mine}/rng/")
    }
    with strategy.job.progress.long("reading a checkpoint"):
        reader.read_into(
            pieces + [LocalTensor(f"{mine}/rng", name, each, strategy.alone) for name, each in generators.items()]
        )
    if generators:
        _set_generators(strategy, generators)
    for group, settings in zip(strategy.optimizer.param_groups, saved["groups"]):
        for key, value in settings.items():
            if key in group and not isinstance(group[key], Tensor) and not (keep_lr and key == "lr"):
                group[key] = tuple(value) if isinstance(value, list) else value
    for parameter in strategy.parameters.values():
        parameter.grad = None
    strategy.weights_loaded()
    strategy.backend.end_step()
    strategy.steps, strategy.seed = manifest["step"], manifest["seed"]
    strategy.local_buffers.update(manifest["local_buffers"])


def _check_fit(strategy: Strategy, stored: dict[str, tuple[tuple[int, ...], torch.dtype]], optimizer: str) -> None:
    wanted = {f"weights/{name}": shape for name, shape in strategy.names.shapes.items()}
    wanted |= {piece.key: piece.whole_shape for piece in strategy.buffer_pieces()}
    wrong = [
        f"{key} is {stored[key][0] if key in stored else 'missing'} there and {shape} here"
        for key, shape in wanted.items()
        if stored.get(key, [None])[0] != shape
    ]
    wrong += [f"{key} is missing here" for key in stored if key.startswith("weights/") and key not in wanted]
    if wrong:
        raise UsageError(
            f"the checkpoint is of another model: {name_some(wrong, 3)}. Build the model that it was saved from."
        )
    if optimizer != strategy.optimizer_class.__name__:
        raise UsageError(
            f"the checkpoint holds the state of {optimizer}, and this run uses {strategy.optimizer_class.__name__}; "
            f"use {optimizer}."
        )
