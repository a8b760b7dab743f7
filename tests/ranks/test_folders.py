"""No command replaces or deletes what belongs to another run, a finished run or the user."""

import json
import shutil

import numpy as np
import pytest
import torch

import hpcddp
from hpcddp.storage import manifest
from tests import oracle, workloads
from tests.launching import metrics_of

ODD = "--workload tests.workloads:Odd --global-batch-size 13 --lr 0.01 --momentum 0.9 --log-interval 1 --eval-every 0"
pytestmark = pytest.mark.ranks(2)


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant(job, folder, *names, text="mine"):
    def write():
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    job.channel.on_root(write)


def assert_trained(path, steps, **settings):
    model, _ = oracle.train(workloads.Odd(), steps, 13, oracle.sgd(), **settings)
    assert oracle.largest_gap(hpcddp.load_weights(path), model) < 1e-6


def assert_refused(command, words, message="a run is never overwritten", out="run"):
    before = command.job.channel.on_root(lambda: files(command.folder))
    command(words, out=out, status=2)
    assert command.output.count(message) == 1, command.output
    assert command.job.channel.on_root(lambda: files(command.folder)) == before


@pytest.mark.parametrize("name", ["config.json", "model.h5", "lock", "history.jsonl", "ranks.json", "parity/notes"])
def test_the_users_files_are_no_run_to_resume(command, job, folder, name):
    plant(job, folder / "run", name, text='{"format": 1}')
    assert_refused(command, f"{ODD} --steps 2 --resume")
    assert_refused(command, f"{ODD} --steps 2")


def test_a_finished_run_without_checkpoints_stays(command, job):
    command(f"{ODD} --steps 3 --checkpoint-every off")
    assert_refused(command, "--workload toy --steps 2 --resume", "--workload was Odd and is now toy")
    assert_refused(command, f"{ODD} --steps 5 --resume", "finished run with no checkpoint")
    before = job.channel.on_root(lambda: files(command.out))
    command(f"{ODD} --steps 3 --checkpoint-every off --resume")
    assert "has finished already" in command.output and files(command.out) == before


def test_a_run_killed_before_its_first_checkpoint_starts_again(command, job):
    command(f"{ODD} --steps 3 --checkpoint-every off")

    def undo_the_end():
        for name in ("model.h5", "result.json"):
            (command.out / name).unlink()
        history = command.out / "history.jsonl"
        history.write_text(history.read_text().splitlines(keepends=True)[0])

    job.channel.on_root(undo_the_end)
    assert_refused(command, f"{ODD} --steps 4 --resume --seed 1", "--seed was 1234 and is now 1")
    assert command(f"{ODD} --steps 4 --resume")["attempt"] == 2
    assert_trained(command.out, 4)
    assert [line["step"] for line in metrics_of(command.out)] == [1, 2, 3, 4]


def test_another_runs_checkpoint_needs_a_folder_of_its_own(command, folder, monkeypatch):
    command(f"{ODD} --steps 2 --lr 0.02")
    command(f"{ODD} --steps 2", out="other")
    fork = f"{ODD} --resume-from {folder}/other/checkpoints/step-00000002"
    assert_refused(command, f"{fork} --steps 4 --resume", "is not a checkpoint of the run in")
    command(f"{fork} --steps 3 --resume", out="fork")
    assert command(f"{fork} --steps 4 --resume", out="fork")["resumed_from"].endswith("fork/checkpoints/step-00000003")
    assert_trained(command.out, 4)

    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert_refused(command, f"{ODD} --steps 4", "holds the run of another command")
    assert command(f"{ODD} --steps 2 --lr 0.02")["attempt"] == 2


def test_the_folder_of_a_script_is_no_run_to_resume(command, job, folder):
    plant(job, folder, "script.py", text="")
    command(f"run {folder}/script.py")
    assert_refused(command, f"{ODD} --steps 2 --resume")


def test_going_back_keeps_the_finished_model(command, job, folder):
    command(f"{ODD} --steps 2")
    job.channel.on_root(lambda: shutil.copytree(command.out / "checkpoints/step-00000002", folder / "copy"))
    command(f"{ODD} --steps 6 --resume --checkpoint-every off")
    assert_refused(command, f"{ODD} --steps 4 --resume", "give --steps 6 or more")
    command(f"{ODD} --steps 4 --resume --resume-from {folder}/copy --skip-steps 3")
    assert_trained(command.out, 4, skip=(3,))
    assert_trained(command.out / "superseded-1", 6)
    assert [line["step"] for line in metrics_of(command.out / "superseded-1")] == [1, 2, 3, 4, 5, 6]
    assert (command.out / "superseded-1/parity/step-00000006.h5").exists()


def test_pruning_and_cleanup_take_only_what_hpcddp_wrote(command, job):
    command(f"{ODD} --steps 2")
    mine = [
        "parity/notes.txt",
        "checkpoints/step-1/model.pt",
        "checkpoints/step-99/model.pt",
        "checkpoints/step-00000001.partial/model.pt",
        "checkpoints/step-00000002/tokenizer.json",
        "checkpoints/step-00000004/model.pt",
    ]
    plant(job, command.out, *mine)
    plant(job, command.out, "lock", text="")
    again = f"{ODD} --steps 5 --resume --checkpoint-every 1 --keep 1 --cleanup"
    assert_refused(command, again, "step-00000004 is not hpcddp's")
    job.channel.on_root(lambda: shutil.rmtree((command.out / mine[-1]).parent))
    command(again)
    left = {str(path) for path in files(command.out) if len(path.parts) > 1 and "step-00000005" not in path.parts}
    assert left == set(mine[:-1]) and (command.out / "lock").read_text() == ""
    assert_trained(command.out / "checkpoints/step-00000005", 5)


def test_a_checkpoint_without_a_later_option_resumes(command, job):
    command(f"{ODD} --steps 2")

    def forget():
        path = command.out / "checkpoints/step-00000002"
        content = manifest.read_manifest(path)
        config = json.loads((command.out / "config.json").read_text())
        for name in ("warmup_steps", "clip_norm_type", "batch_size"):
            del content["extra"]["train"]["options"][name], config["options"][name]
        manifest.write_manifest(path, content)
        (command.out / "config.json").write_text(json.dumps(config))

    job.channel.on_root(forget)
    assert_refused(command, f"{ODD} --steps 4 --resume --warmup-steps 2", "--warmup-steps was 0 and is now 2")
    command(f"{ODD} --steps 4 --resume")
    assert "warning" not in command.output
    assert_trained(command.out, 4)


@pytest.mark.parametrize(
    "scale, names, warnings",
    [(1, "cat dog", []), (1, "eel yak", ["from cat, dog to eel, yak"]), (-3, "cat dog", ["data set has changed"])],
)
def test_changed_data_is_announced(command, job, folder, scale, names, warnings):
    inputs = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)).numpy()

    def save(scale, names):
        job.channel.on_root(lambda: np.savez(folder / "d.npz", x=inputs * scale, y=np.resize(names.split(), 40)))

    save(1, "cat dog")
    command(f"--workload arrays --data {folder}/d.npz --width 4 --steps 1")
    save(scale, names)
    command(f"--workload arrays --data {folder}/d.npz --width 4 --steps 2 --resume")
    assert command.output.count("changed") == len(warnings), command.output
    assert all(words in command.output.replace(" and ", ", ") for words in warnings), command.output
