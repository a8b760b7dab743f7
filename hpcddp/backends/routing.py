"""Which groups of ranks Trainium's links can join. It needs no device and no torch, only an instance type.

The Neuron runtime finds out at a group's first collective, after the model has been built and compiled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hpcddp.backends.choice import BackendChoice
from hpcddp.errors import UsageError, name_ranks
from hpcddp.instances import Instance
from hpcddp.launch.topology import Topology
from hpcddp.mesh import DATA, Mesh

_OPTIONS = {"tensor": "--tensor-parallel", "stage": "--stages", "shard": "--shard-size"}
_GROUPS = (("tensor",), ("stage",), ("shard",), ("replica",), DATA)
_TORUS_SIDE = 4  # a whole Trn2 node is 4 × 4 chips, and both directions wrap
# The sizes of consecutive groups that AWS documents, with the strided groups across them. Whole nodes work too.
_TRN1_SIZES = (2, 4, 8, 32)
_TRN1_UNTRIED_SIZE = 16  # the runtime accepts it, but only inference is documented
_TRN2_SIZES = {1: (4, 16), 2: (4, 8, 32)}  # by ranks per core


@dataclass(frozen=True)
class Routing:
    """What is known of a layout: why it cannot run, or else why it is in doubt. Neither, if AWS documents it."""

    refusal: str | None = None
    warning: str | None = None


@dataclass(frozen=True)
class Nodes:
    """Nodes of one type, with ranks numbered node by node. `ranks_per_core` is 2 under NEURON_LOGICAL_NC_CONFIG=1."""

    instance: Instance
    ranks_per_node: int
    ranks_per_core: int = 1

    def route(self, mesh: Mesh) -> Routing:
        """Judge a layout. Each message names the values that would work."""
        obstacle, doubt = self.obstacle(mesh), self.doubt(mesh)
        if obstacle is None and doubt is None:
            return Routing()
        layout = " with ".join(f"{_OPTIONS[axis]} {mesh.count(axis)}" for axis in _chosen_axes(mesh))
        where = f"{mesh.size} ranks of {self.instance.name}"
        if obstacle is not None:
            return Routing(refusal=f"{layout} cannot be routed on {where}: {obstacle}. {self._advice(mesh)}")
        return Routing(warning=f"{layout} may fail at its first collective on {where}: {doubt}. {self._advice(mesh)}")

    def group_obstacle(self, ranks: Sequence[int]) -> str | None:
        """Why no collective can join these ranks, if that is so."""
        by_node: dict[int, set[int]] = {}
        for rank in ranks:
            node, local_rank = divmod(rank, self.ranks_per_node)
            by_node.setdefault(node, set()).add(local_rank)
        local_ranks, *others = by_node.values()
        if any(other != local_ranks for other in others):
            return f"{name_ranks(ranks)} do not have the same places on each of their nodes"
        if self._is_trn1 or len(local_ranks) == self.ranks_per_node:
            return None
        cores_by_chip: dict[int, set[int]] = {}
        for local_rank in local_ranks:
            chip, core = divmod(local_rank, self._ranks_per_chip)
            cores_by_chip.setdefault(chip, set()).add(core)
        if len(set(map(frozenset, cores_by_chip.values()))) > 1:
            return f"{name_ranks(ranks)} do not use the same cores of each of their chips"
        if not _forms_ring(set(cores_by_chip)):
            return f"the chips of {name_ranks(ranks)} do not form a ring of neighbours"
        return None

    @property
    def _is_trn1(self) -> bool:
        return self.instance.family.startswith("trn1")

    @property
    def _ranks_per_chip(self) -> int:
        return self.instance.ranks * self.ranks_per_core // self.instance.chips

    def obstacle(self, mesh: Mesh) -> str | None:
        """Why a layout cannot be routed, if that is so."""
        if self._is_trn1 and mesh.tensor > self.ranks_per_node:
            return "a tensor group must stay within one node"
        if self._is_trn1 and mesh.tensor not in (1, *_TRN1_SIZES, _TRN1_UNTRIED_SIZE):
            return f"its links join no groups of {mesh.tensor}"
        for axes in _GROUPS:
            if 1 < mesh.count(*axes) < mesh.size:
                for group in mesh.partition(*axes):
                    obstacle = self.group_obstacle(group)
                    if obstacle is not None:
                        return obstacle
        return None

    def doubt(self, mesh: Mesh) -> str | None:
        """What AWS does not document of a layout, if anything."""
        if self._is_trn1 and mesh.tensor == _TRN1_UNTRIED_SIZE:
            return f"AWS documents tensor groups of {mesh.tensor} for inference only"
        if mesh.size <= self._ranks_per_chip:
            return None
        documented = _TRN1_SIZES if self._is_trn1 else _TRN2_SIZES[self.ranks_per_core]
        for axis in _OPTIONS:
            block = mesh.count(axis) * mesh.stride(axis)
            if 1 < block < mesh.size and block not in documented and block % self.ranks_per_node:
                return f"AWS documents no layout made of blocks of {block} consecutive ranks"
        return None

    def _advice(self, mesh: Mesh) -> str:
        choices = []
        for axis in _chosen_axes(mesh):
            working = [
                str(other.count(axis))
                for other in _alternatives(mesh, axis)
                if self.doubt(other) is None and self.obstacle(other) is None
            ]
            if working:
                choices.append(f"{_OPTIONS[axis]} one of {', '.join(working)}")
        return f"Give {'; or '.join(choices)}." if choices else "Split the model in one way only."


def check_mesh(choice: BackendChoice, topology: Topology, mesh: Mesh) -> str | None:
    """Refuse a layout that this job's devices cannot route. Gives a warning to log where it is in doubt."""
    nodes = _nodes_of(choice, topology)
    routing = Routing() if nodes is None else nodes.route(mesh)
    if routing.refusal is not None:
        raise UsageError(routing.refusal).on_every_rank()
    return routing.warning


