"""One writer for a run's folder, on file systems with or without locks, and without trusting a dead job's word."""

import fcntl
import json
import os
import secrets
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from hpcddp.errors import UsageError

HEARTBEAT_SECONDS = 3.0
SILENCE_SECONDS = 20.0


def _identity() -> dict[str, Any]:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return {
        "host": os.uname().nodename,
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
        "machine": [boot.read_text().strip(), os.readlink("/proc/self/ns/pid")] if boot.exists() else None,
        "slurm": [os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT", 0))],
        "token": secrets.token_hex(8),
    }


class FolderLock:
    """The file names its holder, who rewrites it every few seconds. A holder on this machine is looked up by its
    process id, and one elsewhere is dead once the file stays unchanged."""

    def __init__(self, folder: Path) -> None:
        self._path, self._own = folder / "lock", _identity()
        self._released = threading.Event()
        contested = os.path.lexists(self._path)
        self._found_empty = contested and self._check_found()
        if contested and (holder := self._living_holder()) is not None:
            raise self._refusal(holder)
        self._file = open(self._path, "a+")  # noqa: SIM115  # held until release()
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise self._refusal(self._read()) from None
        except OSError:
            contested = True  # a file system without locks
        self._write(0)
        if contested:  # of two jobs that take it over together, the later write wins
            time.sleep(0.3)
            if (holder := self._read()).get("token") != self._own["token"]:
                self._file.close()
                raise self._refusal(holder)
        self._heart = threading.Thread(target=self._beat, name="hpcddp-lock", daemon=True)
        self._heart.start()

    def _check_found(self) -> bool:
        """Refuse a `lock` that is someone else's file. An empty one, which may be anyone's, is left as it was found."""
        try:
            with open(self._path, "rb") as file:
                text = file.read(4096)
        except FileNotFoundError:
            if not self._path.is_symlink():
                return False  # its holder has just finished
            text = b"?"
        except IsADirectoryError:
            text = b"?"
        if text and not (text.startswith(b'{"host": ') and b'"token": ' in text and b'"slurm": ' in text):
            raise UsageError(
                f"{self._path} is not hpcddp's lock, and a run is never overwritten, nor any other file; move it, or "
                "give the run another folder."
            )
        return not text

    def _refusal(self, holder: dict[str, Any]) -> UsageError:
        return UsageError(
            f"another job is writing {self._path.parent} (process {holder.get('pid')} on {holder.get('host')}); "
            "wait for it or stop it, or give this job its own --out."
        )

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_text()))
        except (OSError, ValueError, TypeError):
            return {}

    def _write(self, beat: int) -> None:
        with open(self._path, "r+") as file:  # in place, so that a reader never finds it empty
            file.write(json.dumps({**self._own, "beat": beat}))
            file.truncate()

    def _living_holder(self) -> dict[str, Any] | None:
        holder = self._read()
        if not holder:
            return None
        if self._own["machine"] and holder.get("machine") == self._own["machine"]:
            try:
                process = psutil.Process(holder["pid"])
                same = abs(process.create_time() - holder["started"]) < 2
                return holder if same and process.status() != psutil.STATUS_ZOMBIE else None
            except psutil.Error:
                return None
        job, restarts = self._own["slurm"]
        if job and holder["slurm"][0] == job and holder["slurm"][1] < restarts:
            return None  # an earlier attempt of this job, which Slurm has ended
        until = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < until and self._path.exists():
            if self._read() not in (holder, {}):
                return holder
            time.sleep(0.2)
        return None

    def _beat(self) -> None:
        beat = 0
        while not self._released.wait(HEARTBEAT_SECONDS):
            beat += 1
            try:
                self._write(beat)
            except OSError:
                continue  # the run's own writes will report a full or lost disk

    def release(self) -> None:
        self._released.set()
        self._heart.join(1)
        if self._found_empty:
            self._file.truncate(0)
        else:
            self._path.unlink(missing_ok=True)
        self._file.close()
