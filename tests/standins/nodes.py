"""Stand-ins for a Trainium node: its device files, and the folders that hold stand-in packages."""

import hashlib
import os
import shutil
import subprocess
from importlib import metadata, util
from pathlib import Path

import pytest

from hpcddp.instances import INSTANCES
from tests.launching import ROOT

HERE = Path(__file__).parent
NATIVE, XLA, LIBNEURONXLA = HERE / "native", HERE / "xla", HERE / "libneuronxla"


def make_node(root, product, chips=None, efas=None, gpus=0):
    """A /dev and /sys under `root`, for `hpcddp.backends.hardware.ROOT`. Counts default to the instance table's."""
    instance = INSTANCES.get(product)
    chips = chips if chips is not None else instance.chips if instance else 0
    efas = efas if efas is not None else instance.efas if instance else 0
    files = [f"dev/neuron{index}" for index in range(chips)] + [f"dev/nvidia{index}" for index in range(gpus)]
    files += [f"sys/class/infiniband/rdmap{index}s0" for index in range(efas)] + ["dev/nvidiactl"]
    for name, text in {**dict.fromkeys(files, ""), "sys/devices/virtual/dmi/id/product_name": f"{product}\n"}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def search_path(*folders):
    return os.pathsep.join(map(str, [*folders, ROOT]))


def device_library():
    """The C++ part of the native stand-in, compiled once for each source and version of torch."""
    source, torch = NATIVE / "torch_neuronx/device.cpp", Path(util.find_spec("torch").origin).parent
    key = hashlib.sha256(source.read_bytes() + f"{torch} {metadata.version('torch')}".encode()).hexdigest()[:16]
    library = ROOT / "build" / f"neuron-standin-{key}.so"
    if not library.exists():
        if not shutil.which(os.environ.get("CXX", "g++")):
            pytest.skip("the native stand-in needs a C++20 compiler")
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([os.environ.get("CXX", "g++"), source, *flags, "-o", partial], check=True, timeout=240)
        partial.rename(library)
    return library
