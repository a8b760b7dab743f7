"""`--objective dpo` and an objective of one's own, on one rank, against a plain loop and against TRL."""

import math
import shutil
import sys
from pathlib import Path

import h5py
import pytest
import torch
import transformers

import hpcddp
from hpcddp.cli import main
from hpcddp.launch import signals
from hpcddp.training import starting_pass
from hpcddp.workloads.llm import Llm
from tests.launching import metrics_of, mpirun, result_of, run
from tests.llm import preferences, tiny
from tests.llm.preferences import CHAT_PAIRS, OPTIONS, PAIRS, STEPS, TEXT_PAIRS, gap, train_plainly
from tests.ranks.test_reference_modules import unasked  # noqa: F401
from tests.standins import attention as standins

SIMPO = str(Path(__file__).parents[2] / "examples/simpo.py:SimPO")
STORED = Path("run", starting_pass.FILE)


def command(base, *more, pairs=PAIRS, steps=STEPS, workload="llm"):
    """Each step has all pairs, unless `more` gives another batch."""
    data = tiny.write_lines(pairs)
    rows = Llm(base, data, context=128, holdout=0, objective="dpo", pack="--no-pack" not in more).rows[0]
    words = f"--workload {workload} --base-model {base} --data {data} --context 128 --holdout 0 --objective dpo"
    batch = [] if "--global-batch-size" in more else ["--global-batch-size", str(len(rows))]
    return [*words.split(), *OPTIONS, *batch, *f"--steps {steps} --log-interval 1 --out run".split(), *more]


def weights(run="run"):
    return hpcddp.load_weights(f"{run}/model.h5")


@pytest.mark.parametrize(
    "family, more",
    [
        ("llama", ["--microbatches", "2", "--reference", "2", "--replay", "1"]),
        ("llama", ["--no-pack", "--activation-checkpointing"]),
        ("llama", ["--attention", "eager"]),
        ("gpt2", []),  # which has dropout, and a table of positions
        ("mistral", []),
        ("bloom", ["--no-pack", "--reference", "1"]),  # whose records cannot share a row
    ],
)
def test_dpo_equals_a_plain_loop(family, more):
    base = tiny.save_model("base", family, **{"sliding_window": 6} if family == "mistral" else {})
    assert main(command(base, *more)) == 0
    model, losses = train_plainly(base)
    lines = metrics_of("run")
    assert [line["loss"] for line in lines] == pytest.approx(losses, abs=1e-5) and losses[-1] < losses[0] - 0.05
    assert gap(weights(), model) < 1e-5
    assert lines[-1]["train"]["accuracy"] > 0.8 and lines[-1]["train"]["margin"] > 0.1


def test_a_prompt_is_computed_once(base, monkeypatch):
    computed, forward = [], torch.nn.Embedding.forward
    words, tokenizer = command(base, "--no-compare-params", steps=1), transformers.AutoTokenizer.from_pretrained(base)
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda *all: computed.append(all[1].numel()) or forward(*all))
    assert main(words) == 0
    pairs = [preferences.tokens_of(tokenizer, pair) for pair in PAIRS]
    assert computed[-1] == sum(len(chosen) + len(rejected) - prompt - 1 for prompt, (chosen, rejected) in pairs)


def test_a_plain_mean_is_refused(base):
    class Mean(Llm):
        def loss_terms(self, predictions):
            return {"loss": predictions.pair_means(predictions.log_probs)[0].mean()}

    with pytest.raises(hpcddp.UsageError, match=r'return {"loss": predictions.over_pairs'):
        Mean(base, tiny.write_lines(PAIRS), objective="dpo").dataset()


def test_a_model_on_the_meta_device_does_not_spoil_its_familys_trial(base):
    workload = Llm(base, tiny.write_lines(PAIRS), objective="dpo", from_scratch=True)
    with torch.device("meta"):
        workload.model()
    assert "position_ids" in workload.dataset()[0][0]


def test_simpo_is_one_method_and_needs_no_starting_model(base):
    assert main(command(base, workload=SIMPO)) == 0
    assert gap(weights(), train_plainly(base, preferences.simpo)[0]) < 1e-5 and not STORED.exists()
    assert main(["export", "run", "tuned"]) == 0


@pytest.mark.parametrize("pairs", [TEXT_PAIRS, CHAT_PAIRS], ids=["text", "chat"])
def test_the_gradients_are_trls(base, pairs):
    import datasets
    import trl

    assert main(command(base, pairs=pairs, steps=3)) == 0
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(base, pad_token="</s>"),
    )
    settings = {"max_steps": 3, "per_device_train_batch_size": len(pairs), "lr_scheduler_type": "constant"}
    plain = {"bf16": False, "use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    trl.DPOTrainer(
        model,
        transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32),
        trl.DPOConfig("trl", **settings, **plain),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tokenizer,
        optimizers=(torch.optim.SGD(model.parameters(), preferences.LR, 0.9), None),
    ).train()
    assert gap(weights(), model) < 1e-5


