"""A run's folder, as docs/formats.md describes it."""

import json
import math
import os
import platform
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from hpcddp import __version__
from hpcddp.errors import EXIT_USAGE, HpcddpError, UsageError
from hpcddp.runs.lock import FolderLock

FORMAT = 1
AVERAGED_MODEL = "model-ema.h5"
STARTING_LOG_PROBS = "starting-log-probs.bin"

_OUTPUTS = ("metrics.jsonl", "model.h5", "model.h5.partial", "ranks.json", "parity", "checkpoints", AVERAGED_MODEL)
_RUN_FILES = ("config.json", "result.json", *_OUTPUTS)
_SNAPSHOT = re.compile(r"(rolled-back-[0-9]+-)?step-[0-9]{8,}\.h5(\.partial)?")
_PACKAGES = ("torch", "numpy", "h5py", "mpi4py", "torch-xla", "torch-neuronx", "neuronx-cc", "libneuronxla")
_ALLOWED = re.compile(
    r"(NEURON|TORCH_NEURONX|XLA|PJRT|FI|CCOM|NCCL|GLOO|OMP|MKL|CUBLAS)_.*|CUDA_VISIBLE_DEVICES|MALLOC_ARENA_MAX"
    r"|OMPI_MCA_(pml|btl|mtl)|SLURM_(JOB_ID|JOB_NODELIST|JOB_PARTITION|NTASKS|CPUS_PER_TASK|RESTART_COUNT)"
)
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH")


def new_folder() -> Path:
    """A name under runs/ that no other run has."""
    return Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def step_name(step: int) -> str:
    """Names that sort in the order of their steps."""
    return f"step-{step:08d}"


