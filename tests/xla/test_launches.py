"""What needs a process of its own: torch_xla reads its environment once, at import."""

import json
import math
import os
import re
import sys

import pytest

from tests.launching import environment, mpirun, result_of, run
from tests.standins import nodes

# Tests that train in this process leave a job's variables behind.
BEFORE = dict(os.environ)


def launch(script, *words, cwd, launcher=(), status=0, **variables):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", BEFORE)
        env = {name: value for name, value in environment(**variables).items() if value != "None"}
    done = run([*launcher, sys.executable, "-m", f"tests.xla.{script}", *words], cwd=cwd, env=env, timeout=500)
    assert done.status == status, done.output
    return done.output


def seen(output):
    return json.loads(re.search("^seen (.*)", output, re.MULTILINE)[1])


def compiler(folder):
    return {"PATH": f"{nodes.XLA / 'bin'}{os.pathsep}{os.environ['PATH']}", "STANDIN_LOG": folder / "compiler.log"}


@pytest.fixture(scope="module")
def rank_35(tmp_path_factory):
    node = nodes.make_node(tmp_path_factory.mktemp("node"), "trn1.32xlarge")
    path = nodes.search_path(nodes.LIBNEURONXLA)
    return seen(launch("rank_35", node, cwd=node, PJRT_DEVICE=None, PYTHONPATH=path))


def test_a_loader_worker_can_import_torch_xla(rank_35):
    assert rank_35["deriving_again"] == "ValueError", "which is what the worker must be spared"
    assert rank_35["loaded"] == [0] and rank_35["after_loading"] == rank_35["derived"]


def test_torch_xla_derives_rank_35_of_64_from_the_exported_environment(rank_35):
    exported, derived = rank_35["exported"], rank_35["derived"]
    expected = {
        "NEURON_PJRT_PROCESS_INDEX": "35",
        "NEURON_PJRT_WORLD_SIZE": "64",
        "NEURON_RT_VISIBLE_CORES": "3",
        "PJRT_LOCAL_PROCESS_RANK": "3",
        "PJRT_LOCAL_PROCESS_COUNT": "32",
    }
    assert {name: derived.get(name) for name in expected} == expected and not expected.keys() & exported.keys()
    assert (derived["PJRT_DEVICE"], derived["FI_PROVIDER"], derived["GROUP_RANK"]) == ("NEURON", "efa", "1")
    assert derived["NEURON_RT_ROOT_COMM_ID"] == exported["NEURON_RT_ROOT_COMM_ID"] != "127.0.0.1:29500"


def test_precompile_extracts_every_graph_of_the_real_run_and_writes_nothing(tmp_path):
    node, work = nodes.make_node(tmp_path / "node", "trn1.2xlarge"), tmp_path / "work"
    work.mkdir()
    words = "--workload tests.workloads:Odd --steps 14 --eval-every 6 --checkpoint-every 4 --parity-every 3"
    words += " --momentum 0.9 --lr 0.01 --schedule cosine --cacheset odd"
    path = nodes.search_path(nodes.XLA, nodes.LIBNEURONXLA)
    variables = {"PJRT_DEVICE": None, "PYTHONPATH": path, "XDG_CACHE_HOME": tmp_path, **compiler(tmp_path)}
    variables["XLA_DISABLE_FUNCTIONALIZATION"] = None  # the stand-in, like Neuron, would make it 1
    output = launch("precompiling", node, *words.split(), cwd=work, **variables)
    assert seen(output) == dict.fromkeys(["ddp", "zero1", "fsdp"], {"written": [], "missed": 0})
    assert "split gave [[[0, 1, 2, 3], [6, 7, 8, 9]], [[4], [10]], [[5], [11]]]" in output
    call = f"--command compile true cache={tmp_path}/hpcddp/neuron/odd/{os.uname().nodename} run= cores="
    assert (tmp_path / "compiler.log").read_text().splitlines() == [call] * 3
    assert "torch-neuronx 2.9.0.2.13.26312 is the XLA stack" in output
    assert (result_of(work / "ddp")["backend"], result_of(work / "ddp")["status"]) == ("xla", "ok")


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    return folder, launch("two_ranks", cwd=folder, launcher=mpirun(2), status=2, **compiler(folder))


