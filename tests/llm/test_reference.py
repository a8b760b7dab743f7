"""The reference check looks at the code that trains: a fault in the chunked loss or in the attention is named."""

import json
from pathlib import Path

import pytest
import torch

from hpcddp.backends.base import Backend
from hpcddp.checks.reference.modules import comparison
from hpcddp.cli import main
from hpcddp.workloads.llm import attention, loss
from tests.faults.planting import hook_engines
from tests.llm.compilers import start_afresh
from tests.llm.running import training
from tests.llm.tiny import save_model
from tests.ranks.test_reference_modules import unasked  # noqa: F401

pytestmark = pytest.mark.usefixtures("unasked")
ONE_STEP = "--steps 1 --eval-every 0 --checkpoint-every off".split()


def wrong_value(monkeypatch):
    right = loss.ChunkedLoss.of_chunk
    monkeypatch.setattr(loss.ChunkedLoss, "of_chunk", lambda *args: right(*args) * 1.01)


def wrong_gradient(operand):
    def plant(monkeypatch):
        right = loss._Job.run

        def run(*args, **kwargs):
            losses, gradients = right(*args, **kwargs)
            gradients[operand] *= 1.01
            return losses, gradients

        monkeypatch.setattr(loss._Job, "run", run)

    return plant


def last_chunk_lost(monkeypatch):
    """Only where there are several, which a microbatch of this size would not have."""
    right = loss._Job.run

    def run(job, operands, wanted, slopes):
        return right(job, operands, wanted, [*slopes[:-1], loss._Slopes(float(len(slopes) == 1))])

    monkeypatch.setattr(loss._Job, "run", run)


def records_run_together(monkeypatch):
    """The kernel that the trial has passed goes wrong on the device."""
    import transformers

    def attend(*args, record_lengths, **kwargs):
        merged = attention.RecordLengths((sum(record_lengths.lengths),))
        return attention._by_record(*args, own="sdpa", record_lengths=merged, **kwargs)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, f"{attention.BY_RECORD}_or_sdpa", attend)


def result_of(folder, *more):
    assert main(training(folder, *ONE_STEP, *more)) == 0
    return json.loads(Path("run/result.json").read_text())


@pytest.fixture(params=["whole", "block by block"])
def size(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr(comparison, "_WHOLE_BYTES", 0)
    return request.param


@pytest.mark.parametrize(
    ("plant", "module"),
    [
        (wrong_value, "lm_head"),
        (wrong_gradient(0), "lm_head"),
        (wrong_gradient(1), "lm_head"),
        (last_chunk_lost, "lm_head"),
        (records_run_together, "model.layers.0.self_attn"),
    ],
)
def test_a_planted_fault_is_named_at_the_defaults_for_an_accelerator(base, monkeypatch, size, plant, module):
    hook_engines(monkeypatch, before_step=lambda engine: plant(monkeypatch))
    assert [found["module"] for found in result_of(base)["warnings"]] == [module]


@pytest.mark.parametrize(("plant", "named"), [(None, []), (records_run_together, ["model.layers.0.self_attn"])])
def test_compiled_blocks_are_looked_into_and_get_no_new_graph(base, monkeypatch, plant, named):
    graphs, counts = [], []
    start_afresh(monkeypatch)
    monkeypatch.setattr(
        Backend, "compile", lambda _, one: torch.compile(one, backend=lambda got, _: graphs.append(got) or got)
    )
    hook_engines(
        monkeypatch,
        before_step=lambda engine: plant and plant(monkeypatch),
        on_gradients=lambda _: counts.append(len(graphs)),
    )
    result = result_of(base, "--compile")
    assert [found["module"] for found in result["warnings"]] == named
    assert named or result["checks"]["reference"]["coverage"]["parameters"] == 1
    assert result["kernels"]["compiled"] and counts[0] == len(graphs)


def test_the_output_layer_s_share_of_a_tied_weight_s_gradient_is_compared(monkeypatch):
    monkeypatch.setattr(comparison, "_WHOLE_BYTES", 0)
    wrong_gradient(1)(monkeypatch)
    found = result_of(save_model("model", tie_word_embeddings=True))["warnings"]
    assert [(one["module"], one["tensors"]) for one in found] == [("lm_head", ["model.embed_tokens.weight"])]


@pytest.mark.parametrize(
    ("family", "changes", "flags"),
    [
        ("llama", {"tie_word_embeddings": True}, "--precision bf16"),
        ("mistral", {"sliding_window": 5}, "--lora-rank 2 --lora-targets lm_head,q_proj"),
        ("llama", {"tie_word_embeddings": True}, "--lora-rank 2 --add-tokens fox"),
        ("gemma2", {"sliding_window": 5, "tie_word_embeddings": True}, "--activation-checkpointing"),
    ],
)
def test_a_right_run_passes_with_every_weight_compared(size, family, changes, flags):
    result = result_of(save_model("model", family, **changes), *flags.split())
    check = result["checks"]["reference"]
    assert result["warnings"] == [] and check["status"] == "passed"
    assert "lm_head" not in " ".join(check["coverage"]["not_compared"])
    assert "lora" in flags or check["coverage"]["parameters"] == 1


def test_whole_steps_are_compared_with_the_stock_model_under_masks(base):
    own = ["--workload", "tests.llm.test_forward_pass:OwnModel", "--reference", "1"]
    assert result_of(base, *own)["checks"]["reference"]["status"] == "passed"
