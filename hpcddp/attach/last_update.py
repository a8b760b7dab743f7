"""Checking a script's last update, though nobody knows which is the last, and the script may overwrite it.

Each unchecked step leaves a sample of the weights, which is all of a small model. A write that announces itself, as
`load_state_dict` does, first leaves the digests of the whole.
"""

import ctypes
from dataclasses import replace

import torch
from torch import Tensor

from hpcddp.checks.monitor import Monitor
from hpcddp.checks.replicas import causes
from hpcddp.checks.replicas.check import ReplicasAndFinite
from hpcddp.checks.replicas.summary import Summary
from hpcddp.checks.replicas.tables import gather_tables
from hpcddp.checks.replicas.vote import vote
from hpcddp.compat import shard_of, version_of
from hpcddp.config.settings import CheckConfig
from hpcddp.errors import Finding, counted, name_ranks
from hpcddp.record import Record
from hpcddp.tensors.digests import digests_of, is_finite
from hpcddp.tensors.host import is_plain_memory, to_host
from hpcddp.tensors.layout import Layout

_SAMPLE_BYTES = 1 << 17
_SAMPLED_TENSORS = 32
_OVERWRITTEN = "the script overwrote the weights after it"
_NOT_FINITE = (
    "The last update overflowed, or its gradients were not finite.",
    "Run again with --parity-every 1, which finds the first bad step.",
)
Kept = dict[str, tuple[bytes, bool, int]]  # each weight's digest, whether it is finite, and its size in bytes


def _head(tensor: Tensor, size: int) -> bytes | Tensor:
    """A copy of about its first `size` bytes, without a wait for the device."""
    if is_plain_memory(tensor):
        return ctypes.string_at(tensor.data_ptr(), min(size, tensor.nbytes))
    rows = torch.atleast_1d(tensor.detach())
    return rows[: max(1, size * len(rows) // max(1, rows.numel() * rows.element_size()))].clone()


def _kept(tensors: dict[str, Tensor]) -> Kept:
    digests = digests_of(list(tensors.values()))
    return {
        name: (digest, is_finite(each, allow_infinity=True), each.numel() * each.element_size())
        for (name, each), digest in zip(tensors.items(), digests)
    }


class LastUpdate:
    def __init__(self, weights: dict[str, Tensor]) -> None:
        """`weights` are the parameters that the optimizer updates, or this rank's shards of them."""
        self._weights = weights
        readable = [
            name for name, each in weights.items() if each.layout is torch.strided and each.device.type != "xla"
        ]
        self._sampled = readable[:: -(-len(readable) // _SAMPLED_TENSORS) or 1]
        self._dtypes = [weights[name].dtype for name in self._sampled]
        whole = sum(weights[name].numel() * weights[name].element_size() for name in self._sampled) <= _SAMPLE_BYTES
        self._size = _SAMPLE_BYTES if whole else _SAMPLE_BYTES // len(self._sampled) // 16 * 16
        self._sample_is_all = whole and len(self._sampled) == len(weights)
        self._versions: list[int] | None = None  # None while there is no unchecked update
        self._sample: list[bytes | Tensor] = []
        self._whole: Kept | None = None

    def note(self, verified: bool) -> None:
        """The optimizer has stepped."""
        self._versions, self._sample = (None, []) if verified else self._look()
        self._whole = None

    def _look(self) -> tuple[list[int], list[bytes | Tensor]]:
        sample = [_head(shard_of(self._weights[name]), self._size) for name in self._sampled]
        return list(map(version_of, self._weights.values())), sample

    def _of_sample(self, sample: list[bytes | Tensor]) -> Kept:
        def tensor(head: bytes | Tensor, dtype: torch.dtype) -> Tensor:
            if isinstance(head, Tensor):
                return to_host(head)
            raw = torch.frombuffer(bytearray(head), dtype=torch.uint8) if head else torch.empty(0)
            return raw.view(dtype) if head and len(head) % dtype.itemsize == 0 else raw

        return _kept({name: tensor(*pair) for name, *pair in zip(self._sampled, sample, self._dtypes)})  # type: ignore[arg-type]

    def _of_whole(self) -> Kept:
        return _kept({name: shard_of(each) for name, each in self._weights.items()})

    def is_overwritten(self) -> bool:
        """Whether this rank's weights have changed since an update that was not checked."""
        if self._versions is None:
            return False
        if self._whole is not None:
            return self._whole != self._of_whole()
        versions, sample = self._look()
        return versions != self._versions or self._of_sample(sample) != self._of_sample(self._sample)

    def before_write(self) -> None:
        """The script is about to change the weights."""
        if self._versions is not None and self._whole is None and not self.is_overwritten():
            self._whole = self._of_whole()

    def check(self, record: Record, monitor: Monitor, config: CheckConfig) -> None:
        """Compare what was kept, where some rank's weights are no longer those. Every rank must call it."""
        subject, channel = monitor.subject, record.job.channel
        self.before_write()
        whole = self._whole if not channel.any(self._whole is None) else None
        kept = whole or self._of_sample(self._sample)
        pieces = [
            replace(
                local, tensor=torch.tensor(list(kept[local.name][0]), dtype=torch.uint8), layout=Layout(local.peers)
            )
            for local in subject.tensors("weights")
            if local.name in kept
        ]
        digests = ReplicasAndFinite(subject, config).digests(pieces)
        bad = [name for name, (_, finite, _) in kept.items() if not finite]
        summary = Summary.of(channel.sum(digests.message([bool(bad)])))
        if summary.extras[0]:
            monitor.fail(subject.steps, [_not_finite(record, subject.steps, channel.allgather(bad))])
        if not summary.agree:
            disagreements = vote(gather_tables(channel, digests.rows()).tables)
            ranks = sorted({rank for each in disagreements for rank in each.culprits.tolist()})
            names = causes.tensor_names([key for each in disagreements for key in each.tensors])
            monitor.fail(subject.steps, [channel.on_root(lambda: _differing(record, monitor, ranks, names))])
        complete = whole is not None or self._sample_is_all
        left_out = f"the last update{', beyond a sample of the weights' if kept else ''}: {_OVERWRITTEN}"
        for name, count in (("replicas", summary.compared[0]), ("finite", summary.scanned[0])):
            if count and complete:
                record.count_pass(name, count, sum(size for *_, size in kept.values()))
            elif not complete:
                record.leave_out(name, left_out)
        if complete:
            record.set_verified(subject.steps, monitor.interval.steps)


def _not_finite(record: Record, step: int, by_rank: list[list[str]]) -> Finding:
    ranks = [rank for rank, names in enumerate(by_rank) if names]
    names = list(dict.fromkeys(name for own in by_rank for name in own))
    evidence = f"The last update left NaN in {counted(len(names), 'weight')} on {name_ranks(ranks)}; {_OVERWRITTEN}."
    return causes.finding(record.job.topology, "finite", "nan_unknown", step, ranks, names, evidence, _NOT_FINITE)


def _differing(record: Record, monitor: Monitor, ranks: list[int], names: list[str]) -> Finding:
    evidence = (
        f"The last update left {counted(len(names), 'weight')} different on {name_ranks(ranks)}, since step "
        f"{monitor.agreed_at}, when they last agreed; {_OVERWRITTEN}, so the snapshot may not show it."
    )
    cause = (
        "The replicas had come apart. The evidence is ambiguous, since only digests of that update are left.",
        "Run again with --parity-every 1, which finds the first bad step and its cause.",
    )
    step = monitor.subject.steps
    return causes.finding(record.job.topology, "replicas", "weights_differ", step, ranks, names, evidence, cause)
