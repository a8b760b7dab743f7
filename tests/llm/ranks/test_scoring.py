"""Classifiers and reward models on every layout, against transformers' own classes on each record alone."""

import h5py
import pytest

from hpcddp.cli import main
from hpcddp.parallel import blocks
from tests.llm import scoring
from tests.llm.scoring import CLASSES, NUMBERS, PAIRS, TWO_TEXTS

FSDP, ZERO, STAGES = "--strategy fsdp", "--strategy zero1", "--stages 2 --strategy fsdp"
TENSOR, BOTH = "--tensor-parallel 4", "--stages 2 --tensor-parallel 2"
SEQUENCE = "--tensor-parallel 2 --sequence-parallel --activation-checkpointing"
LORA = {"target_modules": ["query", "dense"]}


@pytest.mark.parametrize(
    ("family", "records", "layouts", "lora"),
    [
        ("llama", PAIRS, [FSDP, f"{BOTH} --sequence-parallel"], None),
        ("bert", TWO_TEXTS, [BOTH, SEQUENCE, FSDP], None),
        ("roberta", PAIRS, [f"{SEQUENCE} {FSDP}", STAGES], LORA),
        ("distilbert", CLASSES, [STAGES, TENSOR, "--strategy ddp"], None),
        ("modernbert", NUMBERS, [ZERO, f"{BOTH} --sequence-parallel"], None),
    ],
    ids=["llama", "bert", "roberta", "distilbert", "modernbert"],
)
def test_each_step_on_another_layout(command, job, folder, monkeypatch, family, records, layouts, lora):
    monkeypatch.setenv("HPCDDP_CACHE", str(folder / "cache"))
    monkeypatch.setattr(blocks, "_LARGE", 64)  # so that fsdp shards a head's layers by themselves, as in a real model
    base = job.channel.on_root(lambda: scoring.save_base(folder / "base", family))
    data = job.channel.on_root(lambda: scoring.write_data(records, folder))
    flags = job.channel.on_root(lambda: scoring.flags(base, data, records, 64 if family == "llama" else 32))
    flags += " --lora-rank 2 --lora-targets query,dense" * bool(lora)
    for steps, layout in enumerate(layouts, 1):
        result = command(f"{flags} {layout} --steps {steps} --resume")
        assert result["checks"]["reference"]["status"] == ("off" if "ddp" in layout else "passed")
    found = folder / "found.h5"
    assert main(["evaluate", str(command.out), "--backend", "cpu", "--predictions", str(found), *STAGES.split()]) == 0
    if job.rank == 0:
        plain, tokenizer = scoring.train_plainly(base, records, len(layouts), lora)
        assert main(["export", str(command.out), str(folder / "export"), *["--merge"] * bool(lora)]) == 0
        scoring.assert_same_weights(folder / "export", plain)
        wanted = scoring.scores_of(plain, tokenizer, records[:9]).numpy()
        with h5py.File(found) as file:
            name, wanted = ("rejected", wanted[:, 1]) if records is PAIRS else ("logits", wanted)
            assert file["outputs"][name][()] == pytest.approx(wanted, abs=1e-5)


def test_tensor_ranks_drop_alike_outside_their_slices(command, job, folder, monkeypatch):
    monkeypatch.setenv("HPCDDP_CACHE", str(folder / "cache"))
    rates = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}
    base = job.channel.on_root(lambda: scoring.save_base(folder / "base", "bert", **rates))
    data = job.channel.on_root(lambda: scoring.write_data(CLASSES, folder))
    flags = job.channel.on_root(lambda: scoring.flags(base, data, CLASSES))
    result = command(f"{flags} {SEQUENCE} --steps 2 --parity-every 1 --replay 1 --reference 1 --audit")
    checks = [result["checks"][name]["status"] for name in ("replicas", "replay", "reference", "reduction")]
    assert checks == ["passed"] * 4 and not result["warnings"]
