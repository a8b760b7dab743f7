"""Which weights every rank can read from the files for itself."""

import zlib
from collections.abc import Mapping

import numpy as np

from hpcddp.launch.channel import Channel
from hpcddp.parallel.loading.deferral import Pending
from hpcddp.storage.safetensors import StoredWeight, read_slice
from hpcddp.tensors.host import as_array


def common_sources(channel: Channel, pending: Mapping[str, Pending]) -> dict[str, StoredWeight]:
    """The parameters that all ranks have unchanged from a file, as rank 0 does. Every rank must call it.

    Nodes may have copies of their own, so the first and last row of each tensor are compared too.
    """
    stored = {name: weight.stored for name, weight in pending.items() if weight.stored is not None}
    own = channel.together(lambda: {name: _describe(weight) for name, weight in stored.items()})
    first = channel.broadcast(own)
    if not first:
        return {}
    differing = channel.sum(np.array([own.get(name) != first[name] for name in first], np.int64))
    return {name: stored[name] for name, count in zip(first, differing) if not count}


def _describe(stored: StoredWeight) -> tuple[object, ...]:
    ends = [read_slice(stored, (end,) * (len(stored.shape) - 1)) for end in (slice(0, 1), slice(-1, None))]
    return stored.revision, stored.key, stored.dtype, [zlib.crc32(as_array(row).tobytes()) for row in ends]
