"""The `hpcddp` logger. Rank 0 speaks for the job; the root logger is left alone."""

import logging
import sys

log = logging.getLogger("hpcddp")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        text = f"hpcddp: warning: {record.getMessage()}" if warning else record.getMessage()
        if "tqdm" in sys.modules:  # steps around a progress bar
            sys.modules["tqdm"].tqdm.write(text, file=stream)
        else:
            stream.write(text + "\n")
        stream.flush()


def start_logging(rank: int) -> None:
    """Rank 0 logs information, and the others only errors."""
    if not log.handlers:
        log.addHandler(_Handler())
        log.propagate = False
    if rank or log.level == logging.NOTSET:
        log.setLevel(logging.ERROR if rank else logging.INFO)
