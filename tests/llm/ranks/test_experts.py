"""Mixtures of experts under each layout, against plain transformers that trains record by record."""

import pytest
import torch

import hpcddp
from hpcddp.checks.reference import sizing
from hpcddp.checks.reference.modules import comparison
from tests import oracle
from tests.launching import metrics_of
from tests.llm import families
from tests.llm.routed import SGD_FLAGS, save_mixture, train_by_record
from tests.llm.tiny import RECORDS, write_lines

SEQUENCE = "--tensor-parallel 2 --sequence-parallel"


@pytest.fixture
def train(command, job, folder, monkeypatch):
    """Trains a family for two steps, compares it with the plain loop, and gives result.json."""
    monkeypatch.setenv("HPCDDP_CACHE", str(folder / "cache"))

    def train(family, layout):
        base = job.channel.on_root(lambda: save_mixture(folder / "base", family))
        data = job.channel.on_root(lambda: write_lines(RECORDS, folder / "data.jsonl"))
        result = command(f"--workload llm --base-model {base} --data {data} {SGD_FLAGS} --steps 2 {layout}")
        if job.rank == 0:
            options = {"pack": "--no-pack" not in layout, "lora_rank": 2 if "--lora-rank" in layout else None}
            workload = hpcddp.Llm(base, data, context=64, holdout=0, **options)
            torch.manual_seed(1234)
            model = workload.model()
            losses, balances = zip(*train_by_record(model, workload.dataset(), 2, 4))
            lines = metrics_of(command.out)
            assert [line["loss"] for line in lines] == pytest.approx(losses, abs=1e-5)
            assert [line["train"].get("router_loss", 0) for line in lines] == pytest.approx(balances, abs=1e-5)
            assert all(0.25 <= line["train"]["busiest_expert"] <= 1 for line in lines)
            assert oracle.largest_gap(hpcddp.load_weights(command.out), model) < 1e-5
        return result

    return train


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("mixtral", "--strategy fsdp --activation-checkpointing"),
        ("mixtral", f"{SEQUENCE} --stages 2 --microbatches 2"),
        ("qwen3_moe", "--tensor-parallel 4 --lora-rank 2"),
        ("qwen3_moe", "--stages 2 --strategy fsdp --activation-checkpointing"),
        ("deepseek_v3", f"{SEQUENCE} --activation-checkpointing"),
        ("qwen3_5_moe_text", f"{SEQUENCE} --no-pack"),
        ("gpt_oss", f"{SEQUENCE} --strategy fsdp"),
        ("gpt_oss", "--tensor-parallel 2 --lora-rank 2"),
        ("llama4_text", f"{SEQUENCE} --lora-rank 2"),
        ("gemma4_text", f"{SEQUENCE} --strategy zero1"),
    ],
)
def test_the_router_loss_and_split_experts_know_no_layout(train, family, layout):
    assert train(family, layout)["checks"]["reference"]["status"] == "passed"


def test_the_reference_compares_a_large_mixture_block_by_block(train, monkeypatch):
    def too_large(*_):
        raise sizing.TooLarge("it is too large")

    monkeypatch.setattr("hpcddp.training.reference._spec", too_large)
    monkeypatch.setattr(comparison, "_WHOLE_BYTES", 0)
    monkeypatch.setattr("hpcddp.parallel.tensor.verify._WHOLE_PARAMETERS", 0)
    found = train("qwen3_moe", f"{SEQUENCE} --strategy fsdp --reference 1")["checks"]["reference"]
    assert found["status"] == "passed" and found["coverage"]["parameters"] == 1
    assert not [reason for reason in found["coverage"]["not_compared"] if "layers" in reason]


def test_each_rank_reads_its_slices_of_the_experts_from_their_own_tensors(job, folder, monkeypatch):
    base = job.channel.on_root(lambda: save_mixture(folder / "base", "glm4_moe", n_routed_experts=12))
    monkeypatch.setattr("hpcddp.parallel.tensor.verify._WHOLE_PARAMETERS", 0)
    build = hpcddp.Llm(base).model
    with hpcddp.init(backend="cpu") as world:
        engine = families.split(world, build, tensor_parallel=4)
        assert engine.parallel.sources.keys() == engine.parallel.parameters.keys()
        whole = dict(build().named_parameters())
        for piece in engine.tensors("weights"):
            assert torch.equal(piece.host(), piece.cut(whole[piece.name].detach()))
            assert ".experts." not in piece.name or 4 * piece.tensor.numel() == whole[piece.name].numel()
        families.train(engine, 1)


def test_split_experts_in_bf16_pass_the_reference(command, job, folder, monkeypatch):
    monkeypatch.setenv("HPCDDP_CACHE", str(folder / "cache"))
    base = job.channel.on_root(lambda: save_mixture(folder / "base", "gpt_oss"))
    data = job.channel.on_root(lambda: write_lines(RECORDS, folder / "data.jsonl"))
    flags = f"{SGD_FLAGS} --steps 1 --precision bf16 --strategy fsdp --tensor-parallel 2 --reference 1 --replay 1"
    result = command(f"--workload llm --base-model {base} --data {data} {flags}")
    assert result["checks"]["reference"]["status"] == "passed" and result["kernels"]["experts"] == "grouped_mm"
