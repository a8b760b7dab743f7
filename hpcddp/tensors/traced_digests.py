"""Digests that an XLA device computes, in the plain float arithmetic that Neuron has.

Each value is cut into its exponent and the two halves of its mantissa. These are small whole numbers, whose weighted
sums modulo a prime are exact in any order. The weights follow the position, so values that change places are seen too.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hpcddp.launch.logs import log

_PRIME = 4093
_WEIGHT_LIMIT = 2039  # times a number below 2^13, such a weight is exact in float32
_TERMS = 1024  # and so is the sum of this many remainders
_RUN_ELEMENTS = 1 << 24


def traced_digest(tensor: Tensor) -> Tensor:
    """Three numbers that change with any one bit of a float32 above 2^-100, and are NaN unless all are finite."""
    values = tensor.reshape(-1).float()
    exponent = values.abs().clamp(min=2.0**-100).log2().floor()
    scaled = values * torch.pow(2.0, 11 - exponent)
    high = scaled.floor()
    numbers = torch.stack([exponent, high, ((scaled - high) * 2.0**13).floor()])
    places, level = torch.arange(1, _TERMS + 1, dtype=torch.float32, device=values.device), 0
    while numbers.shape[1] > 1:
        level += 1
        weights = (places * places * level).remainder(_WEIGHT_LIMIT)
        rows = F.pad(numbers, (0, -numbers.shape[1] % _TERMS)).reshape(3, -1, _TERMS)
        numbers = (rows * weights).remainder(_PRIME).sum(2).remainder(_PRIME)
    return numbers.sum(1)


def _runs(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Neighbours end to end, so that the graph grows with the bytes and not with the number of tensors."""
    run: list[Tensor] = []
    size = 0
    for number, tensor in enumerate(tensors, 1):
        run.append(tensor.detach().reshape(-1).float())
        size += tensor.numel()
        if size >= _RUN_ELEMENTS or number == len(tensors):
            yield torch.cat(run)
            run, size = [], 0


def joint_digests(*groups: Sequence[Tensor]) -> list[np.ndarray]:
    """A few numbers for each group of tensors, from one execution and one transfer."""
    digests = [[traced_digest(run) for run in _runs(group)] for group in groups]
    rows = torch.stack([digest for group in digests for digest in group]).cpu().numpy()
    return np.split(rows, np.cumsum([len(group) for group in digests[:-1]], dtype=int))


def sees_planted_changes(device: torch.device) -> bool:
    """Whether this device's arithmetic shows a flip of each bit, a NaN and an infinity."""
    clean = torch.linspace(0.001, 0.002, 3 * _TERMS).numpy()
    samples = np.tile(clean, (35, 1))
    for bit in range(32):
        samples.view(np.uint32)[bit, 89 * bit] ^= np.uint32(1 << bit)
    samples[33, 5], samples[34, -5] = np.nan, -np.inf
    found = [joint_digests([torch.from_numpy(sample).to(device)])[0] for sample in samples]
    finite = [bool(np.isfinite(each).all()) for each in found]
    return finite == [True] * 33 + [False] * 2 and not any(np.array_equal(each, found[32]) for each in found[:32])


@cache
def traces_digests(device: torch.device) -> bool:
    """Whether checks leave their tensors on this device. Some of Neuron's operations drop a NaN, so it is tried."""
    if device.type != "xla":
        return False
    works = sees_planted_changes(device)
    if not works:
        log.warning("the device's own digests miss planted changes, so each check copies its tensors to the host.")
    return works
