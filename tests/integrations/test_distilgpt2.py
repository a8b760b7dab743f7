"""examples/distilgpt2.py on the real model, which is downloaded by name."""

import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hpcddp import load_weights
from tests.launching import ROOT, mpirun, result_of, run

NAME = "distilbert/distilgpt2"
STRATEGIES = ("ddp", "zero1", "fsdp")
LINES = ["Ranks agree.", "The cluster trains one model on two nodes.", "Yes", "Every bit of every replica is equal."]
EACH_STRATEGY = f"""
import sys
from hpcddp.cli import main

for strategy in {STRATEGIES}:
    if status := main([*sys.argv[1:], "--strategy", strategy, "--out", strategy]):
        sys.exit(status)
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilgpt2")
    (folder / "lines.txt").write_text("\n".join(LINES))
    options = (
        "--backend cpu --data lines.txt --max-length 12 --steps 1 --batch-size 2 --reference 1 --checkpoint-every off "
        "--cleanup"
    )
    workload = ["--workload", f"{ROOT}/examples/distilgpt2.py:FineTune"]
    done = run([*mpirun(2), sys.executable, "-c", EACH_STRATEGY, *workload, *options.split()], folder, timeout=500)
    assert done.status == 0, done.output
    yield folder
    for weights in folder.glob("*/model.h5"):  # 330 MB each
        weights.unlink()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_it_passes_the_reference_and_loads_back(trained, strategy):
    result = result_of(trained / strategy)
    assert (result["status"], result["checks"]["reference"]["status"]) == ("ok", "passed")

    model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(LINES[1], return_tensors="pt")["input_ids"]
    with torch.no_grad():
        before = model(tokens, labels=tokens).loss
        model.load_state_dict(load_weights(trained / strategy))
        assert model(tokens, labels=tokens).loss < before
    assert model.lm_head.weight is model.transformer.wte.weight
