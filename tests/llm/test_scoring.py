"""`--objective reward` and `classify` in one process, against transformers' own classes on each record alone."""

import json
import sys
from pathlib import Path

import h5py
import pytest
import torch
import transformers

from hpcddp.cli import main
from hpcddp.errors import UsageError
from hpcddp.workloads.llm import Llm, pooling
from tests.launching import metrics_of, mpirun, result_of, run
from tests.llm import scoring, tiny
from tests.llm.preferences import CHAT_PAIRS, TEXT_PAIRS
from tests.llm.running import refusal, training
from tests.llm.scoring import CLASSES, NAMES, NUMBERS, PAIRS, STOCK, TWO_TEXTS, save_base, scores_of, train_plainly
from tests.ranks.test_reference_modules import unasked  # noqa: F401


def train(base, records, more="", out="run", **data):
    flags = scoring.flags(base, scoring.write_data(records, "."), records, **data)
    assert main(f"{flags} --steps 2 --backend cpu --out {out} {more}".split()) == 0


def export(*more, run="run", out="export"):
    assert main(["export", run, out, *more]) == 0
    return out


def predictions(*more):
    assert main(["evaluate", "run", "--backend", "cpu", "--predictions", "found.h5", *more]) == 0
    with h5py.File("found.h5") as file:
        names = [f"{group}/{name}" for group in ("outputs", "targets") for name in file.get(group, ())]
        return {name: file[name][()] for name in [*names, "records"]}


@pytest.mark.parametrize(
    ("family", "records", "pack"),
    [
        ("llama", CLASSES, True),
        ("mixtral", PAIRS, True),
        ("gpt2", NUMBERS, False),
        ("bert", TWO_TEXTS, True),
        ("roberta", PAIRS, True),
        ("distilbert", CLASSES, True),
        ("modernbert", NUMBERS, True),
        ("deberta-v2", PAIRS, False),
    ],
    ids=lambda value: scoring.objective_of(value) if isinstance(value, list) else None,
)
def test_training_evaluation_and_export_equal_a_plain_loop(family, records, pack):
    base = save_base(
        "base", family, **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop") * (family == "gpt2"), 0.0)
    )
    train(base, records, "--reference 1 --replay 1", pack=pack, context=32 if family in scoring.ENCODERS else 64)
    assert result_of(Path("run"))["checks"]["reference"]["status"] == "passed"
    plain, tokenizer = train_plainly(base, records, 2)
    scoring.assert_same_weights(export(), plain)
    wanted = scores_of(plain, tokenizer, records[:9])
    expected = {name: value.item() for name, value in scoring.metrics(wanted, records[:9]).items()}
    assert {name: metrics_of("run")[-1]["eval"][name] for name in expected} == pytest.approx(expected, abs=1e-5)

    found, classify = predictions(), transformers.pipeline("text-classification", "export", device="cpu")
    assert found["records"].tolist() == list(range(9))
    if records is PAIRS:
        assert found["outputs/chosen"] == pytest.approx(wanted[:, 0].numpy(), abs=1e-5)
        assert found["outputs/rejected"] == pytest.approx(wanted[:, 1].numpy(), abs=1e-5)
        texts = [record["prompt"] + record["chosen"] for record in records[:9]]
    else:
        assert found["outputs/logits"] == pytest.approx(wanted.numpy(), abs=1e-5)
        texts = [{key: value for key, value in record.items() if key != "label"} for record in records[:9]]
    answers = classify(texts, batch_size=4)
    if records in (PAIRS, NUMBERS):
        assert [answer["score"] for answer in answers] == pytest.approx(wanted[:, 0].tolist(), abs=1e-5)
    else:
        names = [NAMES[place] for place in wanted.argmax(1)]
        assert [answer["label"] for answer in answers] == [name.decode() for name in found["outputs/label"]] == names
        assert [answer["score"] for answer in answers] == pytest.approx(wanted.softmax(1).amax(1).tolist(), abs=1e-5)
        assert [name.decode() for name in found["targets/label"]] == [record["label"] for record in records[:9]]


