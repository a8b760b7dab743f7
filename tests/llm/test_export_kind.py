"""An export is its base model's folder: the same files, class and names, changed only where training changed them."""

import os
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import hpcddp
from hpcddp.cli import main
from tests.archives import unpack
from tests.launching import result_of
from tests.llm.bases import LLAMA3_ROPE, change, change_tensors, read, save_as_version_4, save_with_tower, tensors_in
from tests.llm.running import held_out_loss, refusal, train, training
from tests.llm.tiny import chat, make_tokenizer, plain_loss, save_model, write_lines

END = make_tokenizer().convert_tokens_to_ids("<|end|>")


def export(*words):
    assert main(["export", *words]) == 0


def memorize(folder, record, more):
    data = write_lines([record], "one.jsonl")
    command = f"--workload llm --base-model {folder} --data {data} --holdout 0 --context 32 --global-batch-size 1"
    assert main(f"{command} --lr 0.02 --backend cpu --checkpoint-every off --out run {more}".split()) == 0


def reply(model, folder, record):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(record["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(prompt["input_ids"], max_new_tokens=20, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


def test_files_are_copied_and_only_what_changed_is_patched():
    folder = save_as_version_4("base", rope_scaling=LLAMA3_ROPE)
    change("base/generation_config.json", eos_token_id=[1, END], temperature=0.6, do_sample=True)
    change_tensors(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.rand(2, 3).bfloat16()}))
    kept = {path.name for path in Path("base").iterdir()} | {"LICENSE", "preprocessor_config.json"}
    for name in ("LICENSE", "preprocessor_config.json", "pytorch_model.bin", "model.gguf", "original/params.json"):
        Path("base", name).parent.mkdir(exist_ok=True)
        Path("base", name).write_text("{ }")
    rows = train(folder)
    export("run", "out")
    export("run", "narrow", "--dtype", "bfloat16")
    assert {path.name for path in Path("out").iterdir()} == kept
    for name in kept - {"model.safetensors"}:
        assert Path("narrow", name).read_bytes() == Path("base", name).read_bytes()
    assert read("out/config.json") == read("base/config.json") | {"torch_dtype": "float32"}
    assert plain_loss(AutoModelForCausalLM.from_pretrained("out"), rows) == held_out_loss()
    assert torch.equal(tensors_in("out")["mtp.fc.weight"], tensors_in("base")["mtp.fc.weight"])
    rounded = {key: tensor.bfloat16() for key, tensor in tensors_in("out").items()}
    torch.testing.assert_close(tensors_in("narrow"), rounded, rtol=0, atol=0)


def test_float16_refuses_a_weight_that_it_cannot_hold():
    folder = save_model("base")
    change_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][-1].fill_(1e5))
    train(folder, "--steps", "1")
    assert "model.embed_tokens.weight has the value" in refusal("export", "run", "out", "--dtype", "float16")


def test_names_without_the_models_prefix_are_kept():
    folder = save_model("base", "gpt2")
    change_tensors(folder, lambda old: old.update({key.removeprefix("transformer."): old.pop(key) for key in [*old]}))
    rows = train(folder)
    export("run", "out")
    assert tensors_in("out").keys() == tensors_in("base").keys()
    assert plain_loss(AutoModelForCausalLM.from_pretrained("out"), rows) == held_out_loss()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # the other class's
@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_a_model_with_a_vision_tower_keeps_its_class(family):
    folder = save_with_tower("base", family)
    rows = train(folder, "--lora-rank", "2", "--no-pack", "--add-tokens", "<|end|>")
    export("run", "adapter")
    export("run", "merged", "--merge")
    base, merged = tensors_in("base"), tensors_in("merged")
    assert read("merged/config.json")["architectures"] == read("base/config.json")["architectures"]
    assert merged.keys() == base.keys() and (tower := [key for key in base if "vis" in key])
    assert all(torch.equal(merged[key].float(), base[key].float()) for key in tower)
    assert not any("vis" in key for key in tensors_in("adapter"))
    for loader in (AutoModelForImageTextToText, AutoModelForCausalLM):
        adapted = peft.PeftModel.from_pretrained(loader.from_pretrained("base", dtype=torch.float32), "adapter")
        assert plain_loss(adapted, rows) == held_out_loss() == plain_loss(loader.from_pretrained("merged"), rows)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5"])
def test_a_model_from_scratch_gets_its_familys_usual_names(family):
    folder = save_with_tower("base", family) if family == "qwen3_5" else save_model("base", family, num_local_experts=2)
    usual = tensors_in(folder).keys()
    os.remove("base/model.safetensors")
    rows = train(folder, "--from-scratch", "--no-pack", "--steps", "1")
    export("run", "out")
    model = AutoModelForCausalLM.from_pretrained("out")
    assert plain_loss(model, rows) == held_out_loss() and read("out/config.json")["architectures"] == [
        type(model).__name__
    ]
    assert tensors_in("out").keys() == (model.state_dict().keys() if family == "qwen3_5" else usual)  # with no tower


def test_the_tuned_model_stops_at_the_token_that_ends_its_turns():
    record = chat("the fox", "a dog")
    memorize(save_as_version_4("base"), record, "--steps 25")
    export("run", "out")
    assert reply(AutoModelForCausalLM.from_pretrained("out"), "out", record) == "a dog<|end|>"
    assert read("out/generation_config.json")["eos_token_id"] == [1, END]
    assert AutoTokenizer.from_pretrained("out").eos_token_id == read("out/config.json")["eos_token_id"] == END


