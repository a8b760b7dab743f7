"""`--objective reward` and `classify` in one process, against transformers' own classes on each record alone."""

from pathlib import Path

import h5py
import pytest
import torch
import transformers

from hpcddp.cli import main
from tests.launching import metrics_of, result_of
from tests.llm import scoring
from tests.llm.scoring import CLASSES, NAMES, NUMBERS, PAIRS, STOCK, TWO_TEXTS, save_base, scores_of, train_plainly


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
        ("llama", PAIRS, True),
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
