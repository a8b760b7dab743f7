"""Pairs and labels as records: their forms, their tokens and their rows."""

import json
from pathlib import Path

import pytest

from hpcddp.cli import main
from hpcddp.errors import UsageError
from hpcddp.workloads.llm import Llm
from tests.llm.preferences import PAIRS
from tests.llm.tiny import sentence, write_lines

ASK, GOOD, BAD = ({"role": r, "content": c} for r, c in [("user", "the"), ("assistant", "fox"), ("assistant", "dog")])
PROMPT = "<s><|start|>user\nthe<|end|>\n<|start|>assistant\n"


def load(base, records, objective="dpo", **options):
    path = records if isinstance(records, str) else write_lines(records)
    return Llm(base, path, objective=objective, **{"holdout": 0, "context": 64} | options)


def read(*arguments, **options):
    """Each sequence's text, and that of its trained tokens."""
    llm = load(*arguments, **options)
    records = [record for index in range(len(llm.rows[0])) for record in llm.rows[0].records(index)]
    return [(llm.decode(tokens.tolist()), llm.decode(tokens[trained].tolist())) for tokens, trained in records]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "the", "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [ASK], "chosen": "fox", "rejected": "dog"},
        {"prompt": "the", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD], "score_chosen": 8},
        {"prompt": [ASK], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"instruction": "the", "input": "", "chosen": "fox", "rejected": "dog"},
        {"Chosen": json.dumps([ASK, GOOD]), "Rejected": json.dumps([ASK, BAD]), "prompt": None},
        {
            "conversations": [{"from": "human", "value": "the"}],
            "chosen": {"from": "gpt", "value": "fox"},
            "rejected": {"from": "gpt", "value": "dog"},
        },
    ],
)
def test_every_form_of_a_pair_of_chats_gives_the_same_tokens(base, record):
    assert read(base, [record]) == [(PROMPT + end, end) for end in ("fox<|end|>\n", "dog<|end|>\n")]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "the quick", "chosen": " fox", "rejected": " dog</s>"},
        {"prompt": "the quick ", "chosen": "fox", "rejected": "dog"},
        {"chosen": "the quick fox", "rejected": "the quick dog"},
    ],
)
def test_texts_are_compared_from_the_token_in_which_they_part(base, record):
    (chosen, first), (rejected, second) = read(base, [record])
    assert (chosen, rejected) == ("<s>the quick fox</s>", "<s>the quick dog</s>")
    assert chosen.removesuffix(first) == rejected.removesuffix(second) in ("<s>the quick", "<s>the quick ")


def test_answers_that_both_chats_begin_with_are_prompt(base):
    found = read(base, [{"chosen": [ASK, BAD, ASK, GOOD], "rejected": [ASK, BAD, ASK, BAD]}])
    assert [trained for _, trained in found] == ["fox<|end|>\n", "dog<|end|>\n"]


def test_a_table_of_pairs_with_other_names(base):
    Path("a.csv").write_text("system,question,good,bad\nover,the,fox,dog\n")
    found = read(base, "a.csv", columns="instruction=question,chosen=good,rejected=bad")
    assert found[1] == ("<s><|start|>system\nover<|end|>\n" + PROMPT[3:] + "dog<|end|>\n", "dog<|end|>\n")


@pytest.mark.parametrize(
    "objective, record, message",
    [
        ("sft", {"chosen": "a", "rejected": "b"}, "add --objective dpo or --objective reward"),
        ("sft", {"text": "a", "label": 1}, "only --objective classify reads"),
        ("dpo", {"text": "a"}, "needs chosen and rejected, and the record has text; use --objective sft"),
        ("dpo", {"prompt": "a", "chosen": "b"}, "needs chosen and rejected"),
        ("dpo", {"system": "a", "question": "b", "chosen": "c", "rejected": "d"}, "--columns instruction=question"),
        ("dpo", {"system": "a", "chosen": "c", "rejected": "d"}, "has system"),
        ("dpo", {"system": "a", "prompt": "b", "chosen": "c", "rejected": "d"}, "--columns instruction=COLUMN"),
        ("reward", {"good": "a", "bad": "b"}, "--columns instruction=question,chosen=better,rejected=worse"),
        ("classify", {"sentence": "a", "category": "b"}, "--columns text=sentence,label=category"),
        ("classify", {"sentence": "a", "label": "b"}, "--columns text=sentence,label=category"),
        ("classify", {"text": "a", "label": " "}, "the label is empty; fill it in"),
        ("classify", {"text": "a", "label": None}, "the label is empty; fill it in"),
        ("reward", {"text": "a", "label": 0}, "use --objective classify"),
        ("classify", {"chosen": "a", "rejected": "b"}, "use --objective dpo or reward"),
        ("classify", {"text": "a"}, "needs label.*use --objective sft, or add --columns label=COLUMN"),
        ("classify", {"text": "a", "label": [1, 2]}, r"label is \[1, 2\]; give it one class"),
        ("dpo", {"chosen": "a", "rejected": [ASK, BAD]}, "give both the same form"),
        ("dpo", {"chosen": [ASK], "rejected": [ASK, BAD]}, "no message has the role assistant"),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": "c", "image": "a.png"}, "only text is learned"),
    ],
)
def test_a_record_of_the_wrong_form_is_refused(base, objective, record, message):
    with pytest.raises(UsageError, match=f"data.jsonl, line 1: .*{message}"):
        read(base, [record], objective)


