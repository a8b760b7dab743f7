import json
import os
import subprocess
import sys

import pytest

from hpcddp.checks.stalls import blame
from hpcddp.errors import UsageError
from hpcddp.launch import network
from hpcddp.launch.control import ControlServer, ask
from hpcddp.launch.launchers import detect
from hpcddp.launch.topology import RankInfo, Topology
from hpcddp.runs import lock

STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "TORCHELASTIC_ERROR_FILE": "e", "RANK": "1", "WORLD_SIZE": "8"}


@pytest.mark.parametrize(
    "env, found",
    [
        ({}, ("none", 0, 1)),
        ({"SLURM_NTASKS": "64", "SLURM_PROCID": "0"}, ("none", 0, 1)),
        (STEP, ("slurm", 3, 4)),
        ({**STEP, "PMIX_RANK": "3"}, ("pmix", 3, 4)),
        ({**STEP, "PMI_FD": "9", "PMI_SIZE": "4"}, ("pmi", 3, 4)),
        ({**STEP, "OMPI_COMM_WORLD_SIZE": "64", "OMPI_COMM_WORLD_RANK": "35", "RANK": "0"}, ("pmix", 35, 64)),
        ({**STEP, "PMI_SIZE": "64", "PMI_RANK": "35", "MPI_LOCALRANKID": "3"}, ("pmi", 35, 64)),
        ({**STEP, "PMIX_RANK": "3", **TORCHRUN}, ("env", 1, 8)),
    ],
)
def test_the_innermost_launcher_wins(env, found):
    launcher = detect(env)
    assert (launcher.protocol, launcher.rank, launcher.size) == found


def test_a_stale_world_size_is_not_one_rank():
    with pytest.raises(UsageError, match="WORLD_SIZE=4 asks for several ranks"):
        detect({"WORLD_SIZE": "4"})


def topology(hosts, rank=0, cpus=lambda rank: (0, 1, 2, 3)):
    return Topology(rank, [RankInfo(host, host, host, cpus(number)) for number, host in enumerate(hosts)])


@pytest.mark.parametrize(
    "hosts, places, in_blocks",
    [
        ("ABAB", [(0, 0, 2), (1, 0, 2), (0, 1, 2), (1, 1, 2)], False),
        ("AAAB", [(0, 0, 3), (0, 1, 3), (0, 2, 3), (1, 0, 1)], True),
    ],
)
def test_local_ranks_follow_placement(hosts, places, in_blocks):
    seen = [topology(hosts, rank) for rank in range(4)]
    assert [(each.node, each.local_rank, each.local_size) for each in seen] == places and seen[
        0
    ].node_by_node is in_blocks


def test_a_rank_gets_its_share_of_the_cpus_that_it_may_use():
    assert topology("AA").cpu_share == 2 and topology("AA", cpus=lambda rank: (rank,)).cpu_share == 1
    assert (topology("A" * 8).cpu_share, topology("A" * 8).threads) == (0.5, 1)


def test_the_first_address_where_this_job_answers_is_chosen():
    closed = network.listen("127.0.0.2")
    servers = [
        ControlServer(network.listen(address), token, {})
        for address, token in [("127.0.0.3", "theirs"), ("127.0.0.4", "ours")]
    ]
    endpoints = [closed.getsockname(), *(each.endpoint for each in servers)]
    closed.close()
    errors, offered = network.try_endpoints(endpoints, "ours"), [address for address, _ in endpoints]
    assert network.choose(offered, {"node2": errors}) == "127.0.0.4"
    with pytest.raises(UsageError, match=r"127.0.0.2 from node2: .*refused\n  127.0.0.3 from node2: something other"):
        network.choose(offered[:2], {"node2": errors})
    for each in servers:
        each.close()
    with pytest.raises(OSError):
        ask(endpoints[2], "ours", "hello", 1)


def test_loopback_is_never_offered_to_other_nodes(monkeypatch):
    monkeypatch.setattr(network, "interfaces", lambda: {"127.0.1.1": "lo", "192.0.2.1": "docker0", "192.0.2.9": "ens5"})
    assert network.candidates(None) == ["192.0.2.9", "192.0.2.1"]
    with pytest.raises(UsageError, match="only loopback"):
        network.candidates("lo")


def status(file, step=5):
    return {"step": step, "phase": "forward and backward", "stack": [[file, 1, "f"]]}


WAITING = status("site-packages/torch/distributed/distributed_c10d.py")


@pytest.mark.parametrize(
    "statuses, code, ranks",
    [
        ([WAITING, status("loader.py"), WAITING, WAITING], "stuck", [1]),
        ([status("model.py", 6), status("loader.py"), WAITING, WAITING], "stuck", [1]),
        ([WAITING, WAITING, None, None], "unreachable", [2, 3]),
        ([WAITING, WAITING, status("torch/autograd/graph.py"), WAITING], "mismatched_collectives", [2]),
        ([WAITING, status("torch/autograd/graph.py")] * 2, "mismatched_collectives", [0, 1, 2, 3]),
        ([WAITING] * 4, "all_waiting", [0, 1, 2, 3]),
    ],
)
def test_a_stall_blames_those_who_stopped(statuses, code, ranks):
    found = blame(topology("AABB"), statuses, 5, 60)
    assert (found.code, found.ranks) == (code, ranks)


def no_locks(*_):
    raise OSError(37, "No locks available")


@pytest.mark.parametrize("locks", [True, False])
def test_a_living_job_holds_its_folder_and_a_dead_one_does_not(tmp_path, monkeypatch, locks):
    if not locks:
        monkeypatch.setattr(lock.fcntl, "flock", no_locks)
    code = f"from hpcddp.runs.lock import *; held = FolderLock(Path({str(tmp_path)!r})); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(UsageError, match=f"process {holder.pid}"):
            lock.FolderLock(tmp_path)
        holder.kill()
    lock.FolderLock(tmp_path).release()
    assert not os.listdir(tmp_path)


def test_a_holder_on_another_machine_is_judged_by_its_heartbeat(tmp_path, monkeypatch):
    monkeypatch.setattr(lock.fcntl, "flock", no_locks)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.05)
    identity = lock._identity
    monkeypatch.setattr(lock, "_identity", lambda: {**identity(), "machine": None, "host": "far"})
    holder = lock.FolderLock(tmp_path)
    with pytest.raises(UsageError, match="on far"):
        lock.FolderLock(tmp_path)
    left = json.dumps({**holder._own, "beat": 1})
    holder.release()
    (tmp_path / "lock").write_text(left)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.3)
    lock.FolderLock(tmp_path).release()
