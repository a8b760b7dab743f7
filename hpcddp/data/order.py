"""The sample stream: one shuffled pass over the data after another, cut into global batches.

A position's sample depends only on the seed and the number of samples. The shuffle is computed and not stored, so
any step can start at once on data of any size, and it uses no library's generator, so no upgrade changes it.
"""

import numpy as np

_ROUNDS = 6


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def samples_at(positions: np.ndarray, seed: int, size: int) -> np.ndarray:
    """The data set's index at each position of the stream."""
    epochs, indices = np.divmod(positions.astype(np.uint64).ravel(), np.uint64(size))
    keys = _mix(_mix(np.array([seed], np.uint64)) ^ epochs)
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    # A Feistel network permutes a range whose length is a power of four. Applying it again to whatever lands outside
    # the data set leaves a permutation of the data set.
    pending = np.arange(len(indices))
    while len(pending):
        left, right, key = indices[pending] >> half, indices[pending] & mask, keys[pending]
        for _ in range(_ROUNDS):
            key = _mix(key)
            left, right = right, left ^ (_mix(right ^ key) & mask)
        indices[pending] = (left << half) | right
        pending = pending[indices[pending] >= size]
    return indices.astype(np.int64).reshape(positions.shape)
