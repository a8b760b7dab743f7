"""How much of a model the replicas check compares, and why not the rest."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from hpcddp.errors import name_some
from hpcddp.launch.job import Job
from hpcddp.runs.coverage import Coverage
from hpcddp.tensors.placement import LocalTensor

_NOUNS = {"weights": "", "grads": "the gradient of ", "optimizer": "the optimizer state of ", "buffers": ""}
_NAMED = 3


def measure_coverage(
    job: Job, tensors: list[LocalTensor], known: Mapping[str, str], why_local: Callable[[LocalTensor], str]
) -> Coverage:
    """Every rank must call it. `known` has the reasons that the subject itself gives, by a tensor's key."""
    compared = total = 0
    reasons, takes_part = dict(known), False
    for local in tensors:
        shared = len(local.peers) > 1 and not local.local
        if not shared and local.key not in reasons:
            reasons[local.key] = why_local(local)
        if local.kind == "weights":
            takes_part |= shared
            if local.peers[0] == job.rank:
                elements = sum(math.prod(box.sizes) for box in local.boxes if box.first)
                compared, total = compared + shared * elements, total + elements
    left_out: dict[tuple[str, str], dict[str, None]] = {}
    for key, reason in reasons.items():
        kind, _, name = key.partition("/")
        name = name.rpartition(":")[0] if kind == "optimizer" else name
        if kind == "weights" or f"weights/{name}" not in reasons:  # or it goes without saying
            left_out.setdefault((_NOUNS[kind], reason), {})[name] = None
    reports: list[Any] = job.channel.gather((compared, total, takes_part, left_out))

    def add_up() -> Coverage:
        compared, total, ranks = (sum(report[column] for report in reports) for column in range(3))
        merged: dict[tuple[str, str], dict[str, None]] = {}
        for case, names in (item for report in reports for item in report[3].items()):
            merged.setdefault(case, {}).update(names)
        texts = [f"{noun}{name_some(list(names), _NAMED)}: {reason}" for (noun, reason), names in merged.items()]
        return Coverage(compared / total if total else None, ranks / job.size, not_compared=tuple(texts))

    return job.channel.on_root(add_up)
