"""A few numbers that stand for a tensor. They are computed where it is, and read back many at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hpcddp.backends.base import Backend
from hpcddp.tensors.digests import digests_of, host_digest
from hpcddp.tensors.fingerprint import fingerprint
from hpcddp.tensors.traced_digests import traced_digest

_SKETCH = 31  # a prime, so that its columns follow no dimension of a layer
_SAME_NORM = 1e-3
LEAST = 1e-30  # the distance between tensors that differ only in their digests


class Summary(NamedTuple):
    """Equal digests mean equal bits. Two sketches lie about as far apart as their tensors do."""

    norm: float
    digest: bytes | None = None
    sketch: np.ndarray | None = None

    def distance(self, other: "Summary") -> float:
        """An estimate of the norm of the difference, which is 0 only if none can be seen."""
        if self.digest is not None and self.digest == other.digest:
            return 0.0
        if math.isfinite(self.norm) != math.isfinite(other.norm):
            return math.inf
        if not math.isfinite(self.norm):
            return 0.0 if self.digest is None or other.digest is None else LEAST
        apart = abs(self.norm - other.norm)
        if self.sketch is None or other.sketch is None:
            return apart if apart > _SAME_NORM * self.norm else 0.0
        return max(apart, math.hypot(*(self.sketch - other.sketch)), LEAST)


class Summaries:
    """Collects summaries without waiting for the device. Unless they are `whole`, each is only a norm."""

    def __init__(self, backend: Backend, whole: bool) -> None:
        self._backend, self._whole = backend, whole
        self._numbers: list[Tensor] = []
        self._digests: list[bytes | Tensor] = []

    def add(self, tensor: Tensor) -> None:
        """Summarise the values that it has now."""
        values = _real_values(tensor)
        dtype = torch.float64 if values.dtype == torch.float64 and not self._backend.lazy else torch.float32
        floats = values if values.is_floating_point() and values.element_size() > 1 else values.to(dtype)
        norm = torch.linalg.vector_norm(floats, dtype=dtype) if floats.numel() else floats.new_zeros((), dtype=dtype)
        if not self._whole:
            self._numbers.append(norm)
            return
        parts = [norm.reshape(1), _column_sums(floats.reshape(-1), dtype)]
        if self._backend.lazy:
            parts.append(traced_digest(floats))
        else:
            self._digests.append(fingerprint(values) if values.is_cuda else host_digest(values))
        self._numbers.append(torch.cat(parts))

    def read(self) -> list[Summary]:
        """All that were added, in their order."""
        rows = _read(self._backend, self._numbers)
        if not self._whole:
            return [Summary(norm) for norm in rows]
        numbers = iter(_read(self._backend, [each for each in self._digests if isinstance(each, Tensor)]))
        digests = [each if isinstance(each, bytes) else str(next(numbers)).encode() for each in self._digests]
        if self._backend.lazy:
            digests = [repr(row).encode() for row in rows]
        return [Summary(row[0], digest, np.array(row[1 : 1 + _SKETCH])) for row, digest in zip(rows, digests)]


def digests(backend: Backend, tensors: Sequence[Tensor]) -> list[bytes]:
    """Like `digests_of`, but no XLA tensor is read. They can be compared only with others from this function."""
    if not backend.lazy:
        return digests_of(list(tensors))
    traced = iter(_read(backend, [traced_digest(_real_values(tensor)) for tensor in tensors if not tensor.is_cpu]))
    return [host_digest(tensor) if tensor.is_cpu else repr(next(traced)).encode() for tensor in tensors]


def _real_values(tensor: Tensor) -> Tensor:
    values = tensor.detach()
    if values.layout != torch.strided:
        values = values.to_sparse().coalesce().values()
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _column_sums(flat: Tensor, dtype: torch.dtype) -> Tensor:
    whole = len(flat) // _SKETCH * _SKETCH
    rest = F.pad(flat[whole:].to(dtype), (0, whole + _SKETCH - len(flat)))
    return flat[:whole].reshape(-1, _SKETCH).sum(0, dtype=dtype) + rest if whole else rest


def _read(backend: Backend, tensors: list[Tensor]) -> list[Any]:
    """Tensors of one shape as Python numbers, in one transfer."""
    if not tensors:
        return []
    stacked = torch.stack(tensors if backend.on_host else [tensor.to(backend.device) for tensor in tensors])
    backend.end_step()
    return stacked.cpu().tolist()
