"""The default workload with momentum, and a fault of the test's choosing after one step of the first attempt."""

import os
import signal
import socket
import time
from dataclasses import dataclass
from itertools import count

import torch

from hpcddp.launch import signals
from hpcddp.workloads.mlp import Mlp

SPEC = f"{__file__}:Planted"


@dataclass
class Planted(Mlp):
    fault: str = ""
    at: int = 5

    def optimizer(self, model, lr):
        optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), count(1)
        restarted = any(int(os.environ.get(f"{each}_RESTART_COUNT", 0)) for each in ("SLURM", "TORCHELASTIC"))

        def strike(*_):
            if next(steps) == self.at and self.fault and not restarted:
                getattr(self, self.fault)(model[0].weight.detach(), int(os.environ["RANK"]))

        optimizer.register_step_post_hook(strike)
        return optimizer

    def flip(self, weight, rank):
        if rank == 1:
            weight.view(torch.int32)[0, 0] ^= 1

    def drift_on_node2(self, weight, rank):
        place = " ".join(os.environ[name] for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"))
        os.write(1, f"rank {rank} on {socket.gethostname()}: {place}\n".encode())
        if socket.gethostname() == "node2":
            weight *= 1.001

    def crash(self, weight, rank):
        if rank == 1:
            raise ZeroDivisionError("planted " + "crash")  # in two parts, so that the quoted source does not match

    def kill(self, weight, rank):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def await_signal(self, weight, rank):
        os.write(1, f"rank {rank} is waiting\n".encode())
        assert rank != 0 or signals.requested.wait(120)

    def await_file(self, weight, rank):
        os.write(1, f"rank {rank} is waiting\n".encode())
        while not os.path.exists("go"):
            time.sleep(0.02)
