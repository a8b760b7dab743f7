"""Which launcher started this process, told from its variables before any MPI library is initialised."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from hpcddp.errors import UsageError

LAUNCHER_PROGRAMS = ("mpirun", "mpiexec", "orterun", "orted", "prterun", "prted", "hydra_pmi_proxy", "mpiexec.hydra")


@dataclass(frozen=True)
class Launcher:
    name: str
    protocol: Literal["pmix", "pmi", "slurm", "env", "none"]
    rank: int = 0
    size: int | None = 1  # None where the launcher does not say
    local_rank: int = 0
    srun: bool = False


def detect(env: Mapping[str, str] = os.environ) -> Launcher:
    """The innermost launcher wins: torchrun may run under srun or mpirun, and mpirun under Slurm."""

    def number(name: str, default: int = 0) -> int:
        try:
            return int(env.get(name, default))
        except ValueError:
            raise UsageError(f"{name}={env[name]!r} is not a number; unset it, or let the launcher set it.") from None

    # Only torchrun itself sets the second variable; hpcddp exports the first.
    if "TORCHELASTIC_RUN_ID" in env and "TORCHELASTIC_ERROR_FILE" in env:
        return Launcher("torchrun", "env", number("RANK"), number("WORLD_SIZE"), number("LOCAL_RANK"))
    if "OMPI_COMM_WORLD_SIZE" in env:
        rank, size, local = (number(f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK"))
        return Launcher("Open MPI's mpirun", "pmix", rank, size, local)
    if "PMI_SIZE" in env and ("MPI_LOCALRANKID" in env or "SLURM_STEP_NUM_TASKS" not in env):
        return Launcher("MPICH's mpiexec", "pmi", number("PMI_RANK"), number("PMI_SIZE"), number("MPI_LOCALRANKID"))
    if "SLURM_STEP_NUM_TASKS" in env and number("SLURM_STEP_NUM_TASKS") > 1:
        place = number("SLURM_PROCID"), number("SLURM_STEP_NUM_TASKS"), number("SLURM_LOCALID")
        if "PMIX_RANK" in env:
            return Launcher("srun --mpi=pmix", "pmix", *place, srun=True)
        if "PMI_FD" in env:
            return Launcher("srun --mpi=pmi2", "pmi", *place, srun=True)
        return Launcher("srun", "slurm", *place, srun=True)
    if "PMIX_RANK" in env and "SLURM_STEP_NUM_TASKS" not in env:
        return Launcher("a PMIx launcher", "pmix", number("PMIX_RANK"), None)
    if "PMI_RANK" in env and "SLURM_STEP_NUM_TASKS" not in env:
        return Launcher("a PMI launcher", "pmi", number("PMI_RANK"), None)
    if number("WORLD_SIZE", 1) > 1:
        if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in env]:
            raise UsageError(
                f"WORLD_SIZE={env['WORLD_SIZE']} asks for several ranks, but no launcher set {', '.join(missing)}. "
                "Start the job with mpirun, srun or torchrun, or unset WORLD_SIZE to run one rank."
            )
        return Launcher("environment variables", "env", number("RANK"), number("WORLD_SIZE"), number("LOCAL_RANK"))
    return Launcher("no launcher", "none")


def refuse_hidden_launcher() -> None:
    """Stop a process that a launcher started with its variables wiped: each would train alone as rank 0 of 1."""
    import psutil

    for parent in psutil.Process().parents():
        if parent.name().startswith(LAUNCHER_PROGRAMS):
            raise UsageError(
                f"{parent.name()} started this process, but none of its variables arrived, so every process would "
                "be rank 0 of 1. Remove whatever clears the environment (env -i, sudo, a container's --cleanenv)."
            )
        if parent.name() not in ("sh", "bash", "dash", "env", "sudo"):
            return


def at_terminal(launcher: Launcher) -> bool:
    """Whether a person is watching. mpirun gives ranks a pseudo-terminal even when its own output is a file."""
    import psutil

    if launcher.protocol in ("none", "env"):
        return os.isatty(1)
    try:
        for parent in psutil.Process().parents():
            if parent.name().startswith(("mpirun", "mpiexec", "orterun", "prterun")):
                return os.readlink(f"/proc/{parent.pid}/fd/1").startswith(("/dev/pts/", "/dev/tty"))
    except (OSError, psutil.Error):
        pass
    return False
