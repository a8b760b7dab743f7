"""Stop requests. A handler only sets a flag; the ranks agree on it between steps."""

import signal
import threading

SIGNALS = (signal.SIGUSR1, signal.SIGTERM)
requested = threading.Event()


def listen() -> None:
    """Take the signals for stop requests from now on."""
    if threading.current_thread() is threading.main_thread():  # under Ray it is not, and Ray does its own stopping
        for number in SIGNALS:
            signal.signal(number, lambda *_: requested.set())
