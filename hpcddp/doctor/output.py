"""Whether every node can write the output folder, and whether it is the same folder for all."""

import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

from hpcddp.doctor.table import Row
from hpcddp.launch.job import Job

_LAG_SECONDS = 5  # a network file system may take this long to show a new file


def check_output(job: Job, out: str | None) -> Row:
    """Every rank must call it. It leaves neither a file nor a folder behind."""
    folder = Path("runs" if out is None else out).expanduser()
    folder, name = job.channel.broadcast((folder.absolute(), f".doctor-{secrets.token_hex(8)}"))
    missing = [each for each in (folder, *folder.parents) if job.rank == 0 and not os.path.lexists(each)]
    try:
        return _probe(job, folder, folder / name)
    finally:
        if job.rank == 0:
            with suppress(OSError):  # it could not be written
                (folder / name).unlink()
        for each in missing:
            with suppress(OSError):  # it could not be made, or another job has begun to use it
                each.rmdir()


def _probe(job: Job, folder: Path, marker: Path) -> Row:
    fix = "Fix the folder's permissions or free some space, or give another --out."
    if reason := job.channel.broadcast(_write(marker) if job.rank == 0 else None):
        return Row("output", "failed", f"cannot write {folder}: {reason}", fix)
    seen, reason = True, None
    if job.rank and job.topology.local_rank == 0:
        until = time.monotonic() + _LAG_SECONDS
        while not (seen := os.path.exists(marker)) and time.monotonic() < until:
            time.sleep(0.2)
        if seen:  # every node writes its part of a checkpoint
            own = marker.with_name(f"{marker.name}-{job.rank}")
            reason = _write(own)
            with suppress(OSError):
                own.unlink()
    answers = job.channel.allgather((seen, reason))
    nodes = [(ranks, *answers[ranks[0]]) for ranks in job.topology.nodes]
    if refused := sorted(rank for ranks, _, reason in nodes if reason for rank in ranks):
        return Row("output", "failed", f"cannot write {folder}: {answers[refused[0]][1]}", fix, refused)
    if blind := sorted(rank for ranks, seen, _ in nodes if not seen for rank in ranks):
        detail = f"cannot see what rank 0 writes in {folder}, so training would save no checkpoints"
        return Row("output", "warning", detail, "Give an --out on a file system that all nodes share.", blind)
    return Row("output", "passed", f"{folder} is writable{' and shared' * (len(nodes) > 1)}")


def _write(path: Path) -> str | None:
    """Why the file cannot be written, if it cannot."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb") as file:
            file.write(os.urandom(1 << 16))
            file.flush()
            os.fsync(file.fileno())
    except FileExistsError:
        return "it is a file"
    except OSError as error:
        return error.strerror or str(error)
    return None
