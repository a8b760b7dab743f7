"""Measurements whose contenders share one launch. Rank 0 prints the rounds' seconds as JSON."""

import hashlib
import json
import os
import random
import resource
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import hpcddp
from benchmarks.turns import pin
from benchmarks.workloads import Linears
from hpcddp.checkpointing.saving import Saver
from hpcddp.checks.engine_subject import EngineSubject
from hpcddp.checks.monitor import Monitor
from hpcddp.cli import main
from hpcddp.config.options import Options
from hpcddp.config.settings import CheckConfig
from hpcddp.launch.launchers import detect
from hpcddp.record import Record
from hpcddp.world import join_job


def interleave(world, contenders, rounds, after=lambda: None):
    seconds = {name: [] for name in contenders}
    order = random.Random(0)  # so that none always runs in the wake of the same other
    for _ in range(rounds + 1):
        for name, contender in order.sample(list(contenders.items()), len(contenders)):
            world.job.channel.barrier()
            began = time.perf_counter()
            contender()
            world.backend.synchronize()
            seconds[name].append(max(world.job.channel.allgather(time.perf_counter() - began)))
            after()
    return {name: times[1:] for name, times in seconds.items()}


def checked_engine(world, model, optimizer):
    engine = hpcddp.parallelize(world, model, loss=nn.functional.mse_loss, optimizer=optimizer)
    return engine, Monitor(Record(world.job, "cpu", "ddp"), EngineSubject(engine), CheckConfig())


def check(world):
    """200 MB of weights."""
    engine, monitor = checked_engine(
        world, Linears(1024, 48).model(), lambda model: torch.optim.SGD(model.parameters())
    )
    state = engine.model.state_dict()

    def save_and_compare():
        torch.save(state, f"{world.rank}.pt")
        dist.barrier()
        for rank in range(1, world.size) if world.rank == 0 else ():
            first, other = torch.load("0.pt"), torch.load(f"{rank}.pt")
            assert all(torch.equal(first[name], other[name]) for name in first)

    def sha1():
        own = torch.tensor([list(hashlib.sha1(each.numpy()).digest()) for each in state.values()], dtype=torch.uint8)
        everyone = [torch.empty_like(own) for _ in range(world.size)]
        dist.all_gather(everyone, own)
        assert all(torch.equal(own, each) for each in everyone)

    contenders = {"ours": lambda: monitor.check_now(), "pass": lambda: [each.sum() for each in state.values()]}
    return interleave(world, contenders | {"sha1": sha1, "save": save_and_compare}, 21)


def checkpoint(world):
    """1 GB of weights and Adam's state."""
    engine, monitor = checked_engine(
        world, Linears(2048, 20).model(), lambda model: torch.optim.Adam(model.parameters())
    )
    engine.forward_backward(torch.randn(2, 2048), torch.randn(2, 2048))
    engine.step()
    saver = Saver(engine, Path("checkpoints").absolute(), 1)
    publishing = []

    def ours():
        engine.skip()
        monitor.check_now()
        monitor.check_devices()
        saver.begin({}, overlap=True)

    def finish_writing():
        while world.job.channel.any(saver.busy):  # training would go on here
            time.sleep(0.05)
        if saver.pending:
            began = time.perf_counter()
            saver.publish()
            publishing.append(time.perf_counter() - began)
            saver.settle()
        Path("plain.pt").unlink(missing_ok=True)

    def plain():
        if world.rank == 0:
            torch.save([engine.model.state_dict(), engine.optimizer.state_dict()], "plain.pt")

    seconds = interleave(world, {"ours": ours, "save": plain}, 5, finish_writing)
    return seconds | {"ours": [one + other for one, other in zip(seconds["ours"], publishing[1:])]}


def collectives(world):
    gloo, contenders = dist.new_group(backend="gloo"), {}
    for label, tensor, repeats in (("1 KB", torch.zeros(256), 50), ("32 MB", torch.zeros(8 << 20), 2)):
        for name, group in (("mpi", None), ("gloo", gloo)):
            contenders[f"{name} {label}"] = lambda t=tensor, g=group, n=repeats: [
                dist.all_reduce(t, group=g) for _ in range(n)
            ]
    return {
        name: [each / (50 if "KB" in name else 2) for each in times]
        for name, times in interleave(world, contenders, 9).items()
    }


def memory(arguments):
    """Each rank's peak over a whole `hpcddp train`."""
    assert main(["--backend", "cpu", "--out", "run", *arguments]) == 0
    return join_job(Options()).channel.gather(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def plan(arguments):
    """The peak of a whole `hpcddp plan`."""
    assert main(["plan", *arguments]) == 0
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    if sys.argv[1] in ("memory", "plan"):
        found = globals()[sys.argv[1]](sys.argv[2:])
    else:
        pin(detect().rank)
        with hpcddp.init(backend="cpu") as world:
            found = globals()[sys.argv[1]](world)
    if os.environ.get("RANK", "0") == "0":
        print("RESULT", json.dumps(found))
