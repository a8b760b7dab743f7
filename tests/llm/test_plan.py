"""`plan` on published shapes, of which there is nothing here but config.json, and against training's own memory."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from hpcddp.cli import main
from hpcddp.config.options import Options, parse_size
from hpcddp.planning.machine import describe_machine
from hpcddp.training.auto_layout import plan_workload
from hpcddp.workloads.llm import Llm, planned
from tests.launching import ROOT
from tests.llm import tiny
from tests.llm.test_forward_pass import tuned  # noqa: F401

CONFIGS = Path(__file__).parent / "configs"


def plan(capsys, model, options, instance="trn1.32xlarge"):
    name = f"Llama-3.1-{model}" if model[0].isdigit() else model
    words = ["plan", "--instance", instance, "--workload", "llm", "--base-model", f"{CONFIGS}/{name}"]
    assert main([*words, *options.split()]) == 0
    output = capsys.readouterr().out
    assert "not counted" not in output and "a guess" not in output
    first_row = next(line for line in output.splitlines() if "  --strategy" in line)
    return output, [parse_size(size) for size in re.findall(r"[\d.]+ \w?i?B", first_row)]


def test_8b_on_two_nodes(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    output, _ = plan(capsys, "8B", "--nodes 2 --precision bf16 --data absent.jsonl")
    assert "8,030,261,248 parameters" in output
    assert "--data absent.jsonl --strategy zero1 --tensor-parallel " in output.splitlines()[-1]
    assert "--sequence-parallel" in output.splitlines()[-1]
    assert "A checkpoint has 89.7 GiB" in output and "sbatch --signal=B:USR1@360 slurm/trn1_2node.sh" in output
    assert "attention is nki_flash, and its loss chunked" in output
    _, (weights, _, optimizer, *_) = plan(capsys, "8B", "--nodes 2 --tensor-parallel 32")
    # Each of the 8 key and value heads is on 4 ranks, and the norms are on all.
    repeated, norms = 32 * 2 * 1024 * 4096, 65 * 4096
    own = 4 * ((8_030_261_248 - repeated - norms) / 32 + repeated / 8 + norms)
    assert (weights, optimizer) == pytest.approx((own, 3 * own / 2), rel=0.04)


def test_70b_on_sixteen_nodes_needs_lora(capsys):
    output, _ = plan(capsys, "70B", "--nodes 16 --tensor-parallel 32")
    assert "70,553,706,496 parameters" in output and "no layout fits" in output
    output, (_, gradients, *_) = plan(capsys, "70B", "--nodes 16 --lora-rank 16 --tensor-parallel 32")
    assert "--strategy zero1 --tensor-parallel 32 " in output.splitlines()[-1]
    assert gradients < 400 << 20 and "--signal" not in output, "the frozen weights are in no checkpoint"


def test_8b_on_a_gpu_type_with_its_batch_script(capsys):
    output, _ = plan(capsys, "8B", "--nodes 2 --tensor-parallel 1 --stages 1", "p5.48xlarge")
    assert "16 ranks on 2 nodes, cuda backend" in output and "of a rank's 80" in output
    assert main(shlex.split(output.splitlines()[-1])[3:-2]) == 0
    directives = {line.removeprefix("#SBATCH ") for line in capsys.readouterr().out.splitlines()}
    assert {"--constraint=p5.48xlarge", "--nodes=2", "--gpus-per-node=8", "--signal=B:USR1@360"} <= directives


@pytest.mark.parametrize(
    "instance, family, splits",
    [("trn1.2xlarge", "llama", True), ("trn1.2xlarge", "cohere", False), ("g7.12xlarge", "llama", False)],
)
def test_unless_memory_demands_it_only_neuron_splits_the_sequence_of_a_known_family(capsys, instance, family, splits):
    words = f"plan --instance {instance} --workload llm --base-model {tiny.save_model('model', family)}"
    assert main([*words.split(), "--tensor-parallel", "2"]) == 0
    output = capsys.readouterr().out
    assert "not counted" not in output and ("--sequence-parallel" in output.splitlines()[-1]) == splits


@pytest.mark.parametrize(
    "model, instance, options, expected",
    [
        ("Qwen3-30B-A3B", "p5.48xlarge", "--stages 1 --tensor-parallel 2", "30,532,122,624 parameters"),
        ("Qwen3-30B-A3B", "trn1.32xlarge", "--nodes 2 --tensor-parallel 32", "zero1 --tensor-parallel 32 --sequence"),
        ("8B", "p5.48xlarge", "--context 131072 --stages 1 --tensor-parallel 8", "attention is varlen_flash"),
        ("70B", "p5.48xlarge", "--nodes 8 --strategy fsdp --tensor-parallel 1 --stages 1", "--keep-activations"),
        ("8B", "g5.xlarge", "--lora-rank 16", "15.1 GiB"),  # of weights, since the frozen ones stay in bf16
        ("Mistral-Small-3.1-24B", "p5.4xlarge", "--lora-rank 1", "23,578,178,560 parameters"),  # without the tower
    ],
)
def test_jobs_that_get_a_layout(capsys, model, instance, options, expected):
    output, _ = plan(capsys, model, options, instance)
    assert "sbatch" in output.splitlines()[-1] and expected in output


def allocated_peak(work):
    """By torch's allocator."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max())


MIXED_LAYERS = {"sliding_window": 200, "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    "family, changes, fields, layout",
    [
        ("llama", {}, {}, {}),
        ("llama", {}, {"lora_rank": 2}, {"precision": "bf16", "keep_activations": "narrow"}),
        ("llama", {}, {"objective": "dpo"}, {"activation_checkpointing": True}),
        ("llama", {}, {"objective": "reward"}, {}),
        ("llama", {}, {"objective": "classify"}, {}),
        ("gemma2", MIXED_LAYERS, {}, {}),
        ("qwen3_moe", EXPERTS, {}, {}),
        ("gptj", {"rotary_dim": 4}, {}, {}),  # whose blocks return tuples, under masks
    ],
)
def test_activations_are_what_the_engine_allocates(tuned, family, changes, fields, layout):  # noqa: F811
    base = tiny.save_model("model", family, num_hidden_layers=5, max_position_embeddings=1024, **changes)
    workload = planned.without_files(Llm(base, context=640, **fields))
    options = Options(strategy="ddp", microbatches=1, **layout)
    memory = plan_workload(describe_machine("cpu", 1, 1, "auto", None), options, workload, None, 1).fitting[0].memory
    engine, batch = tuned(workload, **layout), planned.full_batch(workload, 1)
    engine.forward_backward(*batch)  # after which the gradients are there
    assert memory.activations == pytest.approx(allocated_peak(lambda: engine.forward_backward(*batch)), rel=0.07)