@pytest.mark.parametrize(
    ("family", "records", "lora"),
    [
        ("llama", PAIRS, {"target_modules": ["q_proj", "down_proj"]}),
        ("bert", CLASSES, {"target_modules": ["query", "dense"], "modules_to_save": ["pooler"]}),
    ],
    ids=["llama", "bert"],
)
def test_lora_trains_the_head_too_and_exports_both_ways(family, records, lora):
    base, context = save_base("base", family), 32 if family == "bert" else 64
    train(base, records, f"--lora-rank 2 --lora-targets {','.join(lora['target_modules'])}", context=context)
    plain, tokenizer = train_plainly(base, records, 2, lora)
    scoring.assert_same_weights(export("--merge", out="merged"), plain)
    config = transformers.AutoConfig.from_pretrained(f"{export()}/classifier_config.json")
    adapted = STOCK.from_pretrained("export", config=config, dtype=torch.float32)
    wanted = scores_of(plain, tokenizer, records)
    torch.testing.assert_close(scores_of(adapted, tokenizer, records), wanted, atol=1e-5, rtol=0)
    loss = scoring.metrics(wanted, records)["loss"].item()
    for number, start in enumerate(["--init-from export --lora-rank 2", "--init-from export", "--init-from run"]):
        train(base, records, f"{start} --log-interval 1", out=f"next{number}", context=context)
        assert metrics_of(f"next{number}")[0]["loss"] == pytest.approx(loss, abs=1e-5)
        assert not result_of(Path(f"next{number}"))["warnings"]


@pytest.mark.parametrize(
    ("pairs", "padding"),
    [(TEXT_PAIRS, None), (TEXT_PAIRS, "<|call|>"), (CHAT_PAIRS, None)],
    ids=["text", "pad", "chat"],
)
def test_a_reward_model_trains_as_trls_and_its_export_reads_the_same_token(pairs, padding):
    import datasets
    import trl

    base, tokenizer = save_base("base", "llama"), tiny.make_tokenizer()
    tokenizer.pad_token = padding
    tokenizer.save_pretrained(base)
    train(base, pairs, context=128)
    torch.manual_seed(3)
    model = STOCK.from_pretrained(base, num_labels=1, dtype=torch.float32)
    settings = {"max_steps": 2, "per_device_train_batch_size": len(pairs), "lr_scheduler_type": "constant"}
    plain = {"bf16": False, "use_cpu": True, "report_to": [], "save_strategy": "no", "max_grad_norm": 0}
    trl.RewardTrainer(
        model,
        trl.RewardConfig("trl", **settings, **plain),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tokenizer,
        optimizers=(torch.optim.SGD(model.parameters(), 0.01), None),
    ).train()
    scoring.assert_same_weights(export(), model)
    exported, tokenizer = STOCK.from_pretrained("export"), transformers.AutoTokenizer.from_pretrained("export")
    encode = tokenizer.apply_chat_template if pairs is CHAT_PAIRS else tokenizer
    batch = encode([pair["prompt"] + pair["chosen"] for pair in pairs], padding=True, return_tensors="pt")
    assert exported(**batch).logits[:, 0].tolist() == pytest.approx(predictions()["outputs/chosen"], abs=1e-5)


def test_a_killed_run_goes_on_under_another_layout():
    Path("dying.py").write_text(
        "import os, signal, sys\n"
        "from hpcddp.cli import main\n"
        "from hpcddp.training.trainer import Trainer\n"
        "step = Trainer.take_step\n"
        "def dying(*all, **named):\n"
        "    if os.path.exists('run/checkpoints/step-00000001/manifest.json'):\n"
        "        os.kill(os.getpid(), signal.SIGKILL)\n"
        "    return step(*all, **named)\n"
        "Trainer.take_step = dying\n"
        "main(sys.argv[1:])\n"
    )
    base = save_base("base", "distilbert")
    flags = scoring.flags(base, scoring.write_data(CLASSES, "."), CLASSES)
    words = f"{flags} --steps 5 --checkpoint-every 1 --backend cpu --out run".split()
    assert run([*mpirun(2), sys.executable, "dying.py", *words, "--tensor-parallel", "2"]).status != 0
    assert Path("run/checkpoints/step-00000001").exists() and not Path("run/model.h5").exists()
    assert main([*words, "--resume", "--tensor-parallel", "1"]) == 0
    scoring.assert_same_weights(export(), train_plainly(base, CLASSES, 5)[0])


