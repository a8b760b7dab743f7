"""The docs' commands, run as written but for the launcher, and the files of each released format."""

import re
import runpy
import shutil

import pytest
import torch

import hpcddp
from hpcddp.cli import main
from tests.docs import assert_shown, blocks, commands, documented
from tests.launching import ROOT, metrics_of, result_of


@pytest.fixture
def checkout(job, folder, monkeypatch):
    def link():
        for name in ("examples", "README.md"):
            (folder / name).symlink_to(ROOT / name)

    job.channel.on_root(link)
    monkeypatch.chdir(folder)
    return lambda line: main(line.partition("-m hpcddp")[2].split())


@pytest.mark.ranks(2)
def test_own_model(checkout, job, capsys):
    assert checkout(line := documented("docs/own-model.md", "runs/spirals")) == 0
    if job.rank == 0:
        assert_shown("docs/own-model.md", line, "".join(capsys.readouterr()))
    assert metrics_of("runs/spirals")[-1]["eval"]["accuracy"] > 0.95
    assert {each["status"] for each in result_of("runs/spirals")["checks"].values()} == {"passed"}
    exec(blocks("docs/own-model.md", "python")[1])


@pytest.mark.ranks(2)
def test_own_loop(checkout, job, capsys):
    runpy.run_path("examples/own_loop.py")
    assert job.rank or float(capsys.readouterr().out.split()[-1]) < 0.1


@pytest.mark.thorough
@pytest.mark.ranks(4)
@pytest.mark.parametrize("page", ["docs/strategies.md", "docs/recovery.md", "docs/parity.md"])
def test_commands(checkout, job, capsys, page):
    launches = [line for line in commands(page) if line.startswith("mpirun")]
    assert launches
    for line in launches:
        assert checkout(line) == 0
        if job.rank == 0:
            assert_shown(page, line, "".join(capsys.readouterr()))


@pytest.mark.ranks(4)
def test_the_readmes_diagnosis(checkout, job, capsys):
    assert checkout(documented("README.md", "finetune_bug.py")) == 3
    torch.distributed.destroy_process_group()  # the script did not get that far
    if job.rank == 0:
        shown = next(each for each in blocks("README.md", "console") if "finetune_bug" in each).partition("\n")[2]
        outline = [
            re.sub(r" on \S+|[\d.e-]+|snapshot: .*", "", text).split() for text in (shown, capsys.readouterr().err)
        ]
        assert outline[0] == outline[1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("release", sorted(path.name for path in (ROOT / "tests/released").iterdir() if path.is_dir()))
def test_a_released_format_opens_and_resumes(command, job, folder, release):
    job.channel.on_root(lambda: shutil.copytree(ROOT / "tests/released" / release, folder / "run"))
    final = hpcddp.load_weights(folder / "run")
    torch.testing.assert_close(hpcddp.load_weights(folder / "run/parity/step-00000004.h5"), final, atol=0, rtol=0)
    assert job.rank or main(["compare", str(folder / "run")]) == main(["report", str(folder / "run")]) == 0
    flags = "--workload tests.workloads:Noisy --strategy zero1 --momentum 0.9 --lr 0.01 --steps 4"
    assert command(f"{flags} --resume-from {folder}/run/checkpoints/step-00000002")["attempt"] == 2
    torch.testing.assert_close(hpcddp.load_weights(folder / "run"), final, atol=1e-6, rtol=0)
