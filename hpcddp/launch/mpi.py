"""The host channel over MPI, and the checks that must come before MPI_Init, whose failure cannot be caught."""

import os
import signal
import time
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from hpcddp.errors import UsageError
from hpcddp.launch.channel import Channel
from hpcddp.launch.launchers import Launcher


def load_library() -> Any:
    """mpi4py's `MPI` module, not yet initialised."""
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        mpi4py.rc.finalize = True
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"mpi4py cannot load an MPI library ({str(error).splitlines()[-1]}). Load your site's MPI (module load "
            "openmpi), or `pip install mpich` and launch with the mpiexec that comes with it."
        ) from None
    return MPI


def library_name() -> str:
    """The MPI library's name and version."""
    return " ".join(load_library().Get_library_version().strip("\0").splitlines()[0].split(",")[0].split())


def speaks(launcher: Launcher) -> bool:
    """Whether the MPI library can talk to this launcher."""
    version = load_library().Get_library_version()
    if "Open MPI" in version:
        return launcher.protocol == "pmix"
    # Of the others, only MPICH's own build says how it was configured. The rest are checked after MPI_Init.
    return launcher.protocol == "pmi" or "configure" not in version or "pmix" in version.lower()


def mismatch(launcher: Launcher, detail: str) -> UsageError:
    """The error for an MPI library that cannot talk to its launcher."""
    error = UsageError(
        f"{launcher.name} started this job, but mpi4py loaded {library_name()}: {detail}. Launch with that "
        "library's own mpirun, or point mpi4py at the launcher's library (module load, or MPI4PY_LIBMPI=/path/to/"
        "libmpi.so, and uninstall any mpich or openmpi wheel). Under Slurm, `srun --mpi=list` shows the choices."
    )
    error.on_every_rank()
    return error


def wait_until(done: Callable[[], bool], crowded: bool) -> None:
    """Poll, briskly at first and then with naps, where a blocking MPI call would hold a CPU however long it waited."""
    for _ in range(3):
        if done():
            return
        if crowded:  # only this often: beside a busy process, each yield gives away a whole time slice
            os.sched_yield()
    began = time.monotonic()
    while not done():
        waited = time.monotonic() - began
        if crowded or waited > 0.05:
            time.sleep(min(waited / 50, 0.02))
            # A large message moves one fragment for each poll.
            if waited > 0.002 and any(done() for _ in range(8)):
                return


class MpiChannel(Channel):
    name = "mpi"

    def __init__(self, launcher: Launcher) -> None:
        self.mpi = load_library()
        if not self.mpi.Is_initialized():
            if not speaks(launcher):
                raise mismatch(launcher, "they do not speak the same protocol, so every process would be rank 0 of 1")
            self.mpi.Init_thread()
        world = self.mpi.COMM_WORLD
        self.rank, self.size = world.Get_rank(), world.Get_size()
        if launcher.size is not None and launcher.size != self.size:
            raise mismatch(launcher, f"the launcher started {launcher.size} processes and MPI sees {self.size}")
        self._comm = world.Dup()  # leaves COMM_WORLD to the user's own messages
        node = self._comm.Split_type(self.mpi.COMM_TYPE_SHARED, self.rank)
        self.first_on_node: int = node.bcast(self.rank)
        node.Free()

    def _wait(self, request: Any) -> None:
        wait_until(request.Test, self.crowded)

    def sum(self, array: np.ndarray) -> np.ndarray:
        total = np.empty_like(array)
        self._wait(self._comm.Iallreduce(array, total))
        return total

    def barrier(self) -> None:
        self._wait(self._comm.Ibarrier())

    def abort(self, status: int) -> NoReturn:
        signal.alarm(5)  # MPI_Abort can itself hang, on a node that is cut off
        self.mpi.COMM_WORLD.Abort(status)
        os._exit(status)

    def _gather(self, raw: np.ndarray, everywhere: bool) -> np.ndarray:
        rows = np.empty((self.size if everywhere or self.rank == 0 else 0, raw.size), np.uint8)
        if everywhere:
            self._wait(self._comm.Iallgather(raw, rows))
        else:
            self._wait(self._comm.Igather(raw, rows if self.rank == 0 else None, 0))
        return rows

    def _broadcast(self, raw: np.ndarray, root: int) -> None:
        self._wait(self._comm.Ibcast(raw, root))

    def _send(self, raw: np.ndarray, to: int) -> None:
        self._wait(self._comm.Isend(raw, to))

    def _receive(self, raw: np.ndarray, source: int) -> None:
        self._wait(self._comm.Irecv(raw, source))
