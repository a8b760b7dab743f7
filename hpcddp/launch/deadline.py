"""The start-up deadline. MPI_Init and the Neuron runtime can both wait for ever."""

import faulthandler
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deadline(seconds: float, expired: Callable[[], None]) -> Iterator[None]:
    """Call `expired` from another thread unless the block finishes in time."""
    timer = threading.Timer(seconds, expired)
    timer.daemon = True
    timer.start()
    # A native call that holds the interpreter lock keeps the timer from running, but not this.
    faulthandler.dump_traceback_later(seconds + 30, exit=True, file=2)
    try:
        yield
    finally:
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()
