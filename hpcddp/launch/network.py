"""This host's IPv4 addresses, and which of rank 0's the other nodes can reach."""

import ipaddress
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from hpcddp.errors import UsageError
from hpcddp.launch.control import Endpoint, ask

LOOPBACK = "127.0.0.1"
_VIRTUAL = ("docker", "virbr", "br-", "veth", "cni", "flannel", "tun", "tap")


def interfaces() -> dict[str, str]:
    """The interface of each address that is up."""
    stats = psutil.net_if_stats()
    return {
        entry.address: name.partition(":")[0]
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and (name not in stats or stats[name].isup)
    }


def addresses_of(interface: str) -> list[str]:
    """Refuses an interface that is not up."""
    known = interfaces()
    if interface not in known.values():
        raise UsageError(
            f"interface {interface!r} is not up with an IPv4 address on {socket.gethostname()}; "
            f"give --interface one of {', '.join(sorted(set(known.values())))}, or drop it."
        )
    return [address for address, name in known.items() if name == interface]


def candidates(interface: str | None) -> list[str]:
    """Addresses to offer other nodes, best first. Host names play no part: they may resolve to 127.0.1.1."""
    known = interfaces()
    offered = list(known) if interface is None else addresses_of(interface)
    usable = [address for address in offered if not ipaddress.ip_address(address).is_loopback]
    if not usable:
        raise UsageError(
            f"{socket.gethostname()} has only loopback addresses{f' on {interface}' if interface else ''}, which "
            "other nodes cannot reach; give --interface the cluster's network."
        )
    return sorted(usable, key=lambda a: (ipaddress.ip_address(a).is_link_local, known[a].startswith(_VIRTUAL)))


def source_address(peer: str) -> str:
    """The address that this host would use to reach `peer`. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return str(probe.getsockname()[0])


def try_endpoints(endpoints: Sequence[Endpoint], token: str) -> list[str | None]:
    """For each endpoint, None if this job answers there, and otherwise why not."""

    def attempt(endpoint: Endpoint) -> str | None:
        try:
            ask(endpoint, token, "hello", timeout=4)
        except OSError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(len(endpoints)) as pool:
        return list(pool.map(attempt, endpoints))


def choose(offered: Sequence[str], trials: dict[str, list[str | None]]) -> str:
    """The first address that every host reached."""
    for index, address in enumerate(offered):
        if all(errors[index] is None for errors in trials.values()):
            return address
    lines = [
        f"  {address} from {host}: {errors[index]}"
        for index, address in enumerate(offered)
        for host, errors in [(host, errors) for host, errors in trials.items() if errors[index]][:4]
    ]
    raise UsageError(
        "no address of rank 0 can be reached from every node:\n" + "\n".join(lines) + "\nOpen TCP between the nodes "
        "(on AWS, in the security group), or give --interface the network that they share."
    )


def listen(address: str, port: int = 0) -> socket.socket:
    """A server socket, by default on any free port."""
    return socket.create_server((address, port), backlog=4096)