def test_the_starting_models_pass_goes_on_after_a_stop_and_a_torn_write(base, monkeypatch, capsys):
    words, append = command(base, "--no-pack", "--microbatches", "4"), starting_pass.StartingPass._append
    with monkeypatch.context() as patch:
        patch.setattr(starting_pass.StartingPass, "_append", lambda *all: [append(*all), signals.requested.set()])
        assert main(words) == 75
    STORED.write_bytes(STORED.read_bytes() + b"torn")
    assert main([*words, "--resume"]) == 0
    assert "reads 9 samples, once; 3 are known already" in capsys.readouterr().out
    assert gap(weights(), train_plainly(base)[0]) < 1e-5 and STORED.stat().st_size == 24 * 16


def test_a_run_that_is_killed_in_the_pass_goes_on_under_another_layout(base, capsys):
    Path("dying.py").write_text(
        "import os, sys, signal\n"
        "from hpcddp.cli import main\n"
        "from hpcddp.training.starting_pass import StartingPass\n"
        "append = StartingPass._append\n"
        "StartingPass._append = lambda *all: [append(*all), os.kill(os.getpid(), signal.SIGKILL)]\n"
        "main(sys.argv[1:])\n"
    )
    words = command(base, "--no-pack", "--microbatches", "3")
    assert run([*mpirun(2), sys.executable, "dying.py", *words]).status != 0
    assert main([*words, "--resume"]) == 0
    assert "reads 8 samples, once; 4 are known already" in capsys.readouterr().out
    assert gap(weights(), train_plainly(base)[0]) < 1e-5


def test_sharing_a_prompt_under_a_kernel_in_bf16_raises_no_alarm(base, monkeypatch, unasked):  # noqa: F811
    with standins.flash_on_cpu():
        standins.offer(monkeypatch, standins.Flash())
        assert main(command(base, "--precision", "bf16", "--replay", "1")) == 0
    result, (_, losses) = result_of("run"), train_plainly(base)
    assert result["kernels"]["attention"] == "varlen_flash" and result["checks"]["reference"]["status"] == "passed"
    # The base is exact in bf16, so the first small updates are rounded away until they add up in the masters.
    assert [line["loss"] for line in metrics_of("run")] == pytest.approx(losses, abs=2e-2)


def test_a_longer_run_has_the_same_starting_model_read_the_rest(base):
    """Only the rows that a run needs are read, and --init-from is the start, not the base and not the checkpoint."""
    other = tiny.save_model("other", initializer_range=0.1)
    small = ["--no-pack", "--global-batch-size", "2", "--checkpoint-every", "1", "--init-from", other]
    assert main(command(base, *small, steps=2)) == 0
    assert STORED.stat().st_size == 8 * 16
    assert main(command(base, *small, "--resume", steps=4)) == 0
    assert main([*command(other, *small[:-2], steps=4), "--out", "whole"]) == 0
    assert all(torch.allclose(each, weights("whole")[name], atol=1e-6) for name, each in weights().items())
    shutil.copy(Path(base, "model.safetensors"), other)
    assert main(command(base, *small, "--resume", steps=5)) == 2


def test_evaluate_compares_with_the_starting_model_on_other_pairs(base, capsys):
    words = command(base, "--lora-rank", "4", "--eval-data", tiny.write_lines(CHAT_PAIRS, "a.jsonl"), pairs=TEXT_PAIRS)
    assert main(words) == 0
    assert main(["export", "run", "tuned", "--merge"]) == 0
    first, model = (transformers.AutoModelForCausalLM.from_pretrained(f, dtype=torch.float32) for f in (base, "tuned"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)

    def plain(pairs):
        losses = [preferences.dpo(model, first, *preferences.tokens_of(tokenizer, pair)).item() for pair in pairs]
        return sum(losses) / len(losses)

    assert metrics_of("run")[-1]["eval"]["loss"] == pytest.approx(plain(CHAT_PAIRS), abs=1e-5)
    swapped = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"] + " dog"} for pair in TEXT_PAIRS]
    assert main(["evaluate", "run", "--eval-data", tiny.write_lines(swapped, "b.jsonl")]) == 0
    loss = float(capsys.readouterr().out.rpartition("held out: loss ")[2].split()[0])
    assert loss == pytest.approx(plain(swapped), abs=1e-5) and loss > math.log(2) + 1e-3


@pytest.mark.parametrize("family, more", [("llama", []), ("bloom", ["--no-pack"])])
def test_predictions_have_a_row_for_each_pair(family, more, capsys):
    base, left_out = tiny.save_model("base", family), {"prompt": "dog " * 200, "chosen": "a", "rejected": "the"}
    held_out = tiny.write_lines([PAIRS[0], left_out, *PAIRS[1:]], "held.jsonl")
    assert main(command(base, *more, "--eval-data", held_out, steps=1)) == 0
    assert main(["evaluate", "run", "--predictions", "found.h5"]) == 0
    assert capsys.readouterr().out.count("(12 pairs)") == 2
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    pairs = [preferences.tokens_of(tokenizer, pair) for pair in PAIRS]
    first, last = (
        torch.tensor([[preferences.log_probs(model, at, side).sum().item() for side in both] for at, both in pairs])
        for model in (train_plainly(base, steps=steps)[0] for steps in (0, 1))
    )
    gains = last - first
    wanted = {"chosen": last[:, 0], "rejected": last[:, 1], "margin": 0.1 * (gains[:, 0] - gains[:, 1])}
    with h5py.File("found.h5") as file:
        assert file["records"][()].tolist() == [0, *range(2, 13)]
        found = {name: torch.from_numpy(each[()]) for name, each in file["outputs"].items()}
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-5)
