"""Where the ranks are, and how many CPUs each really has."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class RankInfo:
    """What one rank knows of its own place."""

    node: object  # equal on the ranks that share a node
    host: str
    kernel: str  # containers on one machine are separate nodes that share its CPUs
    cpus: tuple[int, ...]


def kernel_id() -> str:
    """The same for all processes on one machine, whatever their host names."""
    path = Path("/proc/sys/kernel/random/boot_id")
    return path.read_text().strip() if path.exists() else os.uname().nodename


def own_rank_info(node: object = None) -> RankInfo:
    """Where this rank runs, and on which CPUs."""
    host, kernel = os.uname().nodename, kernel_id()
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return RankInfo((host, kernel) if node is None else node, host, kernel, tuple(sorted(cpus)))


def cpu_quota() -> float:
    """CPUs' worth of time that a container's control group allows all of its processes."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    except (OSError, ValueError):  # no such group, or "max"
        return float("inf")


class Topology:
    def __init__(self, rank: int, ranks_info: list[RankInfo], quota: float = float("inf")) -> None:
        members: dict[object, list[int]] = {}
        for other, info in enumerate(ranks_info):
            members.setdefault(info.node, []).append(other)
        mine = ranks_info[rank]
        self.nodes = list(members.values())
        self.hosts = [info.host for info in ranks_info]
        self.node = list(members).index(mine.node)
        self.local_rank = members[mine.node].index(rank)
        self.local_size = len(members[mine.node])
        self.cpus = mine.cpus
        sharers = Counter(cpu for info in ranks_info if info.kernel == mine.kernel for cpu in info.cpus)
        self.cpus_in_use = len(sharers)
        self.machine_ranks = sum(info.kernel == mine.kernel for info in ranks_info)
        self.cpu_share = round(min(sum(1 / sharers[cpu] for cpu in mine.cpus), quota / self.local_size), 6)

    @property
    def threads(self) -> int:
        """Compute threads for this rank: its share of the CPUs, counting each core once."""
        per_core = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1)
        return max(1, int(self.cpu_share / max(1, per_core)))

    @property
    def node_by_node(self) -> bool:
        return all(ranks[-1] - ranks[0] + 1 == len(ranks) for ranks in self.nodes)

    def hosts_of(self, ranks: list[int]) -> list[str]:
        return list(dict.fromkeys(self.hosts[rank] for rank in ranks))
