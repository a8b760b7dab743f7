"""The count behind `mfu`, against torch's own count of the products in plain transformers."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hpcddp.parallel.experts import ExpertsForward, find_experts
from hpcddp.training import metrics
from hpcddp.workloads.llm import Llm
from hpcddp.workloads.llm.flops import flops_per_row
from tests.launching import metrics_of
from tests.llm import tiny
from tests.llm.routed import MIXTURES
from tests.llm.running import train

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def counted_by_torch(llm, window):
    """Each record goes through the model alone, and only its trained positions through the output layer."""
    model, rows, total = llm.model(), llm.dataset(), 0
    model.enable_input_require_grads()
    model.set_attn_implementation("eager")
    for experts in find_experts(model).values():  # peft's own code would update every expert, chosen or not
        ExpertsForward.of(experts)
    for tokens, trained in (record for index in range(len(rows)) for record in rows.records(index)):
        with FlopCounterMode(display=False) as counter:
            hidden = model.get_decoder()(input_ids=torch.from_numpy(tokens)[None]).last_hidden_state[0, :-1]
            model.get_output_embeddings()(hidden[torch.from_numpy(trained[1:])]).sum().backward()
        counts, length = counter.get_flop_counts(), len(tokens)
        # Eager attention computes the whole square, of which a record needs what its mask leaves.
        rotary = sum(sum(each.values()) for name, each in counts.items() if name.endswith("rotary_emb"))
        square = counts["Global"][torch.ops.aten.bmm] - rotary
        needed = torch.ones(length, length).tril().triu(1 - (window or length)).mean().item()
        total += counter.get_total_flops() - rotary - square * (1 - needed)
    return total / len(rows)


@pytest.mark.parametrize(
    "family, settings, fields",
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("llama", {}, {"lora_rank": 4}),
        ("mistral", {"sliding_window": 4}, {}),
        ("mixtral", EXPERTS, {}),
        ("mixtral", EXPERTS, {"lora_rank": 8}),
        ("gemma4_text", MIXTURES["gemma4_text"] | {"sliding_window": 64}, {}),
    ],
)
def test_the_count_is_that_of_the_products_that_each_record_needs(family, settings, fields):
    folder = tiny.save_model("model", family, **settings)
    llm = Llm(folder, tiny.write_lines(tiny.RECORDS[4:12]), context=64, holdout=0, **fields)
    before = torch.get_rng_state()
    flops = llm.flops_per_sample
    assert torch.equal(torch.get_rng_state(), before)
    assert flops == pytest.approx(counted_by_torch(llm, settings.get("sliding_window")), rel=1e-6)


def test_mfu_is_logged_where_the_peak_is_known(base, monkeypatch):
    train(base, "--out", "unknown")
    assert "mfu" not in metrics_of("unknown")[-1]
    monkeypatch.setattr(metrics, "peak_flops", lambda backend: 1e12)
    train(base)
    line, flops = metrics_of("run")[-1], Llm(base, "data.jsonl", context=64, holdout=0.25).flops_per_sample
    assert line["mfu"] == pytest.approx(line["samples_per_second"] * flops / 1e12) and line["mfu"] > 0


def test_a_pairs_prompt_counts_once(base):
    pair = {"prompt": "the quick brown fox", "chosen": " jumps", "rejected": " near"}
    workload = Llm(base, tiny.write_lines([pair]), holdout=0, objective="dpo")
    (tokens, trained), _ = workload.rows[0].records(0)
    model, prompt = workload.model(), tokens[: trained.argmax() - 1].tolist()
    alone = Llm(
        base, tiny.write_lines([{"input_ids": prompt, "labels": [-100] * (len(prompt) - 1) + prompt[-1:]}]), holdout=0
    )
    head = 6 * model.lm_head.weight.numel()  # for the one target of that record
    saved = flops_per_row(model, workload.rows[0]) - workload.flops_per_sample
    assert saved == pytest.approx(alone.flops_per_sample - head)
