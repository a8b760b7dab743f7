"""A stop request that arrives as a file. Launchers pass a signal to every process of a job, the compiler included."""

import os
import threading
import time

from hpcddp.launch import signals

VARIABLE = "HPCDDP_STOP_FILE"
_POLL_SECONDS = 0.2


def watch() -> None:
    """Request a stop once the file that the batch script has named exists. One rank's request stops them all."""
    path = os.environ.get(VARIABLE)
    if path:
        threading.Thread(target=_wait_for, args=(path,), name="hpcddp-stop-file", daemon=True).start()


def _wait_for(path: str) -> None:
    while not os.path.exists(path):
        time.sleep(_POLL_SECONDS)
    signals.requested.set()
