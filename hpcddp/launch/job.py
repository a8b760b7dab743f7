"""This process's place in the job. There is one `Job` for the life of the process, as there is one MPI_Init."""

import atexit
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from hpcddp.config.options import MAX_RANKS
from hpcddp.errors import EXIT_STALL, HpcddpError, StallError, UsageError, counted, name_ranks
from hpcddp.launch import exits, mpi, network, rendezvous
from hpcddp.launch.channel import Channel
from hpcddp.launch.control import ControlServer, Endpoint, ask
from hpcddp.launch.deadline import deadline
from hpcddp.launch.failures import GRACE_SECONDS, Failure, FailureRegister
from hpcddp.launch.launchers import Launcher, detect, refuse_hidden_launcher
from hpcddp.launch.logs import log, start_logging
from hpcddp.launch.progress import Progress
from hpcddp.launch.topology import Topology, cpu_quota, own_rank_info

if TYPE_CHECKING:
    from torch.distributed import Store

_job: "Job | None" = None


def start_job(
    interface: str | None, timeout: float, group_store: "Store | None" = None, known: Launcher | None = None
) -> "Job":
    """Meet the other ranks, the first time. `group_store` is the store of a process group that someone else made."""
    global _job
    if _job is None:
        launcher = known or detect()

        def expired() -> None:
            message = (
                f"the ranks did not meet within {timeout:g} s under {launcher.name}. Check that every node started "
                "and that TCP is open between them, or raise --startup-timeout."
            )
            os._exit(exits.report_exit(StallError(message)))

        with deadline(timeout, expired):
            _job = Job(launcher, interface, group_store)
    return _job