@pytest.mark.parametrize(
    ("spelling", "exported"),
    [
        (str.lower, "SO-SO GOOD BAD"),
        (["SO-SO", "GOOD", "BAD"].index, "SO-SO GOOD BAD"),
        ("{}!".format, "BAD! GOOD! SO-SO!"),
    ],
    ids=["case", "numbers", "others"],
)
def test_a_classifier_is_tuned_further_in_the_order_of_its_own_labels(spelling, exported):
    base = save_base("base", "bert", STOCK, id2label=dict(enumerate(["SO-SO", "GOOD", "BAD"])))
    train(base, [record | {"label": spelling(record["label"].upper())} for record in CLASSES])
    names = exported.lower().replace("!", "").split()
    scoring.assert_same_weights(export(), train_plainly(base, CLASSES, 2, names=names)[0])
    assert list(json.loads(Path("export/config.json").read_text())["id2label"].values()) == exported.split()


def test_a_classifier_with_other_labels_gets_a_new_last_layer_also_under_lora():
    base = save_base("base", "roberta", STOCK, num_labels=5)
    train(base, NUMBERS, "--lora-rank 2")
    merged, tokenizer = STOCK.from_pretrained(export("--merge")), transformers.AutoTokenizer.from_pretrained(base)
    assert scores_of(merged, tokenizer, NUMBERS[:9]).detach() == pytest.approx(
        predictions()["outputs/logits"], abs=1e-5
    )


@pytest.mark.parametrize("lora", ["", "--lora-rank 2 --add-tokens <new>"], ids=["whole", "lora"])
def test_a_reward_model_starts_from_a_tuned_language_model(base, lora):
    assert main(training(base, *lora.split(), "--out", "tuned")) == 0
    train(base, PAIRS, f"--init-from tuned {lora}", context=64)
    assert not result_of(Path("run"))["warnings"]
    merge = ["--merge"] * bool(lora)
    found, start = (
        STOCK.from_pretrained(export(*merge)),
        STOCK.from_pretrained(export(*merge, run="tuned", out="start")),
    )
    first = STOCK.from_pretrained(base, dtype=torch.float32)
    gaps = [
        (each.model.layers[1].mlp.up_proj.weight - start.model.layers[1].mlp.up_proj.weight).norm()
        for each in (found, first)
    ]
    assert gaps[0] < gaps[1] / 2


def test_an_encoders_tokens_are_its_tokenizers_even_where_they_are_cut_or_unknown():
    base, long = save_base("base", "bert"), "the quick fox " * 9
    texts = [[long], ["a ☃ dog"], [long, "a dog"], ["dog [SEP] fox"], ["a [SEP] fox", long]]
    records = [dict(zip(("text", "text_pair"), each), labels=number % 2) for number, each in enumerate(texts)]
    llm = Llm(base, tiny.write_lines(records), context=12, holdout=0, pack=False, objective="classify")
    for (inputs, target), each in zip(llm.dataset(), texts, strict=True):
        wanted, own = llm.tokenizer(*each, truncation=True, max_length=12), target["sequence"] == 0
        assert all(inputs[name][own].tolist() == wanted[name] for name in ("input_ids", "token_type_ids"))
    assert "parts of 1 record: the tokenizer has no token for them" in llm.hpcddp_data_verdict[1]


