"""The accelerators' path under Inductor, on each layout and under every check, against plain transformers."""

import pytest
from torch._dynamo.utils import counters

import hpcddp
from hpcddp.workloads.llm import Llm
from tests import oracle
from tests.llm.compilers import Counting, Failing, start_afresh
from tests.llm.tiny import RECORDS, save_model, write_lines
from tests.standins import attention as standins

CHECKS = "--replay 1 --reference 1 --audit --parity-every 1"


@pytest.fixture
def train(command, job, folder, monkeypatch):
    monkeypatch.setenv("HPCDDP_CACHE", str(folder / "cache"))
    standins.offer(monkeypatch, standins.Flash())

    def run(layout, lora_rank=None):
        base = job.channel.on_root(lambda: save_model(folder / "base", vocab_size=321))
        data = job.channel.on_root(lambda: write_lines(RECORDS, folder / "data.jsonl"))
        workload = f"--workload llm --base-model {base} --data {data} --context 64 --holdout 0.25"
        workload += f" --lora-rank {lora_rank}" if lora_rank else ""
        steps = "--global-batch-size 4 --lr 0.1 --momentum 0.9 --steps 2 --schedule constant"
        counters.clear()
        with standins.flash_on_cpu():
            result = command(f"{workload} {steps} --compile {CHECKS} {layout}")
        assert result["warnings"] == [] and not counters["graph_break"]
        assert {result["checks"][name]["status"] for name in ("replay", "reference")} == {"passed"}
        if job.rank == 0:
            plain = Llm(base, data, context=64, holdout=0.25, lora_rank=lora_rank)
            model, _ = oracle.train(plain, 2, 4, oracle.sgd(0.1), clip=(1.0,))
            assert oracle.largest_gap(hpcddp.load_weights(command.out), model) < 1e-5
        return result["kernels"]

    return run


# The first three have microbatches of one row, so Inductor's cache serves the second and the third.
@pytest.mark.parametrize(
    "layout",
    [
        "--strategy zero1",
        "--strategy fsdp",
        "--stages 2 --microbatches 2",
        "--tensor-parallel 2 --sequence-parallel --strategy fsdp --keep-activations narrow",
    ],
)
def test_inductor_trains_as_the_stock_model(train, monkeypatch, layout):
    start_afresh(monkeypatch)
    assert train(layout)["compiled"] == ["LlamaDecoderLayer", "the loss"]
    assert counters["inductor"]["fxgraph_cache_hit"] + counters["inductor"]["fxgraph_cache_miss"] >= 2


def test_adapters_of_shared_heads_are_compiled_and_recomputed(train, monkeypatch):
    compiler = Counting(monkeypatch)
    assert train("--tensor-parallel 4 --activation-checkpointing", 2)["compiled"] == ["LlamaDecoderLayer", "the loss"]
    assert (len(compiler.forward), len(compiler.backward)) == (2, 1)


def test_all_ranks_drop_a_compiler_that_one_tensor_rank_lacks(train, job, monkeypatch):
    Failing(monkeypatch, "backward", after=0 if job.rank == 1 else 100)
    kernels = train("--tensor-parallel 2 --stages 2 --microbatches 2")
    assert kernels["compiled"] == [] and "[rank 1; the first is on" in kernels["not_used"]["compiler"]
