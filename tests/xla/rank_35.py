"""Exports hpcddp's environment as rank 35 of two trn1.32xlarge nodes, then lets torch_xla derive its own from it."""

import json
import os
import sys
from pathlib import Path

from hpcddp import world
from hpcddp.backends import fabric, hardware
from hpcddp.backends.choice import BackendChoice
from hpcddp.config.options import Options
from hpcddp.launch.channel import Channel
from hpcddp.launch.job import Job
from hpcddp.launch.launchers import Launcher
from hpcddp.launch.rendezvous import Rendezvous
from hpcddp.launch.topology import Seat, Topology


class Rank35(Job):
    """The meeting has taken place, and the other 63 ranks agree with whatever this one says."""

    def __init__(self):
        self.rank, self.size, self.host, self.devices_opened = 35, 64, "node1", False
        self.launcher, self.channel, self.meeting = (
            Launcher("mpirun", "pmix"),
            Channel(),
            Rendezvous("127.0.0.1", 29500),
        )
        seats = [Seat(rank // 32, f"node{rank // 32}", str(rank // 32), tuple(range(128))) for rank in range(64)]
        self.topology = Topology(35, seats)
        self.address = "127.0.0.1"
        self._export()


if __name__ == "__main__":
    hardware.ROOT = Path(sys.argv[1])
    found = hardware.find_hardware()
    fabric.export_fabric(found)
    world._prepare_neuron(Rank35(), BackendChoice("xla", "as asked", found, on_neuron=True), Options())
    exported = dict(os.environ)

    from torch_xla._internal import neuron

    neuron.initialize_env(3, 32)  # as xla:// does next
    print("seen", json.dumps([exported, dict(os.environ)]))