def test_predictions_give_each_records_number_though_some_are_left_out(capsys):
    base = save_base("base", "distilbert")
    train(base, CLASSES)
    other = tiny.write_lines([CLASSES[3], {"text": "dog", "label": "bad", "weight": 0}, CLASSES[4]], "other.jsonl")
    assert predictions("--eval-data", other)["records"].tolist() == [0, 2]
    out = capsys.readouterr().out
    assert "(9 records)" in out and "(2 records)" in out
    other = tiny.write_lines([{"text": "dog", "label": "fine"}], "other.jsonl")
    assert "other.jsonl, line 1: the record has the label fine" in refusal(
        "evaluate", "run", "--backend", "cpu", "--eval-data", other
    )


def test_a_resumed_run_notices_other_labels(capsys):
    base = save_base("base", "distilbert")
    train(base, CLASSES)
    train(
        base,
        [record | {"label": other["label"]} for record, other in zip(CLASSES, CLASSES[1:] + CLASSES[:1])],
        "--resume --steps 3",
    )
    assert "the data set has changed" in "".join(capsys.readouterr())


def test_a_data_sets_own_class_names_keep_their_numbers():
    import datasets

    base, names = save_base("base", "distilbert"), ["world", "sports", "business"]
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
    for name, labels in (("data.parquet", [1, 0]), ("test.parquet", [-1, -1])):
        datasets.Dataset.from_dict({"text": ["fox", "dog"], "label": labels}, features).to_parquet(name)
    llm = Llm(base, "data.parquet", holdout=0, objective="classify")
    assert llm.scorer.labels == names
    assert [token for token in llm.dataset()[0][1]["tokens"].tolist() if token >= 0] == [1, 0]
    with pytest.raises(UsageError, match="label is -1, which stands for none"):
        Llm(base, "test.parquet", objective="classify").prepare()


@pytest.mark.parametrize(
    ("family", "records", "options", "message"),
    [
        ("distilbert", CLASSES, {"objective": "sft"}, "is an encoder.*use --objective classify or reward"),
        ("bert", PAIRS, {"objective": "dpo"}, "is an encoder.*use --objective classify or reward"),
        ("roberta", CLASSES, {"context": 33}, "more than the 32 positions"),
        ("deberta-v2", CLASSES, {}, "records cannot be packed.*add --no-pack"),
        ("bert", CLASSES[:1] * 3, {}, "every record of data.jsonl has the label bad"),
        ("cohere2", CLASSES, {}, "no class for sequence classification"),
    ],
)
def test_refusals(family, records, options, message):
    with pytest.raises(UsageError, match=message):
        Llm(save_base("base", family), tiny.write_lines(records), **{"objective": "classify"} | options).prepare()


def test_the_trial_finds_records_that_see_each_other(monkeypatch):
    monkeypatch.setattr(pooling, "as_added_mask", lambda hidden: torch.zeros(hidden.shape).unsqueeze(1))
    with pytest.raises(UsageError, match="scores depend on what else is in the row"):
        Llm(save_base("base", "bert"), tiny.write_lines(CLASSES), objective="classify").prepare()


@pytest.mark.parametrize(("family", "records"), [("llama", PAIRS), ("llama", CLASSES), ("bert", TWO_TEXTS)])
def test_the_modules_are_compared_as_on_an_accelerator(family, records, unasked):  # noqa: F811
    dropout = {"hidden_dropout_prob": 0.1} if family == "bert" else {}
    train(save_base("base", family, **dropout), records, context=32)
    result = result_of(Path("run"))
    assert result["checks"]["reference"]["status"] == "passed" and not result["warnings"]


@pytest.mark.parametrize("objective", ["reward", "classify"])
def test_plan_counts_an_encoders_activations_without_data(objective, capsys):
    flags = f"--workload llm --objective {objective} --base-model {save_base('base', 'roberta')}"
    assert main(f"plan {flags} --instance trn1.2xlarge".split()) == 0
    printed = capsys.readouterr().out
    assert "--tensor-parallel 2" in printed and "not counted" not in printed
