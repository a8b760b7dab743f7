"""Digests of the tokens and targets of an `llm` run's rows, by which a resume knows that they are the same.

Checkpoints hold such digests, so the rows are laid out here and not by the workload, whose samples may change form.
"""

import json
from collections.abc import Iterable, Mapping
from importlib import metadata
from typing import Any

import numpy as np

from hpcddp import __version__
from hpcddp.data.packing import Rows
from hpcddp.data.sample_digests import sample_digest

_LONGEST_MASKED_ROW = 16_384  # a longer row's mask takes over a gigabyte, so no run had them


def tokenized_by() -> dict[str, str]:
    """The versions of the packages that decide how records become tokens."""
    return {"hpcddp": __version__} | {name: metadata.version(name) for name in ("transformers", "tokenizers")}


def token_prints(workload: Any, indices: Iterable[int], form: str = "tokens") -> dict[str, str]:
    """The digests of these training rows. `form` is one of those that `prints_like` tries."""
    rows = workload.rows[0]
    return {str(index): _digest(rows, index, workload, form) for index in indices if index < len(rows)}


def prints_like(workload: Any, saved: Mapping[str, str]) -> dict[str, str]:
    """The digests of the same rows now. Release 0.1.0 also digested a row's positions or masks, and does not say so."""
    forms = ["tokens", "positions", *(["masks"] if workload.row_length <= _LONGEST_MASKED_ROW else [])]
    for form in forms:
        prints = token_prints(workload, map(int, saved), form)
        if prints.items() & saved.items():
            break
    return prints


def _digest(rows: Rows, index: int, workload: Any, form: str) -> str:
    row, positions = np.zeros((2, workload.row_length), np.int64)
    targets, start = np.full_like(row, -100), 0
    for tokens, trained in rows.records(index):
        stop = start + len(tokens)
        row[start:stop], positions[start:stop] = tokens, np.arange(len(tokens))
        targets[start : stop - 1] = np.where(trained[1:], row[start + 1 : stop], -100)
        start = stop
    masks = _masks(positions, workload.config.get_text_config()) if form == "masks" else []
    if workload.objective == "classify":
        targets = np.frombuffer(json.dumps(list(map(rows.store.label, rows.sequences(index)))).encode(), np.uint8)
    return sample_digest([*masks, row, *([] if form == "tokens" else [positions]), targets])


def _masks(positions: np.ndarray, config: Any) -> list[np.ndarray]:
    """A row's additive masks: one for all layers, or one for each type of layer where their windows differ."""
    index = np.arange(len(positions))
    window = min(getattr(config, "sliding_window", None) or len(index), len(index))
    types = sorted(set(getattr(config, "layer_types", None) or ["sliding_attention"]))
    windows = [window if name == "sliding_attention" else len(index) for name in types]
    earliest = [index - np.minimum(positions, each - 1) for each in (windows if len(set(windows)) > 1 else windows[:1])]
    visible = [(index >= each[:, None]) & (index <= index[:, None]) for each in earliest]
    return [np.where(each, np.float32(0), np.float32(-1e30)) for each in visible]
