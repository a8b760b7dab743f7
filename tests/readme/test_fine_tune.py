"""The fine-tunes of the README and of the guide to objectives, typed as they stand there."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import hpcddp
from tests.docs import assert_shown, documented
from tests.launching import ROOT, environment, metrics_of, mpirun, result_of, run
from tests.llm import tiny

# As SmolLM2-135M has them. They decide how its layers split three ways.
SHAPE = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True, "initializer_range": 1 / 24}


def words_of(part, page="README.md"):
    return shlex.split(documented(page, part), comments=True)


def value_of(words, flag):
    return words[words.index(flag) + 1]


def enter(part, page="README.md"):
    """Runs a page's command, with the launcher and the Python of these tests. It must print what the page shows."""
    words = words_of(part, page)
    launcher = mpirun(value_of(words, "-n")) if words[0] == "mpirun" else []
    command = [*launcher, sys.executable, *words[words.index("python") + 1 :]]
    done = run(command, env=environment(HPCDDP_CACHE=Path("cache").absolute()), timeout=900)
    assert done.status == 0 and "Traceback" not in done.output, done
    assert_shown(page, documented(page, part), done.output)


def save_stand_in(name, chats):
    """A small model in a folder that has the published one's name, which hpcddp then takes in its place."""
    tiny.save_model(name, vocab_size=480, hidden_size=36, head_dim=4, max_position_embeddings=8192, **SHAPE)
    texts = [message["content"] for chat in chats for message in chat]
    tiny.make_tokenizer().train_new_from_iterator(texts, 480, show_progress=False).save_pretrained(name)


@torch.no_grad()
def loss_on_answers(folder, chats):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, total = AutoTokenizer.from_pretrained(folder), 0
    for chat in chats:
        question = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        tokens = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        total += model(tokens, labels=tokens.where(torch.arange(tokens.shape[1]) >= len(question), -100)).loss.item()
    return total / len(chats)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    yield
    shutil.rmtree(tmp_path / "runs", ignore_errors=True)  # the published model's takes gigabytes


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("model", ["stand_in", pytest.param("published", marks=pytest.mark.thorough)])
def test_it_learns_the_answers_and_exports_what_it_trained(clone, model):
    train, export = words_of("--workload llm"), words_of("hpcddp export")
    base, out, exported = value_of(train, "--base-model"), value_of(train, "--out"), export[-1]
    chats = [json.loads(line)["messages"] for line in Path(value_of(train, "--data")).read_text().splitlines()]
    if model == "stand_in":
        save_stand_in(base, chats)

    enter("--workload llm")
    enter("hpcddp export")

    result, steps = result_of(out), int(value_of(train, "--steps"))
    assert (result["status"], result["steps"], result["last_verified_step"]) == ("ok", steps, steps)
    assert (result["world_size"], result["warnings"]) == (int(value_of(train, "-n")), [])
    trained = hpcddp.load_weights(out)
    for name, weight in AutoModelForCausalLM.from_pretrained(exported).named_parameters():
        assert torch.equal(weight, trained[name].to(weight.dtype)), name
    assert loss_on_answers(exported, chats[:8]) < loss_on_answers(base, chats[:8])


@pytest.mark.thorough
def test_the_guides_dpo_comes_to_prefer_the_chosen_answers(clone):
    train = words_of("--objective dpo", "docs/objectives.md")
    pairs = map(json.loads, Path(value_of(train, "--data")).read_text().splitlines())
    save_stand_in(value_of(train, "--base-model"), [pair["prompt"] + pair["rejected"] for pair in pairs])
    enter("--objective dpo", "docs/objectives.md")
    assert metrics_of(value_of(train, "--out"))[-1]["eval"]["margin"] > 0


@pytest.mark.thorough
def test_the_guides_classifier_loads_in_a_pipeline(clone):
    for part in ("--objective classify", "hpcddp evaluate", "export runs/tickets"):
        enter(part, "docs/objectives.md")
    assert pipeline("text-classification", "my-classifier")("I cannot remember my password.")[0]["label"] == "account"
