"""DPO under each layout, and across a change of layout, against a plain loop."""

import pytest
import torch

import hpcddp
from hpcddp.training.starting_pass import FILE
from tests.launching import metrics_of
from tests.llm.preferences import OPTIONS, PAIRS, STEPS, gap, train_plainly
from tests.llm.tiny import save_model, write_lines


@pytest.fixture
def flags(job, folder, monkeypatch):
    """A global batch is all the pairs, which are packed into rows of unequal numbers of them."""
    monkeypatch.setenv("HPCDDP_CACHE", str(folder / "cache"))
    base = job.channel.on_root(lambda: save_model(folder / "base", tie_word_embeddings=True))
    data = job.channel.on_root(lambda: write_lines(PAIRS, folder / "data.jsonl"))
    words = f"--workload llm --objective dpo --base-model {base} --data {data} --context 96 --holdout 0"
    rows = job.channel.on_root(lambda: len(hpcddp.Llm(base, data, None, 0, 96, objective="dpo").rows[0]))
    return f"{words} {' '.join(OPTIONS)} --global-batch-size {rows} --log-interval 1"


def assert_as_plain(command, job, folder, steps):
    if job.rank == 0:
        model, losses = train_plainly(folder / "base", steps=steps)
        assert [line["loss"] for line in metrics_of(command.out)] == pytest.approx(losses, abs=1e-5)
        assert gap(hpcddp.load_weights(command.out), model) < 1e-5


@pytest.mark.parametrize(
    "layout",
    [
        "--audit --replay 1",
        "--strategy fsdp --activation-checkpointing",
        "--tensor-parallel 4 --sequence-parallel",
        "--stages 2 --tensor-parallel 2 --microbatches 2",
    ],
)
def test_each_layout(command, job, folder, flags, layout):
    command(f"{flags} --steps 2 {layout}")
    assert_as_plain(command, job, folder, 2)


def test_a_family_whose_records_cannot_share_a_row(command, job, folder, flags):
    job.channel.on_root(lambda: save_model(folder / "base", "bloom"))
    command(f"{flags} --no-pack --global-batch-size {len(PAIRS)} --steps 2 --strategy fsdp")
    assert_as_plain(command, job, folder, 2)


def test_the_starting_models_pass_serves_other_layouts(command, job, folder, flags):
    layouts = ["--strategy zero1", "--strategy fsdp --tensor-parallel 2", "--stages 2", "--strategy fsdp"]
    for steps, layout in zip(range(1, STEPS + 1), layouts):
        if steps == 3 and job.rank == 0:
            (command.out / FILE).write_bytes((command.out / FILE).read_bytes()[:100])
        command(f"{flags} --steps {steps} {layout} --resume")
        assert ("the starting model reads" in command.output) == (steps in (1, 3))
    assert_as_plain(command, job, folder, STEPS)


def test_lora_and_its_evaluation_agree_between_layouts(command, job, folder, flags):
    flags += f" --steps 2 --lora-rank 2 --eval-data {folder / 'held.jsonl'}"
    job.channel.on_root(lambda: write_lines(PAIRS[3:8], folder / "held.jsonl"))
    for out, layout in ("one", ""), ("other", "--strategy fsdp --tensor-parallel 2"):
        command(f"{flags} {layout}", out=out)
    if job.rank == 0:
        torch.testing.assert_close(*(hpcddp.load_weights(folder / out) for out in ("one", "other")), atol=1e-5, rtol=0)
        one, other = (metrics_of(folder / out)[-1]["eval"] for out in ("one", "other"))
        assert one == pytest.approx(other, abs=1e-5) and one["margin"] > 1e-3
