"""The reduction check: is the reduced gradient the weighted mean of the ranks' own?

A checksum is linear, so the ranks' checksums must add up to that of the reduced gradient. Whole tensors travel only
when they do not, and then decide.
"""

import math
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
import torch
import xxhash
from torch import Tensor

from hpcddp.checks.reduction.diagnosis import ExpectedScale, examine
from hpcddp.checks.replicas.causes import finding
from hpcddp.errors import Finding, name_ranks
from hpcddp.launch.job import Job
from hpcddp.tensors.digests import is_finite
from hpcddp.tensors.host import is_plain_memory, to_host
from hpcddp.tensors.placement import LocalTensor

_BLOCK = 1 << 16
_OUT_OF_LINE = 30  # times the largest typical norm so far


@cache
def _signs(dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    sizes = torch.rand(_BLOCK, generator=generator, dtype=torch.float32) + 0.5
    return (sizes * (torch.randint(2, (_BLOCK,), generator=generator) * 2 - 1)).to(dtype)


@lru_cache(1024)
def _some_signs(dtype: torch.dtype, start: int, count: int) -> Tensor:
    """Making a view costs as much as a small tensor's whole checksum."""
    return _signs(dtype)[start : start + count]


def _flat(tensor: Tensor) -> Tensor:
    if tensor.requires_grad or not is_plain_memory(tensor):
        tensor = to_host(tensor)
    flat = tensor if tensor.dim() == 1 else tensor.view(-1)
    return flat if flat.dtype in (torch.float32, torch.float64) else flat.float()


def checksum(flat: Tensor, start: int = 0) -> float:
    """A weighted sum in which the weight depends on the position in the whole tensor, so shards' sums add up."""
    total, at, size = 0.0, 0, flat.shape[0]
    while at < size:
        block, inside = divmod(start + at, _BLOCK)
        count = min(size - at, _BLOCK - inside)
        part = flat if count == size else flat[at : at + count]
        total += (0.5 + block * 0.6180339887 % 1) * part.dot(_some_signs(flat.dtype, inside, count)).item()
        at += count
    return total


class ReductionAudit:
    def __init__(self, job: Job, shapes: dict[str, tuple[int, ...]], comparable: bool = True) -> None:
        """`comparable` is false where ranks compute gradients of different layers, as pipeline stages do."""
        self.comparable = comparable
        self._job, self._shapes = job, shapes
        self.armed = False
        self.local: dict[str, Tensor] = {}  # this rank's gradients, summed over its backward passes
        self.passes: dict[str, int] = {}
        self.seconds = 0.0
        self._spare: dict[str, Tensor] = {}
        self._typical_norm = 0.0
        self._warned: set[object] = set()

    def forget(self) -> None:
        self._spare |= self.local
        self.local, self.passes = {}, {}

    def capture(self, name: str, gradient: Tensor) -> None:
        if not self.armed or gradient is None or gradient.is_complex():
            return
        began = time.perf_counter()
        if gradient.requires_grad or gradient.layout is not torch.strided:
            gradient = gradient.detach().to_dense()
        if name in self.local:
            self.local[name].add_(gradient)
        elif name in self._spare:
            self.local[name] = self._spare.pop(name).copy_(gradient)
        else:
            self.local[name] = gradient.clone(memory_format=torch.contiguous_format)
        self.passes[name] = self.passes.get(name, 0) + 1
        self.seconds += time.perf_counter() - began

    def bad_gradients(self) -> list[str]:
        """Nearest the loss first, which is the order in which backward produced them."""
        return [name for name, gradient in self.local.items() if not is_finite(gradient)]

    def pieces(self, peers: Sequence[int], count: float) -> list[LocalTensor]:
        """The gradient of this rank's own mean loss."""
        return [
            LocalTensor("local_grads", name, to_host(each) / (count or 1), peers, local=True)
            for name, each in self.local.items()
        ]

    def _measure(self, column: dict[str, int], reduced: list[LocalTensor]) -> np.ndarray:
        """By tensor: the local checksum and norm; the reduced checksum, spacing and bytes; and whether it is odd."""
        own = [[0.0] * 6 for _ in column]
        for name, gradient in self.local.items():
            flat = _flat(gradient)
            own[column[name]][:2] = checksum(flat), math.sqrt(flat.dot(flat).item())
        for piece in reduced:
            if piece.name in column and piece.peers[0] == self._job.rank and piece.tensor.numel():
                tensor, dtype, start, odd = piece.tensor, piece.tensor.dtype, 0, False
                if piece.shape is not None:
                    tensor, odd = piece.host(), piece.sizes[1:] != piece.shape[1:]  # not a run of rows
                    start = piece.offset[0] * math.prod(piece.shape[1:]) if piece.offset else 0
                flat = _flat(to_host(tensor).real if dtype.is_complex else tensor)
                spacing, size = torch.finfo(dtype).eps * (start == 0), flat.shape[0] * dtype.itemsize
                own[column[piece.name]][2:] = checksum(flat, start), spacing, size, odd or dtype.is_complex
        return np.array(own).reshape(-1, 6).T

    def verify(
        self, step: int, reduced: list[LocalTensor], claim: ExpectedScale, data: bytes = b""
    ) -> tuple[list[Finding], list[Finding], tuple[int, int]]:
        """Findings, warnings, and the tensors and bytes compared. Every rank must call it, and gets the same.

        `data` is a digest of this rank's inputs, where the caller has one.
        """
        began, job = time.perf_counter(), self._job
        column = {name: index for index, name in enumerate(self._shapes)}
        own = self._measure(column, reduced)
        # Each rank has three slots of its own in the sum, which saves a second collective.
        slots = np.zeros((3, job.size))
        slots[:, job.rank] = (
            math.sqrt((own[1] ** 2).sum()) / (claim.count or 1),
            xxhash.xxh3_64_intdigest(own[0].tobytes()) >> 12 if own[1].any() else 0,
            xxhash.xxh3_64_intdigest(data) >> 12 if data else 0,
        )
        total = job.channel.sum(np.concatenate([own.ravel(), slots.ravel(), [claim.count]]))
        sums, slots, divisor = (
            total[: own.size].reshape(own.shape),
            total[own.size : -1].reshape(slots.shape),
            total[-1] or 1.0,
        )
        findings: list[Finding] = []
        warnings: list[Finding] = []
        checked = (sums[4] > 0) & (sums[5] == 0)
        if np.isfinite(sums).all():  # otherwise the finite check has the better story
            expected, bound = sums[0] / divisor, (64 + job.size) * sums[3] * sums[1] / divisor
            suspect = checked & _suspects(expected, sums[2], bound, checked, claim, job.size)
            if suspect.any():
                names = [name for name, index in column.items() if suspect[index]]
                shapes = {name: self._shapes[name] for name in names}
                findings, warnings = examine(
                    job,
                    step,
                    shapes,
                    self.local,
                    reduced,
                    claim,
                    divisor,
                    len(names) == (checked & (sums[1] > 0)).sum(),
                )
            warnings += self._oddities(step, slots)
        warnings = [each for each in warnings if (each.code, each.ranks[0]) not in self._warned]
        self._warned |= {(each.code, each.ranks[0]) for each in warnings}
        self.seconds += time.perf_counter() - began
        return findings, warnings, (int(checked.sum()), int(sums[4][checked].sum()))

    def _oddities(self, step: int, slots: np.ndarray) -> list[Finding]:
        found, topology = [], self._job.topology
        norms, gradients, inputs = slots.tolist()
        self._typical_norm = max(self._typical_norm, statistics.median_low(norms))
        loud = [rank for rank, norm in enumerate(norms) if norm > _OUT_OF_LINE * self._typical_norm > 0]
        if loud and self.comparable:
            evidence = (
                f"Rank {loud[0]}'s own gradient has norm {norms[loud[0]]:.3g}; a typical rank's has never been above "
                f"{self._typical_norm:.3g}."
            )
            cause = (
                "A gradient far out of line. The evidence is ambiguous: corrupt or unscaled data there, a bad "
                "device, or one hard batch."
            )
            advice = "Look at that rank's batch. If one host keeps coming up, run `hpcddp doctor`."
            found.append(finding(topology, "reduction", "gradient_outlier", step, loud, [], evidence, (cause, advice)))
        for prints, what in ((gradients, "bit-identical gradients of their own"), (inputs, "bit-identical inputs")):
            counts = Counter(prints)
            if twins := [rank for rank, each in enumerate(prints) if each and counts[each] > 1]:
                cause = "Ranks are training on identical data, so the extra ranks add nothing."
                advice = "Give each rank its own part, with a DistributedSampler or a data seed that includes the rank."
                evidence = f"{name_ranks(twins).capitalize()} have {what}."
                return [
                    *found,
                    finding(topology, "reduction", "identical_data", step, twins, [], evidence, (cause, advice)),
                ]
        return found


def _suspects(
    expected: np.ndarray, found: np.ndarray, bound: np.ndarray, checked: np.ndarray, claim: ExpectedScale, size: int
) -> np.ndarray:
    def off(factor: float) -> np.ndarray:
        return np.abs(found - factor * expected) > abs(factor) * bound

    if claim.factor is not None:
        return off(claim.factor)
    # A script may have clipped or unscaled since: one factor below 1 for every tensor needs no closer look.
    energy = float((expected[checked] ** 2).sum())
    factor = float((expected * found)[checked].sum()) / energy if energy else 1.0
    shrunk = 0 < factor < 1 and abs(factor * size - 1) > 1e-3 and checked.sum() > 1
    return off(factor) if shrunk and not off(factor)[checked].any() else off(1.0)
