"""`hpcddp train` as a Ray Train job. docs/launchers.md describes it."""

import difflib
import json
import os
import socket
import tempfile
import time
from argparse import ArgumentTypeError
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import ray.train
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.xla import TorchXLAConfig

from hpcddp.backends import environment, fabric
from hpcddp.backends.choice import choose
from hpcddp.backends.hardware import find_hardware
from hpcddp.config.flags import converter, field_types
from hpcddp.config.options import MAX_RANKS, Options, flag
from hpcddp.errors import Finding, ParityError, UsageError
from hpcddp.instances import check_layout, find_instance
from hpcddp.launch import exits, network
from hpcddp.launch.job import Job
from hpcddp.launch.launchers import Launcher
from hpcddp.launch.logs import log, start_logging
from hpcddp.runs import folder as runs
from hpcddp.training.startup import train
from hpcddp.workloads import loading
from hpcddp.world import join_job

__all__ = ["torch_trainer"]

# Each report holds every worker until Ray's controller next polls them, which it does every 2 s.
_REPORT_SECONDS = 10.0
_PROCESS_GROUPS = {"cpu": "gloo", "cuda": "nccl", "neuron": "neuron"}


def torch_trainer(
    workload: Any = "mlp",
    *,
    num_workers: int,
    instance_type: str | None = None,
    run_config: ray.train.RunConfig | None = None,
    on_parity_failure: Literal["warn", "raise"] = "warn",
    **options: Any,
) -> TorchTrainer:
    """A `TorchTrainer` that trains `workload` with one rank on each of `num_workers` Ray workers.

    `workload` is what `--workload` takes, or an instance. `options` are train's, with underscores, and the fields of
    a workload that is given by name. `instance_type` names Trainium nodes; without it the workers use CPUs, or one
    GPU each with `backend="cuda"`. After a failed check `fit()` warns and returns a result whose status is
    "parity_failed", or with `on_parity_failure="raise"` raises `ParityError`. Any other failure raises Ray's
    `TrainingFailedError`.

    `result.metrics` has the last line of metrics.jsonl and every key of result.json. `result.checkpoint` has copies of
    those files, of config.json, and of model.h5 if the run passed. Callbacks get a line at most every 10 s, since a
    report holds up the workers.
    """
    if on_parity_failure not in ("warn", "raise"):
        raise UsageError(f"on_parity_failure={on_parity_failure!r} is unknown; use 'warn' or 'raise'.")
    if type(num_workers) is not int or not 1 <= num_workers <= MAX_RANKS:
        raise UsageError(f"num_workers={num_workers!r} is not a number of ranks; give 1 to {MAX_RANKS:,}.")
    settings, fields = _split_options(workload, options)
    _place(settings, num_workers, instance_type)
    config: TorchConfig
    if settings.backend == "xla":
        # Ray extracts and compiles the graphs itself.
        config = _XlaConfig(neuron_parallel_compile=settings.precompile, options=settings)
        settings.precompile = False
    else:
        config = _Config(backend=_PROCESS_GROUPS[settings.backend], options=settings)
    scaling = ray.train.ScalingConfig(
        num_workers=num_workers,
        use_gpu=settings.backend == "cuda",
        resources_per_worker={"neuron_cores": 1} if instance_type else None,
    )
    trainer = _Trainer(
        partial(_work, options=settings, workload=workload, fields=fields),
        torch_config=config,
        scaling_config=scaling,
        run_config=run_config,
    )
    trainer.on_parity_failure = on_parity_failure
    return trainer


class _Trainer(TorchTrainer):
    """Workers end normally after a failed check, because Ray retries workers that raise and keeps no result."""

    on_parity_failure = "warn"

    def fit(self) -> ray.train.Result:
        """Train, and see that a failed check does not go unnoticed."""
        result = super().fit()
        metrics = result.metrics or {}
        if metrics.get("status") == "parity_failed":
            error = ParityError([Finding(**finding) for finding in metrics["findings"]])
            if self.on_parity_failure == "raise":
                raise error
            start_logging(0)
            log.warning(
                f"{error}\nDO NOT USE THIS RUN: fit() returns, but {metrics['out']} has no verified weights. "
                "Give on_parity_failure='raise' to make this an exception."
            )
        return result


