"""A tensor's digest, and whether it is finite."""

import ctypes
import math
from collections import defaultdict
from functools import cache

import numpy as np
import torch
import xxhash
from torch import Tensor

from hpcddp.tensors.host import as_array, dtype_name, from_array, is_plain_memory, to_host

_SMALL_BYTES = 1 << 17
_BLOCK_BYTES = 1 << 21
_ROW = 1 << 12
_ROWS_AT_ONCE = 1 << 9  # 8 MiB of input, whose products stay in a GPU's L2 cache


def host_digest(tensor: Tensor) -> bytes:
    """XXH3-128 of the values in row-major order."""
    return xxhash.xxh3_128_digest(as_array(to_host(tensor)).reshape(-1).view(np.uint8))  # type: ignore[arg-type]


def _odd_numbers(count: int, salt: int, device: torch.device) -> Tensor:
    """SplitMix64's outputs, made odd."""
    x = (np.arange(1, count + 1, dtype=np.uint64) + np.uint64(salt << 40)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(((x ^ (x >> np.uint64(31))) | np.uint64(1)).view(np.int64)).to(device)


@cache
def _weights(count: int, salt: int, device: torch.device) -> Tensor:
    return _odd_numbers(count, salt, device)


def fingerprint(tensor: Tensor) -> Tensor:
    """A 64-bit digest computed where the tensor is, so that a check copies no model to the host.

    It is the sum, modulo 2^64, of each 32-bit word times an odd pseudo-random number for its position. An odd factor
    loses no bits, so any change within one word changes the sum; moved words and several flips cancel with a chance
    of about 2^-32 at worst.
    """
    flat = (tensor.to_dense() if tensor.is_sparse else tensor).detach().resolve_conj().contiguous().view(-1)
    if not flat.numel():
        return torch.zeros((), dtype=torch.int64, device=flat.device)
    words = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    columns, whole = _weights(_ROW, 0, flat.device), len(words) // _ROW * _ROW
    sums = [(block * columns).sum(1) for block in words[:whole].view(-1, _ROW).split(_ROWS_AT_ONCE) if whole]
    sums.append((words[whole:] * columns[: len(words) - whole]).sum(0, keepdim=True))
    rows = torch.cat(sums)
    return (rows * _weights(1 << len(rows).bit_length(), 1, flat.device)[: len(rows)]).sum()


def digests_of(tensors: list[Tensor]) -> list[bytes]:
    """Neuron has no exact 64-bit integers, so only CUDA tensors are digested on their device."""
    on_gpu = [fingerprint(tensor).to(tensor.device) for tensor in tensors if tensor.is_cuda]
    prints = iter(torch.stack([each.to(on_gpu[0].device) for each in on_gpu]).cpu().numpy() if on_gpu else ())
    return [xxhash.xxh3_128_digest(next(prints).tobytes()) if each.is_cuda else host_digest(each) for each in tensors]


def _scannable(tensor: Tensor) -> Tensor:
    # Neuron's reductions may drop a NaN, so its tensors are read on the host.
    tensor = tensor.detach() if tensor.is_cuda or tensor.is_cpu else to_host(tensor)
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.element_size() == 1 else tensor


def is_finite(tensor: Tensor, allow_infinity: bool = False) -> bool:
    """Whether it has no NaN and, unless that is allowed, no infinity."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    tensor = _scannable(tensor)
    # A sum is the fastest pass, and is finite only if every term is. The converse fails when it overflows.
    return math.isfinite(tensor.sum().item()) or not (tensor.isnan() if allow_infinity else ~tensor.isfinite()).any()


class DigestPass:
    """One pass over the tensors that a rank shares with its peers, for their joint digest and for NaN.

    Peers that agree hold the same bits, so they take turns to look for NaN in what they have just read into cache.
    """

    def __init__(self, place: int, peers: int) -> None:
        self._place, self._peers = place, peers
        self._keys: list[str] = []
        self._digests: list[bytes] = []
        self._gpu_sums: list[Tensor] = []
        self._blocks, self._total = 0, 0.0
        self._pools: defaultdict[torch.dtype, bytearray] = defaultdict(bytearray)
        self._on_gpu: list[Tensor] = []

    def add(self, key: str, tensor: Tensor, shared: bool) -> int:
        """Returns the tensor's size in bytes."""
        if shared:
            self._keys.append(key)
        if tensor.is_cuda:
            self._on_gpu += [tensor] * shared
            if tensor.is_floating_point() or tensor.is_complex():
                self._gpu_sums.append(_scannable(tensor).sum())
            return tensor.numel() * tensor.element_size()
        if not is_plain_memory(tensor):
            tensor = to_host(tensor)
            if not is_plain_memory(tensor):  # a subclass
                tensor = from_array(as_array(tensor), dtype_name(tensor.dtype))
        dtype, size = tensor.dtype, tensor.nbytes
        floating = dtype.is_floating_point or dtype.is_complex
        if size <= _SMALL_BYTES:
            # A call into torch costs more than copying so small a tensor, so many are scanned as one.
            raw = ctypes.string_at(tensor.data_ptr(), size)
            if shared:
                self._digests.append(xxhash.xxh3_128_digest(raw))
            # By pairs, so that one peer does not get all the weights and another all the biases.
            if floating and size and (not shared or len(self._keys) // 2 % self._peers == self._place):
                self._pools[dtype] += raw
                if len(self._pools[dtype]) > _SMALL_BYTES:
                    self._scan(self._pools.pop(dtype), dtype)
            return size
        for at in range(0, size, _BLOCK_BYTES):
            block = (ctypes.c_char * min(_BLOCK_BYTES, size - at)).from_address(tensor.data_ptr() + at)
            if shared:
                self._digests.append(xxhash.xxh3_128_digest(block))
                self._blocks += 1
            if floating and (not shared or self._blocks % self._peers == self._place):
                self._scan(block, dtype)
        return size

    def _scan(self, memory: object, dtype: torch.dtype) -> None:
        self._total += _scannable(torch.frombuffer(memory, dtype=dtype)).sum().item()

    def finish(self) -> tuple[int, bool]:
        """The digest, and whether all is surely finite; if not, `is_finite` must have a closer look."""
        for dtype, pool in self._pools.items():
            self._scan(pool, dtype)
        parts = ["\0".join(self._keys).encode(), *self._digests, *digests_of(self._on_gpu)]
        total = self._total
        if sums := self._gpu_sums:  # one wait for the device
            total += torch.stack([each.double().to(sums[0].device) for each in sums]).sum().item()
        return xxhash.xxh3_128_intdigest(b"".join(parts)) if self._keys else 0, math.isfinite(total)
