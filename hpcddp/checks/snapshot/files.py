"""From a subject to the HDF5 files in its run's folder. Every rank must make each call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hpcddp.checks import finite
from hpcddp.checks.replicas.summary import LocalDigests
from hpcddp.checks.replicas.tables import gather_tables
from hpcddp.checks.replicas.vote import vote
from hpcddp.checks.snapshot.selection import select
from hpcddp.checks.snapshot.writer import write_model, write_snapshot
from hpcddp.checks.subject import Subject
from hpcddp.errors import Finding
from hpcddp.launch.logs import log
from hpcddp.record import Record
from hpcddp.runs.folder import step_name, to_json
from hpcddp.tensors.host import to_host
from hpcddp.tensors.placement import LocalTensor


def header(record: Record, step: int, facts: Mapping[str, Any]) -> dict[str, Any]:
    """A file's attributes."""
    return {"step": step, "strategy": record.result.strategy, "backend": record.result.backend, "run": to_json(facts)}


def local_gradients(subject: Subject) -> list[LocalTensor]:
    """The gradient of this data rank's own mean loss, where the audit has kept it."""
    own = subject.own_gradients()
    if own is None:
        return []
    data_rank = subject.data_ranks[subject.job.rank]
    counts = subject.job.channel.allgather(own.count)
    count = sum(theirs for theirs, owner in zip(counts, subject.data_ranks) if owner == data_rank)
    return [replace(local, tensor=to_host(local.tensor) / (count or 1), local=True) for local in own.tensors]


def save_snapshot(
    record: Record,
    digests: LocalDigests,
    subject: Subject,
    attributes: dict[str, Any],
    findings: Sequence[Finding],
    limit: int,
) -> str:
    """Write what each rank holds, the findings' tensors first if not all fit, and return the path to show."""
    assert record.path is not None
    tables = gather_tables(record.job.channel, digests.rows())
    named = {name for finding in findings for name in finding.tensors}
    suspects = {f"{kind}/{name}" for name in named for kind in ("weights", "grads", "local_grads")}
    suspects.update(finite.not_finite(tables)[0])
    culprits = [rank for finding in findings for rank in finding.ranks]
    selection = select(tables, vote(tables.tables), suspects, culprits, limit, subject.base_model())
    relative = f"parity/{step_name(attributes['step'])}.h5"
    write_snapshot(record.job, record.path / relative, digests.pieces, subject.names, tables, selection, attributes)
    if selection.left_out:
        log.warning(f"the snapshot is {selection.left_out}.")
    return str(record.shown_path / relative)


def save_model(record: Record, subject: Subject, attributes: dict[str, Any]) -> None:
    """Write model.h5."""
    assert record.path is not None
    with subject.final_state() as tensors:
        write_model(record.job, record.path / "model.h5", tensors, subject.names, attributes, subject.base_model())