def _split_options(workload: Any, given: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Train's options, checked as its command line checks them, and the workload's fields."""
    if isinstance(workload, type):
        raise UsageError(f"the workload is the class {workload.__name__}; give an instance, {workload.__name__}().")
    named = isinstance(workload, str)
    cls = loading.load_class(workload) if named else type(workload)
    loading.check_workload(cls)
    types, values, fields = field_types(Options), {}, {}
    if named:
        types = {name: hint for name, hint in types.items() if name in loading.core_option_names(cls)}
    known = [*types, *(field_types(cls) if named else ())]
    for name, value in given.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]}?" if close else "see `hpcddp --help`."
            if name in field_types(cls):
                hint = f"set it on the {cls.__name__} that you pass."
            raise UsageError(f"{name} is not an option of train; {hint}")
        if name not in types:
            fields[name] = value
        elif value is not None:
            try:
                values[name] = converter(types[name])(str(value))
            except ArgumentTypeError as error:
                raise UsageError(f"{name}: {error}; give what {flag(name)} takes.") from None
    options = Options(workload=workload if named else cls.__name__, **values)
    if named:
        try:
            cls(**fields)
        except TypeError as error:
            raise UsageError(f"{error}; pass the workload's fields by name.") from None
    # Ray's workers run in a folder of their own.
    options.out = str(Path(options.out or runs.new_folder()).expanduser().absolute())
    options.resume_from = options.resume_from and os.path.abspath(options.resume_from)
    options.init_from = options.init_from and os.path.abspath(os.path.expanduser(options.init_from))
    if options.workload.rpartition(":")[0].endswith(".py"):
        options.workload = os.path.abspath(options.workload)
    return options, fields


def _place(options: Options, num_workers: int, instance_type: str | None) -> None:
    """Settle the backend here, since Ray makes the process group before any worker could look at its devices."""
    instance = None if instance_type is None else find_instance(instance_type)
    if options.backend == "auto":
        options.backend = instance.backend if instance else "cpu"  # type: ignore[assignment]
    if (options.backend in ("xla", "neuron")) != (instance is not None):
        fix = "drop one of them" if instance else "add one, such as instance_type='trn1.32xlarge'"
        raise UsageError(f"backend={options.backend!r} does not go with instance_type={instance_type!r}; {fix}.")
    if options.transport == "mpi":
        raise UsageError("transport='mpi' needs an MPI launcher, and Ray's workers talk over gloo; drop the option.")
    if options.precompile and options.backend != "xla":
        raise UsageError(f"precompile is for the xla backend, and this job has {options.backend}; drop it.")
    if instance:
        whole, rest = divmod(num_workers, instance.ranks)
        check_layout(instance, options.backend, [instance.ranks] * whole + [rest] * bool(rest))


def _own_cores() -> tuple[str, str]:
    return ray.get_runtime_context().get_node_id(), os.environ.get("NEURON_RT_VISIBLE_CORES", "")


def _free_root(interface: str | None) -> str:
    return fabric.free_root(network.addresses_of(interface)[0] if interface else ray.util.get_node_ip_address())


def _export(options: Options, cores: Sequence[tuple[str, str]], root: str | None) -> None:
    """What `train` exports for itself under other launchers, before the process group and the runtime start."""
    hardware, address = find_hardware(), ray.util.get_node_ip_address()
    fabric.export_fabric(hardware)
    if options.interface:
        network.addresses_of(options.interface)
        os.environ["GLOO_SOCKET_IFNAME"] = options.interface
    elif address in network.interfaces():  # the host's name may resolve to loopback
        os.environ.setdefault("GLOO_SOCKET_IFNAME", network.interfaces()[address])
    choice = choose(options.backend, hardware)
    if choice.on_neuron:
        environment.export_neuron(choice, socket.gethostname(), options.cacheset, False)
        fabric.export_bootstrap(address, options.interface, root)
        # Ray shows a worker only its own core, and torch_xla wants the node's list, to index by local rank.
        node = _own_cores()[0]
        listed = {int(core) for where, own in cores if where == node for core in own.split(",") if core}
        if choice.name == "xla" and listed:
            os.environ["NEURON_RT_VISIBLE_CORES"] = ",".join(map(str, sorted(listed)))


class _Exporting:
    def on_start(self, workers: Any, config: Any) -> None:
        options = config.options
        root = workers.execute_single(0, _free_root, options.interface) if options.backend == "xla" else None
        workers.execute(_export, options, workers.execute(_own_cores), root)
        super().on_start(workers, config)  # type: ignore[misc]


@dataclass
class _Config(TorchConfig):
    options: Options | None = None

    @property
    def backend_cls(self) -> type:
        return type("Backend", (_Exporting, super().backend_cls), {})


@dataclass
class _XlaConfig(_Config, TorchXLAConfig):
    pass


def _work(_: object = None, *, options: Options, workload: Any, fields: dict[str, Any]) -> None:
    context = ray.train.get_context()
    place = context.get_world_rank(), context.get_world_size(), context.get_local_rank()
    job = join_job(options, Launcher("Ray Train", "env", *place))
    latest: dict[str, Any] = {}
    reported = -float("inf")

    def load() -> Any:
        return loading.load_class(options.workload)(**fields) if isinstance(workload, str) else workload

    def listen(line: dict[str, Any]) -> None:
        nonlocal latest, reported
        latest = line
        if job.channel.any(time.monotonic() - reported > _REPORT_SECONDS):  # all workers must report together
            ray.train.report(line)
            reported = time.monotonic()

    try:
        with job.guard():
            train(job, options, load, listen)
    except ParityError as error:
        exits.report_exit(error)
    if job.out is not None:  # a pass that only extracts graphs has no folder
        _report_verdict(job, job.out, latest)


def _report_verdict(job: Job, out: Path, latest: dict[str, Any]) -> None:
    """Ray's result keeps only the metrics that come with a checkpoint."""
    result = job.channel.on_root(lambda: json.loads((out / "result.json").read_text()))
    names = ["config.json", "result.json", "metrics.jsonl", *["model.h5"] * (result["status"] == "ok")]
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if job.rank == 0:
            for name in names:
                if (out / name).exists():
                    Path(folder, name).symlink_to(out / name)
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report({**latest, **result, "out": str(out)}, checkpoint)
