"""Two nodes on a slow link: network namespaces whose cable carries 2 Gbit/s each way, for MPI and gloo alike.

It needs root, iproute2 and Open MPI.
"""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from benchmarks.commands import PYTHON, as_under_torchrun
from benchmarks.groups.steps import LINEARS, arguments
from benchmarks.table import show, versus_steps
from benchmarks.turns import jobs, race, sized
from tests.launching import mpiexec

ADDRESSES = ("10.79.0.1", "10.79.0.2")
RATE = "2gbit"
BATCH = 512  # at which backward takes about as long as sending the model's 34 MB


def command(text):
    subprocess.run(text.split(), check=True)


@contextmanager
def two_nodes(scratch):
    """Gives the words that start one rank on each."""
    names = [f"hpcddp-link-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as stack:
        for name in names:
            command(f"ip netns add {name}")
            stack.callback(command, f"ip netns delete {name}")
        command(f"ip -n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}")
        for name, address in zip(names, ADDRESSES):
            command(f"ip -n {name} address add {address}/24 dev eth0")
            command(f"ip -n {name} link set eth0 up")
            command(f"ip -n {name} link set lo up")
            command(f"tc -n {name} qdisc add dev eth0 root tbf rate {RATE} burst 256kb latency 50ms")
        agent = scratch / "agent"  # in place of ssh
        agent.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {names[1]} unshare --uts sh -c "hostname second; $*"\n')
        agent.chmod(0o755)
        hosts = ["--mca", "plm_rsh_agent", agent, "--host", ",".join(ADDRESSES), "-n", 2]
        yield ["ip", "netns", "exec", names[0], *mpiexec(), *hosts]


def link(scratch):
    if os.geteuid() or "--oversubscribe" not in mpiexec():
        return show("Step on a slow link", "DDP over gloo", "≤ 0.9", "not measured: needs root and Open MPI")
    interface = dict.fromkeys(
        ("OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include", "GLOO_SOCKET_IFNAME"), "eth0"
    )
    flags, named = arguments(LINEARS, sized(BATCH, 16), "adamw")
    with two_nodes(scratch) as launcher:
        peers = [[*launcher, *as_under_torchrun("benchmarks.peers", 2, ADDRESSES[0], port)] for port in (29517, 29518)]
        own = [*launcher, PYTHON, "-m", "benchmarks.ours"]
        with jobs(own, *peers, **interface, BENCHMARK_BUCKET_MB="4") as (own, peer, second_peer):
            size, measure = {"block": 2, "rounds": 5, "turns": 2}, "Step, 8 × Linear(1024) at 2 Gbit/s"
            found = race([(own, flags("--interface eth0")), (peer, named("ddp"))], **size)
            versus_steps(f"{measure}, `ddp`", "DDP over gloo", "≤ 0.9", *found)
            entries = [(own, flags("--interface eth0 --strategy zero1")), (peer, named("ddp"))]
            zero1, ddp, their_zero1 = race([*entries, (second_peer, named("zero1"))], **size)
            versus_steps(f"{measure}, `zero1`", "DDP over gloo", "≤ 0.9", zero1, ddp)
            versus_steps(f"{measure}, `zero1`", "the same with ZeroRedundancyOptimizer", "", zero1, their_zero1)
