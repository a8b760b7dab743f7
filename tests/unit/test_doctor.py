"""The doctor's judgement of nodes that this machine is not."""

import math
from dataclasses import replace

import pytest

from hpcddp.backends.hardware import Hardware
from hpcddp.cli import main
from hpcddp.doctor.cores import judge_speed
from hpcddp.doctor.nodes import Facts, check_nodes
from hpcddp.doctor.table import CHECKS, Row, Table

TRN1 = Hardware("trn1.32xlarge", 16, 0, 8)
VERSIONS = {"python": "3.11.2", "torch": "2.9.1", "torch-neuronx": "2.9.0.2.13"}
HEALTHY = Facts("", "", VERSIONS, TRN1, math.inf, 131072, 4, 128, 128)


def examine(nodes=3, backend="xla", base=HEALTHY, **last):
    """Two ranks on each node, and `last` changes the last node."""
    facts = [
        replace(base, host=f"ip-{node}", slurm_name=f"trn-{node}", **(last if node == nodes else {}))
        for node in range(1, nodes + 1)
        for _ in range(2)
    ]
    table = Table([each.host for each in facts], [each.slurm_name for each in facts])
    table.add(*check_nodes(facts, backend))
    return table


def test_healthy_trainium_nodes_pass_every_check():
    table = examine()
    assert {row.status for row in table.found.values()} == {"passed"}
    assert (table.exit_status, table.exclude) == (0, [])


@pytest.mark.parametrize(
    ("change", "check", "detail"),
    [
        ({"versions": VERSIONS | {"python": "3.10.4"}}, "versions", "3.11.2 on ip-1, ip-2 but 3.10.4 on ip-3"),
        ({"versions": {"python": "3.11.2", "torch": "2.9.1"}}, "versions", "but missing on ip-3"),
        ({"hardware": replace(TRN1, neuron_chips=15)}, "devices", "15 Neuron devices on ip-3; the type has 16"),
        ({"hardware": Hardware("trn1n.32xlarge", 16, 0, 16)}, "devices", "but trn1n.32xlarge"),
        ({"hardware": replace(TRN1, efas=1)}, "efa", "1 of 8 EFA devices"),
        ({"memory_lock": 65536}, "memory_lock", "64.0 KiB"),
        ({"open_files": 256}, "open_files", "needs 280"),
    ],
)
def test_a_bad_node_fails_and_is_excluded_by_its_slurm_name(change, check, detail):
    table = examine(**change)
    (row,) = table.failed

    assert (row.check, row.ranks, table.exit_status) == (check, [4, 5], 2)
    assert detail in row.detail and row.fix
    assert str(table).endswith("--exclude=trn-3") and table.as_json()["checks"][check]["hosts"] == ["ip-3"]


@pytest.mark.parametrize(
    ("change", "check"),
    [
        ({"open_files": 10000}, "open_files"),
        ({"cpu_share": 0.5}, "cpu_binding"),
        ({"cpu_share": 1, "cpus_in_use": 2}, "cpu_binding"),
    ],
)
def test_what_only_slows_training_is_a_warning(change, check):
    table = examine(**change)
    assert (table.found[check].status, table.exit_status, table.exclude) == ("warning", 0, [])
    assert "with 1 warning" in str(table)


def test_a_tie_names_both_sides_and_excludes_neither():
    table = examine(nodes=2, versions=VERSIONS | {"torch": "2.10.0"})
    assert table.found["versions"].detail == "torch is 2.9.1 on ip-1 but 2.10.0 on ip-2"
    assert (table.exit_status, table.exclude) == (2, [])


def test_a_fault_of_every_node_does_not_hide_the_one_bad_node():
    table = examine(base=replace(HEALTHY, memory_lock=65536), hardware=replace(TRN1, efas=0))
    assert ([row.check for row in table.failed], table.exclude) == (["efa", "memory_lock"], ["trn-3"])


@pytest.mark.parametrize("layout", [{"nodes": 1}, {"backend": "cpu"}])
def test_efa_matters_only_between_accelerator_nodes(layout):
    table = examine(**layout, hardware=replace(TRN1, efas=0), memory_lock=65536)
    assert table.found["efa"].status == table.found["memory_lock"].status == "not_applicable"


@pytest.mark.parametrize(
    ("seconds", "slow"), [([1, 1.9, 1.1], []), ([1, 1, 5, 5], [2, 3]), ([7, 1], [0]), ([0.2, 1, 1, 1], []), ([9], [])]
)
def test_slow_is_judged_against_the_usual_rank(seconds, slow):
    assert list(judge_speed(seconds, 2).ranks) == slow


def test_a_wrong_answer_outranks_a_failed_environment():
    table = examine(open_files=10)
    table.add(Row("collectives", "failed", "wrong", "fix", [0]))

    assert (table.exit_status, table.exclude) == (3, ["trn-1", "trn-3"])
    assert tuple(table.as_json()["checks"]) == CHECKS


def test_it_takes_only_its_own_options(capsys):
    assert main(["doctor", "--steps", "3"]) == 2
    assert "--steps" in capsys.readouterr().err
    assert main(["doctor", "--help"]) == 0
    assert "--startup-timeout" in capsys.readouterr().out
