"""`init()`: the launch and the backend, and their lifetime."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from hpcddp.backends import environment, fabric
from hpcddp.backends.choice import BackendChoice, choose
from hpcddp.backends.hardware import find_hardware
from hpcddp.config.options import DEFAULT_STARTUP_TIMEOUT, Options
from hpcddp.errors import HpcddpError, UsageError, counted
from hpcddp.instances import check_cacheset
from hpcddp.launch import network, stop_file
from hpcddp.launch.job import Job, start_job
from hpcddp.launch.launchers import Launcher, detect
from hpcddp.launch.logs import log

if TYPE_CHECKING:
    import torch

    from hpcddp.backends.base import Backend


class World:
    """This rank's place in the job. `hpcddp.init()` makes it.

    It has `rank` and `size`, the same within its node as `local_rank` and `local_size`, and the rank's `device`.
    """

    def __init__(self, job: Job, backend: "Backend") -> None:
        self.job, self.backend = job, backend  # for hpcddp itself: not part of the public API
        self.rank: int = job.rank
        self.size: int = job.size
        self.local_rank: int = job.topology.local_rank
        self.local_size: int = job.topology.local_size
        self.device: torch.device = backend.device
        self.watches: list[AbstractContextManager[object]] = []  # those still open, which end with the world


@contextmanager
def init(
    *,
    backend: str = "auto",
    transport: str = "auto",
    interface: str | None = None,
    deterministic: bool = False,
    cacheset: str | None = None,
    startup_timeout: float = DEFAULT_STARTUP_TIMEOUT,
) -> Iterator[World]:
    """Join the job, open this rank's device and make torch's default process group. Every rank must call it.

    A process group that you have made already is adopted. The arguments are the `train` options of the same names. An
    exception that leaves the block on some ranks ends the whole job; one that leaves it on all of them can be caught.
    """
    options = Options(
        backend=backend,  # type: ignore[arg-type]
        transport=transport,  # type: ignore[arg-type]
        interface=interface,
        deterministic=deterministic,
        cacheset=cacheset and check_cacheset(cacheset),
        startup_timeout=startup_timeout,
    )
    job = join_job(options)
    with job.guard(), open_world(job, choose_backend(job, options), options) as world:
        yield world


def join_job(options: Options, launcher: Launcher | None = None) -> Job:
    """`launcher` overrules the variables, which a Ray worker inherits from whatever started Ray."""
    fabric.export_fabric(find_hardware(), options.interface)
    dist = sys.modules.get("torch.distributed")
    store = None
    if dist is not None and dist.is_initialized():
        from hpcddp.compat import default_store

        store = default_store()
        launcher = launcher or _launcher_of(dist, store)
    job = start_job(options.interface, options.startup_timeout, store, launcher)
    if job.rank == 0:
        stop_file.watch()
    return job


def _launcher_of(dist: Any, store: Any) -> Launcher:
    """The ranks of a process group that the user made, however it was made."""
    if (found := detect()).name == "torchrun":
        return found
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    os.environ.setdefault("MASTER_ADDR", getattr(store, "host", network.LOOPBACK))
    os.environ.setdefault("MASTER_PORT", str(getattr(store, "port", 0)))
    os.environ["WORLD_SIZE"] = str(dist.get_world_size())
    return Launcher("an existing process group", "env", dist.get_rank(), dist.get_world_size(), found.local_rank)


def choose_backend(job: Job, options: Options) -> BackendChoice:
    """Decide on a backend, check the layout against it and export its environment. No device is opened."""
    choice = job.channel.together(lambda: choose(options.backend, find_hardware()))
    names = job.channel.allgather(choice.name)
    if len(set(names)) > 1:
        odd = next(rank for rank, name in enumerate(names) if name != names[0])
        hosts = job.topology.hosts
        raise UsageError(
            f"{hosts[0]} would use the {names[0]} backend and {hosts[odd]} {names[odd]}; all nodes need the same "
            "one. Ask for nodes of one kind, or give --backend."
        ).on_every_rank()
    job.channel.together(lambda: _check_transport(job, choice, options.transport))
    if choice.name == "cpu":
        environment.export_cpu()
    if choice.name == "xla":
        environment.export_xla()
    if choice.name == "cuda" and options.interface:
        os.environ["NCCL_SOCKET_IFNAME"] = f"={options.interface}"  # without the sign, NCCL takes it for a prefix
    if choice.on_neuron and not job.devices_opened:
        _prepare_neuron(job, choice, options)
    elif options.cacheset and not choice.on_neuron:
        log.warning(f"--cacheset names a Neuron compile cache, which the {choice.name} backend does not use here.")
    return choice


def _check_transport(job: Job, choice: BackendChoice, transport: str) -> None:
    if transport not in ("auto", "mpi", "gloo"):
        raise UsageError(f"transport {transport!r} is unknown; use auto, mpi or gloo.")
    if transport != "auto" and choice.name != "cpu":
        raise UsageError(f"--transport is for the cpu backend, and this job has {choice.name}; drop the option.")
    if transport == "mpi" and job.channel.name == "gloo":
        raise UsageError(
            f"--transport mpi needs an MPI launcher, and {job.launcher.name} started this job; use mpirun or "
            "srun --mpi=pmix, or drop the option."
        )


def _prepare_neuron(job: Job, choice: BackendChoice, options: Options) -> None:
    adopted = "torch.distributed" in sys.modules and sys.modules["torch.distributed"].is_initialized()
    if adopted:  # whoever made the process group has started the runtime with an environment of their own
        return

    def check() -> None:
        if choice.name == "xla" and "torch_xla" in sys.modules:
            raise UsageError(
                "torch_xla was imported before hpcddp.init(), and has taken this process for rank 0 of 1; move the "
                "import, and those of packages that import it, inside the `with hpcddp.init()` block."
            )
        environment.check_placement(choice, job.topology)

    job.channel.together(check)
    if options.cacheset and (setting := environment.overridden_cache(choice)):
        log.warning(f"{setting} is set, and takes the place of --cacheset {options.cacheset}.")
    job.channel.together(lambda: environment.export_neuron(choice, job.host, options.cacheset, options.precompile))
    root = None  # the native stack picks its own
    if choice.name == "xla":
        root = job.channel.on_root(lambda: fabric.free_root(job.meeting.address))
    fabric.export_bootstrap(job.address, options.interface, root)


@contextmanager
def importing() -> Iterator[None]:
    """Importing torch makes a million objects that live for ever, which the collector would scan over and over.

    It still looks at each once, or every rank would keep 7 MB of garbage.
    """
    thresholds, modules = gc.get_threshold(), len(sys.modules)
    gc.set_threshold(10_000, 10**9, 10**9)
    try:
        yield
    finally:
        if len(sys.modules) > modules + 100:
            gc.freeze()
        gc.set_threshold(*thresholds)


@contextmanager
def open_world(job: Job, choice: BackendChoice, options: Options) -> Iterator[World]:
    """Open the device and the process group, and close them afterwards. Every rank must enter it."""
    with job.starting(options.startup_timeout):
        job.progress.mark("importing torch", 0)
        with importing():
            import torch

            from hpcddp.tensors.ties import follow_ties

            follow_ties()
            job.store  # noqa: B018  # rank 0 must be serving before anyone joins by MASTER_ADDR
            module = import_module(f"hpcddp.backends.{choice.name}")
        job.progress.mark(f"opening the {choice.name} backend")
        backend: Backend = getattr(module, f"{choice.name.capitalize()}Backend")(job, choice)
        job.devices_opened = True
        if options.deterministic:
            torch.use_deterministic_algorithms(True)
        backend.open(options.transport, options.deterministic)
        # Accelerators set up their collectives on first use, which is where a closed network shows.
        count = torch.ones(1).to(backend.device)
        backend.all_reduce([count])
        backend.end_step()
        if count.item() != job.size and not environment.extracting_graphs():
            raise UsageError(
                f"a first all-reduce counted {count.item():g} of {counted(job.size, 'rank')}, so gradients would "
                "not be reduced; run `hpcddp doctor` on this allocation."
            )
        job.progress.mark("waiting for the other ranks to start")
        job.channel.barrier()
    world = World(job, backend)
    try:
        yield world
        while world.watches:
            world.watches[-1].__exit__(None, None, None)
    except BaseException as error:
        while world.watches:
            world.watches[-1].__exit__(type(error), error, error.__traceback__)
        # Otherwise peers may be inside a collective, where tearing the group down would hang.
        if isinstance(error, HpcddpError) and error.is_shared:
            backend.close()
        raise
    job.progress.mark("finished")
    job.channel.barrier()
    backend.close()
