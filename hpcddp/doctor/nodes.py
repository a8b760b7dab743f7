"""What each rank can tell of its node without opening a device, and what is wrong with it."""

import math
import os
import resource
from collections.abc import Sequence
from dataclasses import dataclass

from hpcddp.backends.hardware import Hardware, find_hardware
from hpcddp.doctor.table import Row
from hpcddp.errors import counted, format_bytes, name_ranks, name_some
from hpcddp.launch.job import Job
from hpcddp.launch.mpi import library_name
from hpcddp.runs import folder as runs

NEURON_OPEN_FILES = 65535  # what AWS's multi-node samples set


@dataclass(frozen=True)
class Facts:
    """One rank's."""

    host: str
    slurm_name: str
    versions: dict[str, str]
    hardware: Hardware
    memory_lock: float
    open_files: float
    cpu_share: float
    cpus_in_use: int  # by all ranks of its machine
    cpus: int  # of its machine


def own_facts(job: Job) -> Facts:
    """What this rank can tell of its node."""

    def limit(kind: int) -> float:
        soft = resource.getrlimit(kind)[0]
        return math.inf if soft == resource.RLIM_INFINITY else soft

    return Facts(
        host=job.host,
        slurm_name=os.environ.get("SLURMD_NODENAME", job.host) if job.launcher.srun else job.host,
        versions=runs.versions() | ({"mpi": library_name()} if job.channel.name == "mpi" else {}),
        hardware=find_hardware(),
        memory_lock=limit(resource.RLIMIT_MEMLOCK),
        open_files=limit(resource.RLIMIT_NOFILE),
        cpu_share=job.topology.cpu_share,
        cpus_in_use=job.topology.cpus_in_use,
        cpus=os.cpu_count() or 1,
    )


def check_nodes(facts: Sequence[Facts], backend: str) -> list[Row]:
    """`backend` is the one asked for, where none could be chosen."""
    between_nodes = backend != "cpu" and len({each.host for each in facts}) > 1
    neuron = backend != "cpu" and any(each.hardware.neuron_chips for each in facts)
    rdma = between_nodes and any(each.hardware.efas for each in facts)
    return [
        _versions(facts),
        _devices(facts, backend),
        _efa(facts, between_nodes and (neuron or rdma)),
        _memory_lock(facts, rdma),
        _open_files(facts, neuron and between_nodes),
        _cpu_binding(facts),
    ]


def _sides(facts: Sequence[Facts], values: Sequence[str]) -> tuple[str, list[int]]:
    """Who has which value, and the ranks outside the majority: all of them on a tie, and none if they agree."""
    holders: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        holders.setdefault(value, []).append(rank)

    def where(ranks: list[int]) -> str:
        hosts = dict.fromkeys(facts[rank].host for rank in ranks)
        whole = sum(each.host in hosts for each in facts) == len(ranks)
        return name_some(list(hosts)) + ("" if whole else f" ({name_ranks(ranks)})")

    usual = next((value for value, ranks in holders.items() if 2 * len(ranks) > len(values)), None)
    text = " but ".join(f"{value} on {where(ranks)}" for value, ranks in holders.items())
    return text, [rank for rank, value in enumerate(values) if value != usual]


def _versions(facts: Sequence[Facts]) -> Row:
    differences, odd = [], set()
    for name in dict.fromkeys(name for each in facts for name in each.versions):
        text, ranks = _sides(facts, [each.versions.get(name, "missing") for each in facts])
        if ranks:
            differences.append(f"{name} is {text}")
            odd.update(ranks)
    if differences:
        fix = "Give every node the same environment: one on a shared file system, or one image."
        return Row("versions", "failed", "; ".join(differences), fix, sorted(odd))
    listed = ", ".join(f"{name} {version}" for name, version in facts[0].versions.items() if name != "mpi")
    return Row("versions", "passed", f"on every rank: {listed}")