def test_ranks_that_xla_would_not_reduce_over_are_refused(two_ranks):
    folder, output = two_ranks
    assert output.count("XLA takes this process for rank 0 of 1, but it is rank 0 of 2") == 1, output
    assert "Traceback" not in output and not (folder / "run/model.h5").exists()


def test_one_rank_of_a_node_compiles_and_all_hear_of_a_failure(two_ranks):
    folder, output = two_ranks
    assert len((folder / "compiler.log").read_text().splitlines()) == 3, "one call that passed and two that failed"
    assert output.count("heard: neuron_parallel_compile could not compile 2 graphs") == 2, output
    assert output.count("heard: neuron_parallel_compile --command compile ended with status 70") == 2, output


def devices(count):
    """The environment for `tests.xla.devices`."""
    return {
        "CPU_NUM_DEVICES": count,
        # A device that waits in a collective holds a thread, and the pools are sized by the number of cores.
        "PJRT_NPROC": 4 * count,
        "XLA_THREAD_POOL_SIZE": 4 * count,
        # Otherwise a graph's inputs are freed while it runs, which blocks whichever thread gets there last until the
        # collective is over. That thread may be the one that has yet to let another device start.
        "PJRT_CPU_ASYNC_CLIENT": 0,
    }


@pytest.fixture(scope="module")
def two_devices(tmp_path_factory):
    return seen(launch("two_devices", cwd=tmp_path_factory.mktemp("two_devices"), **devices(2)))


@pytest.mark.parametrize("workload", ["Odd", "Masked"])
@pytest.mark.parametrize("strategy", ["ddp", "zero1", "fsdp"])
def test_two_devices_reduce_each_gradient_once_and_match_the_oracle(two_devices, strategy, workload):
    found = two_devices[f"{strategy} {workload}"]
    assert found["weights_gap"] < 1e-6 and found["grads_gap"] < 1e-6
    assert [found["loss"], found["norm"], found["evaluation"]["loss"]] == pytest.approx(found["expected"], rel=1e-5)
    assert (found["evaluation"]["samples"], found["findings"]) == (11, [])
    assert found["late_compilations"] == found["graphs_to_read"] == 0
    if strategy != "fsdp":
        assert found["replicas_agree"] and found["audited"] == len(found["shapes"])
    # Beside the gradients go the loss and its count, and the norm of shards. FSDP reduces after each microbatch.
    whole = sum(map(math.prod, found["shapes"]))
    shards = sum(-(-rows // 2) * math.prod(rest) for rows, *rest in found["shapes"])
    expected = {"ddp": (whole + 2, 0), "zero1": (3, shards), "fsdp": (3, 2 * shards)}[strategy]
    sizes = {"all-reduce": 0, "reduce-scatter": 0, "all-gather": 0}
    for kind, elements in found["collectives"]:
        sizes[kind] += elements
    assert (sizes["all-reduce"], sizes["reduce-scatter"]) == expected


@pytest.mark.parametrize("workload", ["Odd", "Masked"])
def test_zero1_sends_all_of_a_small_model_in_one_bucket(two_devices, workload):
    kinds = [kind for kind, _ in two_devices[f"zero1 {workload}"]["collectives"]]
    assert (kinds.count("reduce-scatter"), kinds.count("all-gather")) == (1, 1)


@pytest.fixture(scope="module")
def four_devices(tmp_path_factory):
    return seen(launch("four_devices", cwd=tmp_path_factory.mktemp("four_devices"), **devices(4)))


@pytest.mark.parametrize("layout, tolerance", [("2 x 2", 1e-5), ("4", 1e-5), ("bf16", 3e-2)])
def test_a_llama_split_by_tensors_matches_transformers_and_compiles_in_two_steps(four_devices, layout, tolerance):
    found, plain = four_devices[layout], four_devices["plain"]
    assert min(plain["history"][1::2]) > 1, "the clipping must bite"
    assert found["weights_gap"] < tolerance / 10
    assert found["history"] == pytest.approx(plain["history"], rel=tolerance)
    assert found["evaluation"] == pytest.approx(plain["evaluation"], rel=tolerance)
    assert len(set(found["compilations"][1:])) == 1
    assert four_devices["fallbacks"] == []
