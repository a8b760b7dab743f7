"""The layouts that AWS's libraries say Trainium can and cannot route."""

import pytest

from hpcddp.backends.choice import BackendChoice
from hpcddp.backends.hardware import Hardware
from hpcddp.backends.routing import Nodes, Routing, check_mesh, check_tied_group
from hpcddp.errors import UsageError
from hpcddp.instances import INSTANCES
from hpcddp.launch.topology import RankInfo, Topology
from hpcddp.mesh import Mesh

TRN1, TRN2 = Nodes(INSTANCES["trn1.32xlarge"], 32), Nodes(INSTANCES["trn2.48xlarge"], 64)
SPLIT_CORES = Nodes(INSTANCES["trn2.48xlarge"], 128, ranks_per_core=2)


def verdicts(nodes, size, axis):
    """Each value of the axis above 1, by what becomes of it."""
    found = {"fine": [], "warned": [], "refused": []}
    for count in range(2, size + 1):
        if size % count == 0:
            routing = nodes.route(Mesh(replica=size // count, **{axis: count}))
            found["refused" if routing.refusal else "warned" if routing.warning else "fine"].append(count)
    return found


@pytest.mark.parametrize("axis", ["shard", "stage", "tensor"])
def test_trn2(axis):
    assert verdicts(TRN2, 64, axis) == {"fine": [4, 16, 64], "warned": [2], "refused": [8, 32]}
    assert verdicts(TRN2, 128, axis) == {"fine": [4, 16, 64, 128], "warned": [2], "refused": [8, 32]}
    assert verdicts(SPLIT_CORES, 128, axis) == {"fine": [4, 8, 32, 128], "warned": [2], "refused": [16, 64]}
    assert verdicts(Nodes(INSTANCES["trn2.3xlarge"], 4), 4, axis) == {"fine": [2, 4], "warned": [], "refused": []}


def test_tensor_groups_on_trn1():
    assert verdicts(TRN1, 64, "tensor") == {"fine": [2, 4, 8, 32], "warned": [16], "refused": [64]}
    assert verdicts(TRN1, 96, "tensor")["refused"] == [3, 6, 12, 24, 48, 96]
    assert TRN1.route(Mesh(shard=16, tensor=6)).refusal.endswith("Give --tensor-parallel one of 1, 2, 4, 8, 32.")


def test_groups_that_straddle_nodes_unevenly_are_refused():
    assert "the same places on each of their nodes" in TRN1.route(Mesh(replica=2, shard=48)).refusal


def test_axes_are_judged_together():
    assert TRN2.route(Mesh(replica=4, stage=4, tensor=4)) == Routing()
    refusal = TRN2.route(Mesh(shard=8, stage=2, tensor=4)).refusal
    assert refusal.startswith("--tensor-parallel 4 with --stages 2 cannot be routed on 64 ranks of trn2.48xlarge")
    assert refusal.endswith("Give --stages one of 1, 4, 16.")


@pytest.mark.parametrize(
    "ranks, joined",
    [([0, 4], True), ([0, 12], True), ([0, 48], True), ([0, 32], False), ([0, 20], False), ([0, 5], False)],
)
def test_pairs_on_the_torus(ranks, joined):
    assert (TRN2.group_obstacle(ranks) is None) == joined


def job_on(product, on_neuron=True):
    choice = BackendChoice("neuron", "", Hardware(product, 16, 0, 16), on_neuron)
    return choice, Topology(0, [RankInfo(0, "node", "0", (0,))] * 64)


def test_a_job_is_refused_or_warned_only_on_known_neuron_devices():
    with pytest.raises(UsageError, match="ranks 0, 32 do not form a ring.*--shard-size one of 1, 4, 16, 64"):
        check_mesh(*job_on("trn2.48xlarge"), Mesh(replica=2, shard=32))
    assert "may fail at its first collective" in check_mesh(*job_on("trn2.48xlarge"), Mesh(replica=32, stage=2))
    assert check_mesh(*job_on("trn2.48xlarge", on_neuron=False), Mesh(replica=2, shard=32)) is None
    assert check_mesh(*job_on("trn3.new"), Mesh(replica=2, shard=32)) is None


def test_a_weight_tied_between_the_first_and_last_stage():
    def holders(stages):
        return [rank for rank in range(64) if rank % stages in (0, stages - 1)]

    check_tied_group(*job_on("trn2.48xlarge"), holders(4), "embedding.weight")
    with pytest.raises(UsageError, match="embedding.weight is tied between stages"):
        check_tied_group(*job_on("trn2.48xlarge"), holders(16), "embedding.weight")
