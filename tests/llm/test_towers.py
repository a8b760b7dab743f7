"""A checkpoint with a tower for images or sound trains as its text model, and stays in its published class.

The archive has runs of COMMAND that release 0.1.0 wrote, with Gemma's tower among their weights. Each has two steps,
and its `-finished` twin has four.
"""

import logging
from pathlib import Path

import peft
import pytest
import torch
import transformers

import hpcddp
from hpcddp.cli import main
from hpcddp.workloads.llm import Llm
from hpcddp.workloads.llm.trial import try_family
from tests.archives import unpack
from tests.launching import metrics_of, result_of
from tests.llm.bases import tensors_in
from tests.llm.checkpoints import load_published, save_published
from tests.llm.running import held_out_loss, refusal, train
from tests.llm.tiny import RECORDS, plain_loss, write_lines

COMMAND = (
    "--workload llm --data data.jsonl --context 64 --holdout 0.25 --global-batch-size 2 --backend cpu --no-pack "
    "--schedule constant --lr 0.003"
)
RUNS = {"gemma3-whole": "", "gemma3-lora": "--lora-rank 2", "qwen3_5-lora": "--lora-rank 2"}


def in_tower(keys):
    return [key for key in keys if "vis" in key or "audio" in key or "projector" in key]


@pytest.mark.parametrize("family", ["gemma4", "mistral3", "qwen3_vl", "llama4"])
@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # those for Llama 4's text class
@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_a_tower_takes_no_memory_no_adapter_and_no_warning(family, capsys, caplog, monkeypatch):
    base = save_published("base", family)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    rows = train(base, "--lora-rank", "2")
    assert "warning" not in capsys.readouterr().err and "vis" not in caplog.text
    assert result_of("run")["kernels"]["attention"] == "by_record"
    assert not in_tower(hpcddp.load_weights("run"))
    assert main("export run adapter".split()) == main("export run merged --merge".split()) == 0
    before, merged = tensors_in("base"), tensors_in("merged")
    assert in_tower(before) and not in_tower(tensors_in("adapter"))
    assert all(merged[key].dtype == torch.bfloat16 and merged[key].equal(before[key]) for key in in_tower(before))
    adapted = peft.PeftModel.from_pretrained(load_published("base"), "adapter")
    assert plain_loss(adapted, rows) == held_out_loss() == plain_loss(load_published("merged"), rows)


def test_a_model_from_scratch_has_no_tower_and_keeps_its_tie():
    model = Llm(save_published("base", "gemma3"), from_scratch=True).model()
    assert not in_tower(model.state_dict()) and model.lm_head.weight is model.get_input_embeddings().weight
    assert model(input_ids=torch.arange(9)[None]).logits.isfinite().all()


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}, RECORDS[-1]["messages"][1]]},
        RECORDS[-1] | {"images": ["cat.png"]},
    ],
)
def test_a_record_with_an_image_is_refused_by_name(record):
    base, data = save_published("base", "mistral3"), write_lines([*RECORDS, record])
    message = refusal("preview", "--base-model", base, "--data", data)
    assert "image" in message and "data.jsonl" in message and str(len(RECORDS) + 1) in message


@pytest.mark.parametrize("run", RUNS)
def test_a_released_run_resumes_exports_and_starts_another(run, capsys):
    unpack("towers-llm", Path())
    family = run.partition("-")[0]
    command = f"{COMMAND} --base-model /proc/self/cwd/{family} {RUNS[run]}"
    assert main(f"{command} --steps 4 --out {run} --resume".split()) == 0
    found, expected = hpcddp.load_weights(run), hpcddp.load_weights(f"{run}-finished")
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-5)
    rows = Llm(family, "data.jsonl", context=64, holdout=0.25, pack=False).eval_dataset()
    loss = pytest.approx(metrics_of(f"{run}-finished")[-1]["eval"]["loss"], abs=1e-5)
    assert main(["export", f"{run}-finished", "out", *(["--merge"] if RUNS[run] else [])]) == 0
    assert plain_loss(load_published("out"), rows) == loss
    assert main(["evaluate", f"{run}-finished", "--backend", "cpu"]) == 0
    capsys.readouterr()
    assert main(f"{command} --init-from {run}-finished --steps 1 --lr 1e-12 --out next".split()) == 0
    assert metrics_of("next")[-1]["eval"]["loss"] == loss and "warning" not in capsys.readouterr().err
    assert not in_tower(hpcddp.load_weights("next"))


def test_gemma_4_at_its_published_size_takes_the_fast_path():
    """Its layers differ in their heads, which the narrow copy and the count of operations must allow for."""
    text = {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "num_hidden_layers": 6, "use_cache": False}
    config = transformers.AutoConfig.for_model("gemma4", text_config=text, vision_config={})
    trial = try_family(config, 4096, None)
    assert (trial.problem, trial.why_no_objective, trial.why_no_kernel, trial.why_not_by_record) == (None,) * 4
    assert Llm(save_published("base", "gemma4"), write_lines(RECORDS), context=64).flops_per_sample > 0