@cache
def versions() -> dict[str, str]:
    """Of Python and of the packages that can change a result."""
    found = {"hpcddp": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def recorded_environment() -> dict[str, str]:
    """The variables that can change a result, without secrets."""
    allowed = sorted(name for name in os.environ if _ALLOWED.fullmatch(name) and not _SECRET.search(name))
    return {name: re.sub(r"://[^/@\s]*@", "://", os.environ[name]) for name in allowed}


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite is null."""

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [clean(each) for each in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(clean(value), indent=indent, default=str)


def sync_to_disk(path: Path) -> None:
    """Wait until a file or a folder's entries are stored."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def writing(what: Path) -> Iterator[None]:
    """Turn a failure of the file system into one message."""
    try:
        yield
    except OSError as error:
        raise cannot_write(what, error) from None


def cannot_write(what: Path, error: BaseException) -> HpcddpError:
    """The message for a failed write, with the system's reason."""
    cause: BaseException | None = error
    while cause is not None and not getattr(cause, "errno", None):
        cause = cause.__cause__ or cause.__context__
    reason = os.strerror(cause.errno) if isinstance(cause, OSError) and cause.errno else str(error)
    return UsageError(
        f"cannot write {what}: {reason}. Free some space or fix the folder's permissions, or give another --out; "
        "what was written before is whole."
    )


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old text or the new, never a part."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    with writing(path):
        try:
            partial.write_text(text)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a JSON-lines file; a job that was killed may have left half of one."""
    found = []
    for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
        try:
            found.append(json.loads(line))
        except ValueError:
            continue
    return found


def read_config(folder: Path) -> dict[str, Any] | None:
    """The folder's config.json, if hpcddp wrote it."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        ours = "hpcddp" in config["versions"] and {"format", "command", "options", "workload"} <= config.keys()
    except (OSError, ValueError, TypeError, KeyError):
        return None
    return dict(config) if ours else None


def _is_event(line: object) -> bool:
    return isinstance(line, dict) and {"format", "event", "attempt"} <= line.keys()


class RunFolder:
    """Rank 0's hold on the folder. `config` and `history` are those of the run that it held before, if any."""

    def __init__(self, path: Path, continuing: bool, fix: str) -> None:
        self.path = path
        self._writing = threading.Lock()  # a failure elsewhere is recorded from another thread
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path} is a file, and a run needs a folder; give --out another name.")
        self._made = not path.exists()
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            self._lock = FolderLock(path)
        try:
            self.config = read_config(path)
            self.history = self._read_history()
            self._check(continuing, fix)
        except BaseException:
            self._lock.release()
            raise
        self.attempt = 1 + sum(event["event"] == "start" for event in self.history) * continuing
        known = [event["run_id"] for event in self.history if "run_id" in event]
        self.run_id: str = known[-1] if known and continuing else secrets.token_hex(8)

    def _read_history(self) -> list[dict[str, Any]]:
        path = self.path / "history.jsonl"
        events = [line for line in read_lines(path) if _is_event(line)] if path.is_file() else []
        if not events and self.config is None and os.path.lexists(path):
            raise self._not_ours(path.name)
        return events

    def _not_ours(self, name: str) -> UsageError:
        return UsageError(
            f"{self.path / name} is there already, and a run is never overwritten, nor "
            "any other file; move it, or give the run another folder."
        )

    def _check(self, continuing: bool, fix: str) -> None:
        if newer := [event["format"] for event in self.history if event["format"] > FORMAT]:
            raise UsageError(f"{self.path} has format {newer[0]}, newer than this release's {FORMAT}; upgrade hpcddp.")
        held = [name for name in _RUN_FILES if os.path.lexists(self.path / name)]
        if self.config is None:
            recorded = "config.json" not in held and any(event["event"] == "checkpoint" for event in self.history)
            # Checkpoints alone, copied from elsewhere, are enough to go on from.
            if not held or (continuing and (recorded or held == ["checkpoints"])):
                return
            raise self._not_ours(held[0])
        last = self.history[-1] if self.history else {}
        if last.get("exit_status") == EXIT_USAGE and not self.has_output():
            self.config = None  # an attempt that was refused before it wrote anything leaves nothing to lose
            return
        if self.config["command"] != "train":
            continuing, fix = False, "give this one another folder"
        if not continuing:
            raise UsageError(f"{self.path} already holds a run ({held[0]}), and a run is never overwritten; {fix}.")

    def has_output(self) -> bool:
        """Whether the folder holds more than the record of an attempt."""
        return any(os.path.lexists(self.path / name) for name in _OUTPUTS)

    def start(self, config: dict[str, Any], settled: dict[str, Any] | None = None, **details: Any) -> None:
        """`settled` has the values that the options came to, where they leave some open."""
        self.write("config.json", config if settled is None else {**config, "settled": settled})
        self.withdraw_result()
        self.note("start", run_id=self.run_id, **details)

    def write(self, name: str, content: dict[str, Any], indent: int | None = 2) -> None:
        with self._writing:
            write_atomically(self.path / name, to_json({"format": FORMAT, **content}, indent) + "\n")

    def withdraw_result(self) -> None:
        (self.path / "result.json").unlink(missing_ok=True)

    def append(self, name: str, line: dict[str, Any]) -> None:
        with self._writing, writing(self.path / name), open(self.path / name, "a+b") as file:
            torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" * torn + to_json(line).encode() + b"\n")

    def note(self, event: str, **details: Any) -> None:
        self.append("history.jsonl", {"format": FORMAT, "event": event, "attempt": self.attempt, **details})

    def cut_metrics(self, last_step: int) -> None:
        """Drop the lines of steps that are about to be taken again."""
        path = self.path / "metrics.jsonl"
        if path.exists():
            write_atomically(
                path, "".join(to_json(line) + "\n" for line in read_lines(path) if line["step"] <= last_step)
            )

    def remove_snapshots(self) -> None:
        """Remove the run's snapshots, and nothing else that lies beside them."""
        with writing(self.path / "parity"):
            for path in self.path.glob("parity/*"):
                if _SNAPSHOT.fullmatch(path.name):
                    path.unlink()
        with suppress(OSError):
            (self.path / "parity").rmdir()

    def release(self) -> None:
        self._lock.release()
        if self._made and not any(self.path.iterdir()):  # the command was refused
            self.path.rmdir()