def check_tied_group(choice: BackendChoice, topology: Topology, ranks: Sequence[int], name: str) -> None:
    """Refuse a weight that is shared by stages whose ranks no collective can join. Every rank must call it."""
    nodes = _nodes_of(choice, topology)
    obstacle = None if nodes is None or len(ranks) < 2 else nodes.group_obstacle(ranks)
    if obstacle is not None:
        raise UsageError(
            f"{name} is tied between stages, and its gradient cannot be summed on {choice.hardware.product}: "
            f"{obstacle}. Untie it, give --stages 4, or use --strategy fsdp."
        ).on_every_rank()


def _nodes_of(choice: BackendChoice, topology: Topology) -> Nodes | None:
    """None where there are no rules: off Neuron, and on an instance type that is not in the table."""
    hardware = choice.hardware
    if not choice.on_neuron or hardware.instance is None:
        return None
    return Nodes(hardware.instance, topology.local_size, hardware.ranks_per_core)


def _forms_ring(chips: set[int]) -> bool:
    """Whether the chips fill a rectangle of the torus whose sides are one chip, two neighbours or a whole line."""
    rows = {chip // _TORUS_SIDE for chip in chips}
    columns = {chip % _TORUS_SIDE for chip in chips}
    pairs = [{index, (index + 1) % _TORUS_SIDE} for index in range(_TORUS_SIDE)]
    closed = all(len(side) in (1, _TORUS_SIDE) or side in pairs for side in (rows, columns))
    return closed and len(chips) == len(rows) * len(columns)


def _chosen_axes(mesh: Mesh) -> list[str]:
    """The axes whose sizes the user gave. Without replicas, the shards are the ranks that were left over."""
    return [axis for axis in _OPTIONS if mesh.count(axis) > 1 and (axis != "shard" or mesh.replica > 1)]


def _alternatives(mesh: Mesh, axis: str) -> list[Mesh]:
    """The meshes of the same size that the other values of one option give."""
    follows = axis != "shard" and mesh.replica == 1 and mesh.shard > 1
    remainder = "shard" if follows else "replica"
    ranks = mesh.count(axis, remainder)
    counts = [count for count in range(1, ranks + 1) if ranks % count == 0]
    return [replace(mesh, **{axis: count, remainder: ranks // count}) for count in counts]