def test_a_released_run_stops_at_its_templates_end_of_turn():
    unpack("formats-2-3-llm", Path())
    export("whole-finished", "out")
    assert read("out/generation_config.json")["eos_token_id"] == [1, END]
    assert Path("out/tokenizer_config.json").read_bytes() == Path("base/tokenizer_config.json").read_bytes()


def test_lora_learns_an_end_token_that_pretraining_left_untrained(capsys):
    def reserve(tensors):
        tensors["lm_head.weight"][[END, *range(300, 320)]] = tensors["lm_head.weight"][300].clone()

    folder, record = save_model("base", initializer_range=0.5), chat("the fox", "a dog")
    change_tensors(folder, reserve)
    memorize(folder, record, "--steps 60 --lora-rank 8")
    export("run", "merged", "--merge")
    tokens = make_tokenizer().apply_chat_template(record["messages"], return_tensors="pt")["input_ids"][:, :-2]
    assert AutoModelForCausalLM.from_pretrained("merged")(tokens).logits[0, -1].softmax(0)[END] > 0.5  # not 1 in 21
    export("run", "adapter")
    assert "does not stop at <|end|>" in capsys.readouterr().err
    assert read("adapter/adapter_config.json")["trainable_token_indices"] == {"embed_tokens": [END], "lm_head": [END]}
    assert END in transformers.GenerationConfig.from_pretrained("adapter").eos_token_id


def test_the_trained_row_of_the_padding_token_may_stay_as_it_is():
    memorize(save_model("base", pad_token_id=END), chat("the fox", "a dog"), "--steps 12 --lora-rank 2")
    rows = [each for name, each in hpcddp.load_weights("run").items() if "embed_tokens.token_adapter.train" in name]
    assert not rows[0].any() and result_of("run")["checks"]["health"]["status"] == "passed"


@pytest.mark.parametrize("lora, tied", [(False, True), (True, True), (True, False)])
def test_added_tokens_are_trained_and_exported(lora, tied):
    folder, record = save_as_version_4("base", tie_word_embeddings=tied), chat("the <a>", "<b> dog")
    memorize(folder, record, f"--steps 40 --add-tokens <a>,<b> {'--lora-rank 8' * lora}")
    export("run", "out", *["--merge"] * lora)
    model, size = AutoModelForCausalLM.from_pretrained("out"), read("base/config.json")["vocab_size"]
    assert AutoTokenizer.from_pretrained("out").encode("<a><b>", add_special_tokens=False) == [size, size + 1]
    assert reply(model, "out", record) == "<b> dog<|end|>" and tensors_in("out").keys() == tensors_in("base").keys()
    for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        assert len(table) == size + 2 and (table[size] - table[size + 1]).norm() > 0.05  # they began equal
    if lora:
        export("run", "adapter")
        adapted, tokens = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float32), torch.arange(9)
        torch.testing.assert_close(adapted(size + 1 - tokens[None]).logits, model(size + 1 - tokens[None]).logits)


class Logged(hpcddp.Llm):
    def on_log(self, record):
        pass


class WithAnotherHead(hpcddp.Llm):
    def model(self):
        model = super().model()
        model.probe = torch.nn.Linear(2, 2).requires_grad_(False)
        return model


def test_a_subclass_exports_like_llm_without_its_code(base):
    Path("mine.py").write_text(f"from {__name__} import Logged")
    rows = train(base, "--workload", "mine.py:Logged", "--lora-rank", "2")
    Path("mine.py").unlink()
    export("run", "adapter")
    export("run/checkpoints/step-00000003", "merged", "--merge")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float32)
    assert plain_loss(adapted, rows) == held_out_loss()
    assert plain_loss(AutoModelForCausalLM.from_pretrained("merged"), rows) == held_out_loss()


def test_a_subclass_with_a_model_of_its_own_exports_its_state_dict(base, capsys):
    train(base, "--workload", f"{__name__}:WithAnotherHead", "--steps", "1")
    export("run", "out")
    assert "only its state_dict" in capsys.readouterr().err
    torch.testing.assert_close(tensors_in("out"), hpcddp.load_weights("run"))


@pytest.mark.parametrize("named", [True, False])
def test_a_reward_model_is_refused(base, named, capsys):
    shutil.copytree(base, "reward")
    transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained("reward")
    if not named:
        change("reward/config.json", architectures=None)
    assert main(training("reward")) == 2
    assert ("is a LlamaForSequenceClassification" if named else "lack lm_head.weight") in capsys.readouterr().err


def test_a_model_of_the_hub_gets_the_files_that_training_did_not_fetch(base, monkeypatch, capsys):
    commit, cache = "c0ffee" + "0" * 34, Path("hub/models--owner--tiny").absolute()
    snapshot = shutil.copytree(base, cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    assert main(training("owner/tiny", "--steps", "1")) == 0
    export("run", "offline")
    assert "may lack the licence" in capsys.readouterr().err

    def download(name, allow_patterns, **_):
        for each in {*allow_patterns} & {*offered}:
            (snapshot / each).write_text(each)
        return snapshot

    offered = ["LICENSE", "consolidated.safetensors", "onnx/config.json"]
    listing = huggingface_hub.ModelInfo(id="owner/tiny", siblings=[{"rfilename": name} for name in offered])
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: listing)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    export("run", "out")
    assert {*os.listdir("out")} == {*os.listdir(snapshot)} == {*os.listdir(base), "LICENSE"}
