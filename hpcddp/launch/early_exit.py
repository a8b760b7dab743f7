"""Status 0 means that a run finished, so the user's code cannot leave with it before then."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from hpcddp.errors import EXIT_CRASH, HpcddpError
from hpcddp.launch import exits
from hpcddp.launch.job import Job


@contextmanager
def refusing_early_exit(job: Job) -> Iterator[None]:
    """Make `sys.exit(0)` and `os._exit(0)` in this block a crash of their rank. Use it inside `job.guard()`."""
    real_exit, pid = os._exit, os.getpid()

    def failure(call: str) -> HpcddpError:
        return HpcddpError(
            f"{call} was called before the run had finished (step {job.progress.step}, {job.progress.phase}). To "
            "stop early with a checkpoint, send the process SIGUSR1."
        )

    def exit_now(status: int) -> NoReturn:
        if status % 256 or os.getpid() != pid:  # a forked child rightly ends this way
            real_exit(status)
        try:
            with job.guard():
                raise failure(f"os._exit({status})")
        except HpcddpError as error:  # every rank has failed
            exits.report_exit(error)
            time.sleep(0.5)  # the first rank to leave gets the others killed, the one that speaks too
        real_exit(EXIT_CRASH)

    # It raises nothing and runs no exit handler, so this is the only way to hear of it.
    os._exit = exit_now
    try:
        yield
    except SystemExit as leaving:
        if exits.exit_status(leaving):
            raise
        raise failure(f"sys.exit({leaving.code!r})") from None
    finally:
        os._exit = real_exit
