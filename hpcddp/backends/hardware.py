"""What this node has, read from device files and package metadata. Nothing is imported, opened or asked remotely."""

import os
import re
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from hpcddp.instances import INSTANCES, Instance

ROOT = Path("/")


@dataclass(frozen=True)
class Hardware:
    product: str
    neuron_chips: int
    gpus: int
    efas: int

    @property
    def instance(self) -> Instance | None:
        return INSTANCES.get(self.product)

    @property
    def ranks_per_core(self) -> int:
        """NEURON_LOGICAL_NC_CONFIG=1 splits each of Trn2's logical cores in two."""
        return 2 if self.product.startswith("trn2") and os.environ.get("NEURON_LOGICAL_NC_CONFIG") == "1" else 1

    @property
    def rank_memory(self) -> int:
        """Bytes of Neuron memory for a rank. An unknown instance type is given the benefit of the doubt."""
        return sys.maxsize if self.instance is None else self.instance.rank_memory // self.ranks_per_core


def find_hardware() -> Hardware:
    """What this node has, found without opening any device."""

    def devices(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern + "[0-9]+", path.name)) for path in (ROOT / "dev").glob(pattern + "*"))

    try:
        product = (ROOT / "sys/devices/virtual/dmi/id/product_name").read_text().strip()
    except OSError:
        product = ""
    fabric = list((ROOT / "sys/class/infiniband").glob("*"))
    efas = sum(path.name.startswith(("efa", "rdmap")) for path in fabric)
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    return Hardware(product, devices("neuron"), 0 if hidden else devices("nvidia"), efas)


def primary_interface() -> str | None:
    """The interface of the preferred default route. On EC2 that is the first network card, which every node has."""
    try:
        table = (ROOT / "proc/net/route").read_text()
    except OSError:
        return None
    defaults = []
    for line in table.splitlines()[1:]:
        interface, _, _, _, _, _, metric, mask, *_ = line.split()
        if int(mask, 16) == 0:
            defaults.append((int(metric), interface))
    return min(defaults)[1] if defaults else None


def package_version(name: str) -> str | None:
    """None where it is not installed."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def neuron_stack() -> tuple[str | None, str]:
    """The backend that the installed Neuron packages serve, if any, and a description of them."""
    version = package_version("torch-neuronx")
    if version is None:
        return None, "torch-neuronx is not installed"
    if version == "1.0":
        return None, "the installed torch-neuronx 1.0 is PyPI's placeholder"
    # Native builds exist for several torch versions, so the entry point is a surer sign than the number.
    groups = {point.group for point in metadata.distribution("torch-neuronx").entry_points}
    if groups & {"torch.backends", "torch_dynamo_backends"}:
        return "neuron", f"torch-neuronx {version} is the native stack"
    if missing := [name for name in ("torch-xla", "libneuronxla") if package_version(name) is None]:
        return None, f"torch-neuronx {version} is installed without {' and '.join(missing)}"
    return "xla", f"torch-neuronx {version} is the XLA stack"
