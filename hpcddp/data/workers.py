"""Loading in spawned worker processes."""

import functools
import logging
import pickle
import signal
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from hpcddp.backends.environment import outside_the_job
from hpcddp.errors import UsageError
from hpcddp.launch.logs import log, start_logging

_STOP_SIGNALS = {signal.SIGUSR1, signal.SIGTERM}


def load_in_workers(dataset: Any, keys: Iterable[int] | None, workers: int, pin: bool) -> Iterator[Any]:
    """The items of `dataset` at `keys`, or with None those of an iterable one, in order."""
    # Forking after MPI or EFA has registered memory can crash, so workers are spawned.
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=functools.partial(_start_worker, log.isEnabledFor(logging.WARNING)),
        multiprocessing_context="spawn",
        generator=torch.Generator(),
        pin_memory=pin,
    )
    # Slurm signals every process of a job. Workers inherit this mask, which covers their start-up.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        with outside_the_job():
            return iter(loader)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        what, method = ("workload", "stream") if keys is None else ("data set", "__getitem__")
        raise UsageError(
            f"the {what} cannot be sent to a loader worker ({error}). Define it at the top level of its file "
            f"and open files inside {method}, or drop --workers."
        ) from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(rank_warns: bool, worker: int) -> None:
    start_logging(0 if rank_warns and worker == 0 else 1)  # one process speaks for the job
    log.setLevel(max(log.level, logging.WARNING))
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
