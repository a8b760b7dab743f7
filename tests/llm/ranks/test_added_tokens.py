"""Grown embeddings, trained rows and adapted experts, under each layout against one plain process."""

import pytest

import hpcddp
from hpcddp.cli import main
from tests import oracle
from tests.launching import metrics_of
from tests.llm.bases import save_as_version_4
from tests.llm.tiny import RECORDS, chat, write_lines

LAYOUTS = [
    "--strategy zero1",
    "--tensor-parallel 2 --strategy fsdp",
    "--stages 2 --tensor-parallel 2 --sequence-parallel",
]


@pytest.mark.parametrize(
    "settings, rank, layouts",
    [
        ({"tie_word_embeddings": True}, 2, LAYOUTS),
        ({}, 2, LAYOUTS[1:2]),
        ({}, None, LAYOUTS[1:2]),
        (
            {"family": "mixtral", "num_local_experts": 2, "router_aux_loss_coef": 0.0},
            2,
            ["--strategy fsdp --activation-checkpointing"],
        ),
    ],
)
def test_new_rows_train_as_in_one_process(command, job, folder, monkeypatch, settings, rank, layouts):
    monkeypatch.setenv("HPCDDP_CACHE", str(folder / "cache"))
    base = job.channel.on_root(lambda: save_as_version_4(folder / "base", **settings))
    data = job.channel.on_root(lambda: write_lines(RECORDS + [chat("the <a>", "<a> dog")] * 8, folder / "data.jsonl"))
    flags = (
        f"--workload llm --base-model {base} --data {data} --eval-data {data} --context 64 --add-tokens <a> "
        f"--global-batch-size 4 --momentum 0.9 --schedule constant --clip-norm 0 {'--lora-rank 2' if rank else ''}"
    )
    for steps, layout in enumerate(reversed(layouts), 1):  # the first builds the rows, and the others resume
        command(f"{flags} --lr 0.1 {layout} --steps {steps} --resume")
    if job.rank == 0:
        workload = hpcddp.Llm(base, data, data, context=64, add_tokens="<a>", lora_rank=rank)
        model, _ = oracle.train(workload, len(layouts), 4, oracle.sgd(0.1))
        assert oracle.largest_gap(hpcddp.load_weights(command.out), model) < 1e-5
        assert main(["export", str(command.out), str(folder / "out")]) == 0
        loss = metrics_of(command.out)[-1]["eval"]["loss"]
    job.channel.barrier()
    command(f"{flags} --lr 0 {layouts[0]} --steps 1 --init-from {folder / 'out'}", out="again")
    if job.rank == 0:
        assert metrics_of(folder / "again")[-1]["eval"]["loss"] == pytest.approx(loss, abs=1e-5)
