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
from hpcddp.launch.topology import RankInfo, Topology


class Rank35(Job):
    """The meeting has taken place, and the other 63 ranks agree with whatever this one says."""

    def __init__(self):
        self.rank, self.size, self.host, self.devices_opened = 35, 64, "node1", False
        self.launcher, self.channel, self.meeting = (
            Launcher("mpirun", "pmix"),
            Channel(),
            Rendezvous("127.0.0.1", 29500),
        )
        ranks_info = [
            RankInfo(rank // 32, f"node{rank // 32}", str(rank // 32), tuple(range(128))) for rank in range(64)
        ]
        self.topology = Topology(35, ranks_info)
        self.address = "127.0.0.1"
        self._export()


class Importing:
    """A data set that imports torch_xla where it is read, as one that uses accelerate does."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        import torch_xla  # noqa: F401

        return index, index


def load_in_a_worker():
    from hpcddp.data.batches import IndexedDataset, StepLoader

    loader = StepLoader(IndexedDataset(Importing(), None, 0, "dataset"), 0, 1, 0, 1, 1)
    (((inputs, _),),) = loader.stream([1], workers=1, pin=False)
    return inputs.tolist()


if __name__ == "__main__":
    hardware.ROOT = Path(sys.argv[1])
    found = hardware.find_hardware()
    fabric.export_fabric(found)
    world._prepare_neuron(Rank35(), BackendChoice("xla", "as asked", found, on_neuron=True), Options())
    exported = dict(os.environ)

    from torch_xla._internal import neuron

    neuron.initialize_env(3, 32)  # as xla:// does next
    seen = {"exported": exported, "derived": dict(os.environ), "loaded": load_in_a_worker()}
    seen["after_loading"] = {name: os.environ.get(name) for name in seen["derived"]}
    try:
        neuron.configure_pjrt_environment()
    except ValueError as error:
        seen["deriving_again"] = type(error).__name__
    print("seen", json.dumps(seen))
