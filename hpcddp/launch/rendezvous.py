"""How the ranks meet: the address in use, and the store that rank 0 hosts on it."""

import os
import secrets
import socket
import subprocess
import time
import zlib
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from hpcddp.errors import UsageError
from hpcddp.launch import network
from hpcddp.launch.channel import Channel
from hpcddp.launch.control import ControlServer, ask
from hpcddp.launch.launchers import Launcher
from hpcddp.launch.topology import Topology

if TYPE_CHECKING:
    from torch.distributed import Store

STORE_TIMEOUT = timedelta(hours=24)  # the start-up deadline fires first, and says more


@dataclass
class Rendezvous:
    """Rank 0's store. `listener` is its socket, on rank 0, bound from the moment the port was chosen."""

    address: str
    port: int
    listener: socket.socket | None = None

    def open_store(self) -> "Store":
        import torch.distributed as dist

        if self.listener is None:
            return dist.TCPStore(self.address, self.port, timeout=STORE_TIMEOUT)
        self.listener.setblocking(False)
        return dist.TCPStore(
            self.address,
            self.port,
            is_master=True,
            timeout=STORE_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=self.listener.detach(),
        )


def bind_store(address: str) -> Rendezvous:
    """Reserve the port of the store that rank 0 will serve."""
    wanted = os.environ.get("MASTER_PORT", "0")
    try:
        listener = network.listen(address, int(wanted))
    except (OSError, ValueError, OverflowError) as error:
        raise UsageError(
            f"rank 0 cannot listen on {address} at MASTER_PORT={wanted} ({error}). Unset MASTER_PORT, and it takes "
            "a free port."
        ) from None
    return Rendezvous(address, listener.getsockname()[1], listener)


def meet_over(channel: Channel, topology: Topology, interface: str | None) -> Rendezvous:
    """Agree on an address of rank 0 that every node has reached."""
    if len(topology.nodes) == 1:
        address = channel.on_root(lambda: network.addresses_of(interface)[0] if interface else network.LOOPBACK)
    else:
        offered = channel.on_root(lambda: network.candidates(interface))
        token = channel.on_root(lambda: secrets.token_hex(16))
        greeters = [ControlServer(network.listen(each), token, {}) for each in offered if channel.rank == 0]
        endpoints = channel.broadcast([greeter.endpoint for greeter in greeters])
        tries = topology.local_rank == 0 and channel.rank != 0
        trials = channel.gather(network.try_endpoints(endpoints, token) if tries else None)
        for greeter in greeters:
            greeter.close()
        by_host = {topology.hosts[rank]: errors for rank, errors in enumerate(trials) if errors is not None}
        address = channel.on_root(lambda: network.choose(offered, by_host))
    kept: list[Rendezvous] = []

    def bind() -> int:
        kept.append(bind_store(address))
        return kept[0].port

    port = channel.on_root(bind)
    return kept[0] if kept else Rendezvous(address, port)


def environment_has_one_node() -> bool:
    """By torchrun's variables."""
    env = os.environ
    return env.get("LOCAL_WORLD_SIZE") == env["WORLD_SIZE"] or env["MASTER_ADDR"].startswith(("127.", "localhost"))


def meet_by_environment(launcher: Launcher, hosted: bool) -> Rendezvous:
    """The store is at MASTER_ADDR. Rank 0 hosts it, unless torchrun's agent does or it is `hosted` already."""
    name, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    one_node = environment_has_one_node()
    agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    address = network.LOOPBACK if one_node and agent else _resolve(name, "MASTER_ADDR")
    if launcher.rank != 0 or agent or hosted:
        return Rendezvous(address, port)
    # Where its own name resolves to loopback, rank 0 cannot know which address the others will dial.
    meeting = bind_store("0.0.0.0" if address.startswith("127.") and not one_node else address)
    return Rendezvous(address, port, meeting.listener)


def agree_on_round(store: "Store", rank: int, size: int) -> int:
    """How many times ranks have met on this store before. Every rank must call it.

    torchrun keeps its store across restarts, with the addresses of dead ranks in it, and each node counts restarts
    for itself. So each rank asks under a name that no earlier rank had, and rank 0 answers until all have heard.
    """
    if rank:
        store.set(f"hpcddp/asking/{rank}", name := secrets.token_hex(8))
        number = int(store.get(f"hpcddp/answer/{name}"))
        store.add(f"hpcddp/heard/{number}", 1)
        return number
    number = store.add("hpcddp/rounds", 1) - 1
    while store.add(f"hpcddp/heard/{number}", 0) < size - 1:
        for key in (f"hpcddp/asking/{other}" for other in range(1, size)):
            if store.check([key]):
                store.set(f"hpcddp/answer/{store.get(key).decode()}", str(number))
        time.sleep(0.05)
    return number


def meet_under_srun(launcher: Launcher) -> Rendezvous:
    """Without PMI nothing can tell the others a port, so rank 0 takes the first free one of a list that all derive
    from the job's id, and greets there only those who know that id."""
    env = os.environ
    token = "/".join(env.get(name, "0") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"))
    ports = [20000 + (zlib.crc32(token.encode()) + 613 * attempt) % 12000 for attempt in range(8)]
    address = network.LOOPBACK if env.get("SLURM_STEP_NUM_NODES") == "1" else _first_node_address()
    if launcher.rank == 0:
        meeting = bind_store(address)
        for port in ports:
            try:
                ControlServer(network.listen(address, port), token, {"port": lambda: meeting.port})
            except OSError:
                continue
            return meeting
        raise UsageError(f"ports {ports} are all taken on {address}; launch with srun --mpi=pmix, or with mpirun.")
    while True:  # until the start-up deadline
        for port in ports:
            try:
                return Rendezvous(address, ask((address, port), token, "port", timeout=2))
            except OSError:
                continue
        time.sleep(0.2)


def _first_node_address() -> str:
    def scontrol(*words: str) -> str:
        try:
            return subprocess.run(["scontrol", *words], capture_output=True, text=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError) as error:
            raise UsageError(f"cannot find rank 0's node ({error}); launch with srun --mpi=pmix, or mpirun.") from None

    node = scontrol("show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
    if os.environ.get("SLURM_NODEID") != "0":
        return _resolve(scontrol("show", "node", node).partition("NodeAddr=")[2].split()[0], "rank 0's node")
    # The first node's own name may resolve to loopback there, so it takes the address that leads to the second.
    second = scontrol("show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[1]
    peer = _resolve(scontrol("show", "node", second).partition("NodeAddr=")[2].split()[0], "the second node")
    return network.source_address(peer)


def _resolve(name: str, what: str) -> str:
    try:
        return socket.gethostbyname(name)
    except OSError as error:
        raise UsageError(f"{what}, {name!r}, has no IPv4 address ({error}); give a numeric one.") from None


def own_address(meeting: Rendezvous, interface: str | None, one_node: bool) -> str:
    """The address at which peers reach this rank. Also points gloo at its interface, since gloo would otherwise
    take whatever the host name resolves to."""
    if interface:
        address = network.addresses_of(interface)[0]
    else:
        address = network.source_address(meeting.address)
        if address.startswith("127.") and not one_node:
            address = network.candidates(None)[0]
    name = interface or network.interfaces().get(address, "lo")
    if interface or "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = name
    return address
