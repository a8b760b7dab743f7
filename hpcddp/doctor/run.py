"""The order of the checks, and what becomes of the table when the backend fails under them."""

import re
from collections.abc import Callable

from hpcddp.backends.choice import BackendChoice, check_supported
from hpcddp.backends.environment import extracting_graphs
from hpcddp.config.options import Options
from hpcddp.config.settings import EngineConfig
from hpcddp.doctor.nodes import check_nodes, own_facts
from hpcddp.doctor.output import check_output
from hpcddp.doctor.table import Row, Table
from hpcddp.errors import HpcddpError, UsageError, counted
from hpcddp.launch.failures import Failure
from hpcddp.launch.job import Job
from hpcddp.launch.mpi import library_name
from hpcddp.world import choose_backend, open_world

_BACKEND_FIX = "Check the driver, the backend's packages, and the network between the nodes."


def examine(job: Job, options: Options, show: Callable[[Table], None]) -> int:
    """Every rank must call it, inside `job.guard()`. Rank 0 shows the table, even if the backend ends the job."""
    choice: BackendChoice | UsageError
    try:
        choice = choose_backend(job, options)  # first, since it raises the limits as it would for training
    except UsageError as error:
        choice = error
    facts = job.channel.allgather(own_facts(job))
    table = Table([each.host for each in facts], [each.slurm_name for each in facts])
    table.add(_launcher(job), check_output(job, options.out))

    def cut_short(failure: Failure) -> None:
        table.add(_backend_failure(failure.message, [] if failure.everywhere else [failure.rank]))
        table.cut_short = failure.status
        show(table)

    if isinstance(choice, UsageError):
        table.add(*check_nodes(facts, options.backend), _backend_failure(str(choice), []))
    else:
        table.backend = choice.name
        table.add(*check_nodes(facts, choice.name))
        # A rank that fails or hangs alone leaves its peers in a collective, where only this hook still runs.
        job.on_failure = cut_short
        _examine_backend(job, choice, options, table)
        job.on_failure = None
    if job.rank == 0:
        show(table)
    job.channel.barrier()
    return table.exit_status


def _launcher(job: Job) -> Row:
    """A launcher and an MPI library that disagree are refused before the ranks meet."""
    layout = f"{counted(job.size, 'rank')} on {counted(len(job.topology.nodes), 'node')}"
    if job.channel.name == "none":
        return Row("launcher", "not_applicable", "one rank, with no launcher")
    where = f"; rank 0 is at {job.meeting.address}"
    if job.channel.name == "mpi":
        return Row("launcher", "passed", f"{job.launcher.name} and {library_name()} agree on {layout}{where}")
    detail = f"{job.launcher.name} started {layout}, which talk over gloo{where}"
    if job.launcher.srun:
        return Row("launcher", "warning", detail, "For MPI, pick a PMI from `srun --mpi=list`, or use mpirun.")
    return Row("launcher", "passed", detail)


def _examine_backend(job: Job, choice: BackendChoice, options: Options, table: Table) -> None:
    def check_settings() -> None:
        check_supported(choice, job.size, EngineConfig())
        if choice.on_neuron and extracting_graphs():
            raise UsageError("graphs return zeros under NEURON_EXTRACT_GRAPHS_ONLY; drop neuron_parallel_compile.")

    try:
        job.channel.together(check_settings)
        with open_world(job, choice, options) as world, job.starting(options.startup_timeout):
            from hpcddp.doctor.collectives import check_collectives
            from hpcddp.doctor.cores import check_cores

            backend = world.backend
            transport = "MPI" if backend.transport == "mpi4py" else backend.transport
            over = f" over {transport}" * (transport != choice.name)
            table.add(Row("backend", "passed", f"{choice.name}{over} ({choice.reason})"))
            table.add(*check_cores(backend))
            row, table.timings = check_collectives(backend)
            table.add(row)
    except HpcddpError as error:
        if not error.is_shared:
            raise
        table.add(_backend_failure(str(error), []))
    except Exception as error:  # vendors' runtimes raise whatever they like, and here it is a finding
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise UsageError(
            f"the {choice.name} backend failed in {job.progress.phase!r} with {type(error).__name__}: {reason}.\n"
            + _BACKEND_FIX
        ) from error


def _backend_failure(message: str, ranks: list[int]) -> Row:
    """hpcddp's messages give the fault first, and then its fix."""
    if message.endswith(_BACKEND_FIX):
        return Row("backend", "failed", message.removesuffix(_BACKEND_FIX).strip(), _BACKEND_FIX, ranks)
    detail, *rest = re.split(r"\.\s" if re.search(r"\.\s", message) else r";\s", message, maxsplit=1)
    fix = rest[0] if rest and "hpcddp doctor" not in rest[0] else _BACKEND_FIX
    return Row("backend", "failed", detail, fix[0].upper() + fix[1:], ranks)
