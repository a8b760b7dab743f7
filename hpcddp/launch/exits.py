"""What a failure prints, and the status that it leaves for a batch script."""

import json
import os
import sys
import time
import traceback
from pathlib import Path

from hpcddp.errors import EXIT_CRASH, EXIT_STALL, HpcddpError, ParityError, UsageError
from hpcddp.launch.launchers import Launcher, detect


def exit_status(error: BaseException) -> int:
    """The status with which this error ends a process."""
    if isinstance(error, HpcddpError):
        return error.exit_status
    if isinstance(error, SystemExit):
        return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
    return 130 if isinstance(error, KeyboardInterrupt) else EXIT_CRASH


def describe(error: BaseException) -> str:
    """A message, or for an unexpected error its traceback."""
    if isinstance(error, HpcddpError):
        return str(error)
    if isinstance(error, SystemExit):
        return f"sys.exit({error.code!r}) was called"
    return "".join(traceback.format_exception(error)).rstrip()


def print_failure(error: BaseException, where: str = "") -> None:
    """`where` names the rank and host."""
    label = "" if isinstance(error, ParityError) or exit_status(error) == EXIT_STALL else "error: "
    if where:
        label = f"{where} failed:" + (" " if isinstance(error, HpcddpError | SystemExit) else "\n")
    sys.stdout.flush()
    sys.stderr.write(f"hpcddp: {label}{describe(error)}\n")  # one write, so that launchers keep it whole
    sys.stderr.flush()


def mark_settled(error: BaseException, speaker: bool, where: str = "") -> None:
    """Record that every rank is leaving with an error, and whether this rank is the one to print it."""
    vars(error)["_hpcddp_settled"] = (speaker, where)


def is_settled(error: BaseException) -> bool:
    """Whether the ranks have agreed on who reports it."""
    return "_hpcddp_settled" in vars(error)


def report_exit(error: BaseException) -> int:
    """Print an error that is ending this process, unless another rank does, and give the exit status."""
    if is_settled(error):
        speaker, where = vars(error)["_hpcddp_settled"]
        if speaker:
            print_failure(error, where)
        return exit_status(error)
    # The ranks have not met. Rank 0 speaks, and the rest wait so that their exit does not get it killed first.
    launcher = launcher_or_none()
    if launcher.rank == 0:
        write_status(exit_status(error), None)
        print_failure(error)
    else:
        time.sleep(4)
        if launcher.local_rank == 0 and not getattr(error, "is_shared", False):
            print_failure(error, f"rank {launcher.rank} on {os.uname().nodename}")
        else:
            time.sleep(1)
    return exit_status(error)


def wait_for_gloo_threads(seconds: float = 5) -> None:
    """Let the threads of every gloo group, also one that was never destroyed, drop their last tensors.

    They do that after the collective has returned, and it takes the interpreter lock. Python ends a thread that asks
    for the lock during shutdown, which inside a C++ destructor aborts the process.
    """
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        time.sleep(0.001)  # gives up the lock
        if not any(map(_is_busy_gloo_thread, Path("/proc/self/task").glob("*/stat"))):
            return


def _is_busy_gloo_thread(stat: Path) -> bool:
    try:
        return "(pt_gloo_runloop) R" in stat.read_text(errors="replace")
    except OSError:  # the thread has ended
        return False


def launcher_or_none() -> Launcher:
    """For paths that must not fail, such as printing an error."""
    try:
        return detect()
    except UsageError:
        return Launcher("no launcher", "none")


def write_status(status: int, out: Path | None) -> None:
    """Launchers rewrite exit statuses, so a batch script names a file in HPCDDP_STATUS_FILE and reads that."""
    if path := os.environ.get("HPCDDP_STATUS_FILE"):
        try:
            Path(path).write_text(json.dumps({"exit_status": status, "out": out and str(out.absolute())}))
        except OSError:
            pass  # this rank is not on the batch script's node; the script takes the silence for a crash
