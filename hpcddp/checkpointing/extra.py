"""The user's own JSON in a checkpoint, which may be one rank's or each rank's."""

import json
from typing import Any

from hpcddp.errors import UsageError
from hpcddp.launch.channel import Channel
from hpcddp.launch.logs import log
from hpcddp.storage.manifest import Manifest


def gather_extra(channel: Channel, extra: dict[str, Any] | None, data_rank: int) -> Manifest:
    """The manifest's entries for every rank's `extra`, on rank 0. Every rank must call it."""
    text = channel.together(lambda: _to_json(extra or {}))
    everyone = channel.gather((data_rank, text))
    # Where only rank 0 passes one, it is meant for all.
    if all(json.loads(theirs) in (json.loads(text), {}) for _, theirs in everyone[1:] if theirs != text):
        return {}
    return {"extra_by_rank": [{"data_rank": place, "extra": json.loads(theirs)} for place, theirs in everyone]}


def own_extra(channel: Channel, manifest: Manifest, data_rank: int) -> dict[str, Any]:
    """What this rank saved, where the layout is still the same, and otherwise rank 0's. Every rank must call it."""
    saved = manifest.get("extra_by_rank")
    if saved is None:
        return dict(manifest["extra"])
    before, now = [entry["data_rank"] for entry in saved], channel.allgather(data_rank)
    if before == now:
        return dict(saved[channel.rank]["extra"])
    log.warning(
        f"each of {len(before)} ranks saved its own `extra`, and the layout has changed, so every rank gets rank 0's. "
        "If it is a position in a rank's data, resume on the earlier layout; all are in manifest.json, under "
        "extra_by_rank."
    )
    return dict(manifest["extra"])


def _to_json(extra: dict[str, Any]) -> str:
    try:
        _refuse_other_keys(extra)
        return json.dumps(extra)
    except TypeError as error:
        raise UsageError(f"`extra` must be JSON ({error}); turn tensors and such dicts into lists.") from None


def _refuse_other_keys(value: object) -> None:
    """JSON would hand them back as strings, and a scheduler would silently miss its milestones."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} is no string")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _refuse_other_keys(item)