def _devices(facts: Sequence[Facts], backend: str) -> Row:
    def describe(hardware: Hardware) -> str:
        kind = f"{hardware.instance.name} with " if hardware.instance else ""
        if hardware.neuron_chips or hardware.instance:
            return kind + counted(hardware.neuron_chips, "Neuron device")
        return counted(hardware.gpus, "GPU") if hardware.gpus else "no accelerator"

    if backend == "cpu" or not any(f.hardware.neuron_chips or f.hardware.gpus or f.hardware.instance for f in facts):
        return Row("devices", "not_applicable", "the cpu backend needs none" if backend == "cpu" else "none found")
    text, odd = _sides(facts, [describe(each.hardware) for each in facts])
    wanted = {rank: each.hardware.instance.chips for rank, each in enumerate(facts) if each.hardware.instance}
    if short := [rank for rank, chips in wanted.items() if facts[rank].hardware.neuron_chips < chips]:
        fix = "Check the aws-neuronx-dkms driver with neuron-ls, give a container every /dev/neuron*, or replace it."
        return Row("devices", "failed", f"{text}; the type has {wanted[short[0]]}", fix, short)
    if odd:
        # GPU nodes of two sizes can train together, while Neuron's collectives need one shape.
        neuron = any(each.hardware.neuron_chips for each in facts)
        fix = "Ask for nodes of one kind, as with sbatch --constraint."
        return Row("devices", "failed" if neuron else "warning", text, fix, odd)
    return Row("devices", "passed", f"{describe(facts[0].hardware)} on each node")


def _efa(facts: Sequence[Facts], needed: bool) -> Row:
    if not needed:
        return Row("efa", "not_applicable", "this job does not use EFA")
    most = max(1, *(each.hardware.efas for each in facts))
    wanted = [max(1, each.hardware.instance.efas) if each.hardware.instance else most for each in facts]
    if short := [rank for rank, each in enumerate(facts) if each.hardware.efas < wanted[rank]]:
        detail = f"{facts[short[0]].hardware.efas} of {counted(wanted[short[0]], 'EFA device')}"
        fix = "Enable Efa in the cluster's configuration, with every network card attached, and run the EFA installer."
        return Row("efa", "failed", detail, fix, short)
    return Row("efa", "passed", f"{counted(most, 'EFA device')} on each node")


def _memory_lock(facts: Sequence[Facts], needed: bool) -> Row:
    least = min(each.memory_lock for each in facts)
    shown = "unlimited" if least == math.inf else format_bytes(least)
    if not needed:
        return Row("memory_lock", "not_applicable", f"{shown}; only EFA needs more" if least < math.inf else shown)
    if limited := [rank for rank, each in enumerate(facts) if each.memory_lock < math.inf]:
        fix = "Run `ulimit -l unlimited` before the launcher; if that is refused, slurmd needs LimitMEMLOCK=infinity."
        return Row("memory_lock", "failed", f"{shown}, and EFA must lock its buffers", fix, limited)
    return Row("memory_lock", "passed", shown)


def _open_files(facts: Sequence[Facts], neuron_between_nodes: bool) -> Row:
    # Rank 0 has a socket to every rank for the store, the host channel, the process group and a stall's poll.
    needed = 256 + 4 * len(facts)
    advised = max(needed, NEURON_OPEN_FILES * neuron_between_nodes)
    least = min(each.open_files for each in facts)
    if least >= advised:
        return Row("open_files", "passed", "unlimited" if least == math.inf else f"up to {least:,}")
    fix = f"Run `ulimit -n {max(advised, NEURON_OPEN_FILES)}` before the launcher, or have the hard limit raised."
    bar = needed if least < needed else advised
    low = [rank for rank, each in enumerate(facts) if each.open_files < bar]
    if least < needed:
        return Row("open_files", "failed", f"up to {least:,}, and this job needs {needed:,}", fix, low)
    return Row("open_files", "warning", f"up to {least:,}, and AWS advises {advised:,}", fix, low)


def _cpu_binding(facts: Sequence[Facts]) -> Row:
    widen = "mpirun --bind-to none, or srun --cpu-bind=none with a larger --cpus-per-task"
    least = min(each.cpu_share for each in facts)
    if crowded := [rank for rank, each in enumerate(facts) if each.cpu_share < 1]:
        fix = f"Start fewer ranks per node, or give them more CPUs: {widen}."
        return Row("cpu_binding", "warning", f"{least:.2g} of a CPU for each rank", fix, crowded)
    if bound := [rank for rank, each in enumerate(facts) if each.cpu_share < 2 and 2 * each.cpus_in_use <= each.cpus]:
        first = facts[bound[0]]
        detail = f"bound to {first.cpus_in_use} of {first.cpus} CPUs, which loaders and compilers inherit"
        return Row("cpu_binding", "warning", detail, f"Use {widen}.", bound)
    return Row("cpu_binding", "passed", f"at least {counted(int(least), 'CPU')} for each rank")