@pytest.mark.parametrize("pack", [True, False])
def test_a_pair_is_never_parted(base, pack):
    rows = load(base, PAIRS, pack=pack, context=128).rows[0]
    sequences = [rows.sequences(index) for index in range(len(rows))]
    pairs = sorted(pair for row in sequences for pair in zip(row[::2], row[1::2], strict=True))
    assert pairs == [(2 * number, 2 * number + 1) for number in range(len(PAIRS))]
    assert len(rows) < len(PAIRS) if pack else len(rows) == len(PAIRS)


def test_a_pair_that_is_too_long_is_cut_or_left_out_whole(base):
    long = " ".join(map(sentence, range(30)))
    records = [
        {"prompt": "the", "chosen": " fox", "rejected": " " + long},
        {"prompt": long, "chosen": " fox", "rejected": " dog"},
        {"prompt": "the", "chosen": f" {long} fox", "rejected": f" {long} dog"},
        PAIRS[0],
    ]
    llm = load(base, records)
    assert len(llm.loaded[0].store) == 2 and len(llm.loaded[0].store[1][0]) == 64
    assert "3 records cut to --context 64, and 2 of them left out" in llm.data_warnings()[0]
    llm = load(base, records, "reward")
    assert len(llm.loaded[0].store) == 1 and "3 pairs left out" in llm.data_warnings()[0]


@pytest.mark.parametrize(
    "cells, names, values",
    [
        (["10", "2", "2"], ["2", "10"], [1, 0, 0]),
        (["good", " bad", "007"], ["007", "bad", "good"], [2, 1, 0]),
        (["1", "0.5", "-2e0"], None, [1, 0.5, -2]),
    ],
)
def test_labels_are_classes_or_numbers_in_any_file(base, cells, names, values):
    Path("a.csv").write_text("text,label\n" + "".join(f"the,{cell}\n" for cell in cells))
    typed = [cell if names and "good" in names else json.loads(cell) for cell in cells]
    for path in "a.csv", write_lines([{"text": "the", "label": label} for label in typed]):
        llm = load(base, path, "classify", pack=False)
        assert llm.label_names == names and [target["value"][0] for _, target in llm.dataset()] == values


def test_a_held_out_class_that_training_lacks_is_refused(base):
    held = write_lines([{"text": "a", "label": "c"}], "held.jsonl")
    llm = load(base, [{"text": "a", "label": name} for name in "ab"], "classify", eval_data=held)
    with pytest.raises(
        UsageError, match="held.jsonl, line 1: the record has the label c, and the model's labels are a"
    ):
        llm.eval_dataset()


def preview_labels(base, training, held_out, header="text,label"):
    for name, cells in ("a.csv", training), ("b.csv", held_out):
        Path(name).write_text("\n".join([header, *(f"the,{cell}" for cell in cells)]))
    return main(f"preview --base-model {base} --data a.csv --eval-data b.csv --objective classify".split())


@pytest.mark.parametrize(
    "training, held_out, message",
    [
        (["a", "a"], ["a"], "every record of a.csv has the label a"),
        (["a", "", "b"], ["a"], "a.csv, line 3: the label is empty"),
        (range(100, 160), [100], "60 of these 60 classes have one record. To predict a number, write 100.0 for 100"),
        ([1, 0.5, "N/A"], [1], "classes (N/A in a.csv, line 4) and numbers (0.5 in a.csv, line 3)"),
        (["a", "b"], ["a", "c", "d"], "b.csv, line 3: the record has the label c"),
        ([0, 1], [1, 0.5], "b.csv, line 3: the record has a number as its label"),
        ([0.5, 1], [1, "N/A"], "b.csv, line 3: the record has the label N/A, and the model's labels are numbers"),
    ],
)
def test_preview_refuses_the_labels_that_training_would(base, capsys, training, held_out, message):
    assert preview_labels(base, training, held_out) == 2 and message in capsys.readouterr().err


def test_a_table_with_other_names_gets_its_objectives_advice(base, capsys):
    assert preview_labels(base, "ab", "a", "sentence,category") == 2
    assert "--columns text=sentence,label=category" in capsys.readouterr().err


@pytest.mark.parametrize(
    "training, kind", [([100.0, *range(1, 60)], "numbers"), ([*range(30)] * 2, "the classes 1, 4")], ids=["one", "many"]
)
def test_whole_held_out_labels_are_of_the_models_kind(base, capsys, training, kind):
    assert preview_labels(base, training, [1, 4]) == 0 and f"b.csv: the labels are {kind}" in capsys.readouterr().out


def test_preview_shows_both_sides(base, capsys):
    data = write_lines([{"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}])
    assert main(["preview", "--base-model", base, "--data", data, "--objective", "dpo"]) == 0
    shown = capsys.readouterr().out
    assert "record 1, rejected: " in shown and r"assistant\n[[dog<|end|>\n]]" in shown and "1 chat pair;" in shown