class Job:
    def __init__(self, launcher: Launcher, interface: str | None, group_store: "Store | None") -> None:
        if (launcher.size or 0) > MAX_RANKS:
            raise UsageError(f"{launcher.size} ranks is over the limit of {MAX_RANKS:,}; start fewer.").on_every_rank()
        start_logging(launcher.rank)
        self.launcher = launcher
        self.progress = Progress()
        self.out: Path | None = None
        self.devices_opened = False
        self.on_failure: Callable[[Failure], None] | None = None  # runs on rank 0, perhaps on another thread
        self._pid, self._stores, self._group_store = os.getpid(), 0, group_store
        self._round, self._quitting = 0, False
        self._connect(interface)
        self.rank, self.size = self.channel.rank, self.channel.size
        self.host = self.topology.hosts[self.rank]
        self.channel.crowded = self.channel.any(self.topology.cpu_share < 1)
        self._token = self.channel.on_root(lambda: secrets.token_hex(16))
        self._register = FailureRegister(self.size, self.record_failure)
        handlers: dict[str, Callable[..., Any]] = {
            "status": self.progress.status,
            "fail": self._register.claim,
            "quit": self._quit,
        }
        self.control = ControlServer(network.listen(self.address), self._token, handlers)
        self._endpoints: list[Endpoint] = self.channel.allgather(self.control.endpoint)
        self._export()
        self._warn_of_idle_hardware()
        self._excepthook, sys.excepthook = sys.excepthook, self._uncaught
        atexit.register(self._leave)

    def _connect(self, interface: str | None) -> None:
        launcher = self.launcher
        if launcher.protocol == "none":
            refuse_hidden_launcher()
        use_mpi = launcher.protocol in ("pmi", "pmix") and self._group_store is None
        if launcher.srun and not (use_mpi and _mpi_is_usable(launcher)):
            use_mpi = False
            log.info(
                f"{launcher.name} offers no PMI that the MPI library speaks, so ranks come from Slurm's variables "
                "and gloo carries their messages. For MPI, see `srun --mpi=list`, or use mpirun."
            )
        self.channel: Channel
        if use_mpi or launcher.protocol == "none":
            self.channel = mpi.MpiChannel(launcher) if use_mpi else Channel()
            self._find_topology(getattr(self.channel, "first_on_node", None))
            self.meeting = rendezvous.meet_over(self.channel, self.topology, interface)
            one_node = len(self.topology.nodes) == 1
            self.address = self.channel.together(lambda: rendezvous.own_address(self.meeting, interface, one_node))
            return
        env = os.environ
        if launcher.srun:
            self.meeting = rendezvous.meet_under_srun(launcher)
            one_node = env.get("SLURM_STEP_NUM_NODES") == "1"
            # The channel imports torch, which loads a Neuron plug-in that reads these.
            env.update(RANK=str(launcher.rank), WORLD_SIZE=str(launcher.size), LOCAL_RANK=str(launcher.local_rank))
        else:
            self.meeting = rendezvous.meet_by_environment(launcher, hosted=self._group_store is not None)
            one_node = rendezvous.environment_has_one_node()
        self.address = rendezvous.own_address(self.meeting, interface, one_node)
        from hpcddp.launch.gloo import GlooChannel

        if launcher.name == "torchrun":
            self._round = rendezvous.agree_on_round(self.store, launcher.rank, launcher.size or 1)
        self.channel = GlooChannel(self.new_store(), launcher.rank, launcher.size or 1)
        if launcher.name == "torchrun":  # a node does not count a restart that another node caused
            counts = self.channel.allgather(int(env.get("TORCHELASTIC_RESTART_COUNT", 0)))
            env["TORCHELASTIC_RESTART_COUNT"] = str(max(self._round, *counts))
        self._find_topology(None)

    def _find_topology(self, node: object) -> None:
        self.topology = Topology(self.channel.rank, self.channel.allgather(own_rank_info(node)), cpu_quota())

    def _export(self) -> None:
        """Set what torchrun would, over whatever the environment said."""
        topology = self.topology
        variables = {
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": topology.local_rank,
            "LOCAL_WORLD_SIZE": topology.local_size,
            "GROUP_RANK": topology.node,
            "GROUP_WORLD_SIZE": len(topology.nodes),
            "ROLE_RANK": self.rank,
            "ROLE_WORLD_SIZE": self.size,
            "MASTER_ADDR": self.meeting.address,
            "MASTER_PORT": self.meeting.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        if self.launcher.name != "torchrun":
            run_id = self.channel.on_root(lambda: secrets.token_hex(8))
            variables |= {"TORCHELASTIC_RUN_ID": run_id, "TORCHELASTIC_RESTART_COUNT": 0, "ROLE_NAME": "default"}
            variables |= {"TORCHELASTIC_MAX_RESTARTS": 0}
        os.environ.update({name: str(value) for name, value in variables.items()})
        if "OMP_NUM_THREADS" not in os.environ:
            os.environ["OMP_NUM_THREADS"] = str(topology.threads)
            if "torch" in sys.modules:
                sys.modules["torch"].set_num_threads(topology.threads)
        if self.channel.crowded:
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

    def _warn_of_idle_hardware(self) -> None:
        tasks = os.environ.get("SLURM_NTASKS", "1")
        if self.launcher.protocol == "none" and tasks != "1":
            log.warning(f"this allocation has {tasks} tasks, but one rank is running; launch with srun or mpirun.")
        used, cpus = self.topology.cpus_in_use, os.cpu_count() or 1
        if self.launcher.name.startswith("Open MPI") and 2 * used <= cpus and cpus > 2:
            log.warning(f"the ranks on {self.host} are bound to {used} of its {cpus} CPUs; add mpirun --bind-to none.")

    @cached_property
    def store(self) -> "Store":
        """Rank 0 serves it from its first use."""
        return self._group_store if self._group_store is not None else self.meeting.open_store()

    def new_store(self) -> "Store":
        """An empty corner of the store, the same on every rank."""
        import torch.distributed as dist

        self._stores += 1
        return dist.PrefixStore(f"hpcddp/{self._round}/{self._stores}", self.store)

    def first_reason(self, own: str | None) -> str | None:
        """The first that any rank gives, with those ranks unless they are all. Every rank must call it."""
        found = self.channel.allgather(own)
        ranks = [rank for rank, reason in enumerate(found) if reason]
        if len(ranks) in (0, len(found)):
            return found[0]
        return f"{found[ranks[0]]} [{name_ranks(ranks)}; the first is on {self.topology.hosts[ranks[0]]}]"

    def poll(self, ranks: Iterable[int], operation: str = "status", timeout: float = 3, **arguments: Any) -> list[Any]:
        """Each rank's answer, or None where none came. Safe on any thread."""

        def one(rank: int) -> Any:
            try:
                return ask(self._endpoints[rank], self._token, operation, timeout, **arguments)
            except OSError:
                return None

        with ThreadPoolExecutor(256) as pool:
            return list(pool.map(one, ranks))

    @contextmanager
    def starting(self, timeout: float) -> Iterator[None]:
        """End the job, saying where each rank was, unless the block finishes in time."""

        def expired() -> None:
            time.sleep(0 if self.rank == 0 else 10)  # rank 0 speaks, if it can
            phases: dict[str, list[int]] = {}
            for rank, status in enumerate(self.poll(range(self.size))):
                phases.setdefault(status["phase"] if status else "no answer", []).append(rank)
            where = "; ".join(f"{name_ranks(ranks)}: {phase}" for phase, ranks in phases.items())
            message = (
                f"start-up did not finish within {timeout:g} s ({where}). Check that the nodes can reach each other "
                "(on AWS, that the security group admits EFA traffic), or raise --startup-timeout."
            )
            exits.print_failure(StallError(message))
            self.record_failure(Failure(self.rank, self.host, EXIT_STALL, message, everywhere=True, stalled=True))
            self.abort(EXIT_STALL)

        with deadline(timeout, expired):
            yield

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Let an exception out only if every rank is leaving with one. Otherwise print it and end the job."""
        try:
            yield
        except BaseException as error:
            if os.getpid() == self._pid and not exits.is_settled(error):
                self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        status, message = exits.exit_status(error), exits.describe(error)[-20_000:]
        if getattr(error, "is_shared", False) or self.size == 1:
            if self.rank == 0:
                self.record_failure(Failure(0, self.host, status, message, everywhere=True))
            exits.mark_settled(error, self.rank == 0)
            return
        if self._quitting:  # this is only the loss of a peer that quit first
            time.sleep(5)
        where = f"rank {self.rank} on {self.host}"
        claim = {"rank": self.rank, "host": self.host, "status": status, "message": message}
        try:
            verdict = ask(self._endpoints[0], self._token, "fail", GRACE_SECONDS + 2, **claim)
        except OSError:
            exits.print_failure(error, f"{where} (rank 0 on {self.topology.hosts[0]} does not answer)")
            self.abort(status or 1)
        speaker, alike = verdict["speaker"] == self.rank, verdict["alike"]
        if alike > 1:
            where += f", and {counted(alike - 1, 'other rank')} in the same way,"
        if verdict["everyone"]:
            exits.mark_settled(error, speaker, "" if alike == self.size and isinstance(error, HpcddpError) else where)
            return
        if speaker:
            exits.print_failure(error, where)
        else:
            time.sleep(3)  # the speaker is about to end the job
        self.abort(verdict["status"])

    def record_failure(self, failure: Failure) -> None:
        exits.write_status(failure.status, self.out)
        if self.on_failure is not None:
            self.on_failure(failure)

    def abort(self, status: int) -> NoReturn:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # launchers drop output that they have not yet forwarded
        if self.channel.name == "gloo":  # no launcher can be relied on to end the others promptly
            self.poll((rank for rank in range(self.size) if rank != self.rank), "quit", 1, status=status)
        self.channel.abort(status)

    def _quit(self, status: int) -> None:
        self._quitting = True
        time.sleep(0.5)  # until every rank has been told, so that none takes this exit for a failure
        os._exit(status)

    def _uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != self._pid:
            return self._excepthook(kind, error, trace)
        # torch.distributed's hook calls this one with stderr in a buffer, which it drops when this one exits.
        with redirect_stderr(sys.__stderr__):
            if not exits.is_settled(error):
                self._fail(error)
            raise SystemExit(exits.report_exit(error))

    def _leave(self) -> None:
        """No rank exits before all have printed what they had to: its exit could get the others killed."""
        if os.getpid() == self._pid:
            sys.stdout.flush()
            self.progress.mark("finished")
            self.channel.barrier()
            self.channel.close()
            exits.wait_for_gloo_threads()


def _mpi_is_usable(launcher: Launcher) -> bool:
    try:
        return mpi.speaks(launcher)
    except UsageError:
        return False
