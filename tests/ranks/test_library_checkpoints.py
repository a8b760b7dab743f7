"""`save_checkpoint` and `resume`: whose `extra` comes back, and whose files stay."""

import pytest
import torch
from torch import nn

import hpcddp
from hpcddp.storage import manifest
from tests.ranks.test_folders import files, plant

pytestmark = pytest.mark.ranks(2)


def make_engine(world, strategy="ddp"):
    return hpcddp.parallelize(
        world,
        nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 5)),
        strategy=strategy,
        loss=nn.MSELoss(),
        optimizer=lambda model: torch.optim.SGD(model.parameters()),
    )


def save_at(engine, step, folder, **settings):
    while engine.steps < step:
        engine.skip()
    return hpcddp.save_checkpoint(engine, folder, **settings)


def test_each_rank_gets_its_own_extra_back(job, folder, capsys):
    with hpcddp.init(backend="cpu") as world:
        save_at(make_engine(world), 1, folder / "own", extra={"offset": 100 + job.rank})
        assert hpcddp.resume(make_engine(world, "fsdp"), folder / "own") == {"offset": 100 + job.rank}
        save_at(make_engine(world), 1, folder / "first", extra={"epoch": 3} if job.rank == 0 else None)
        for strategy in ("ddp", "pipeline"):
            assert hpcddp.resume(make_engine(world, strategy), folder / "first") == {"epoch": 3}
        assert "layout has changed" not in capsys.readouterr().err
        assert hpcddp.resume(make_engine(world, "pipeline"), folder / "own") == {"offset": 100}
        assert job.rank or "layout has changed" in capsys.readouterr().err
        with pytest.raises(hpcddp.UsageError, match=r"must be JSON.*rank 1"):
            save_at(make_engine(world), 1, folder / "odd", extra={"rows": torch.ones(1) if job.rank else 0})


def test_a_runs_folder_is_resumed_from_and_never_saved_into(command, job, folder):
    command("--workload toy --steps 2 --checkpoint-every off", out="unsaved")
    command("--workload toy --steps 2")
    before = job.channel.on_root(lambda: files(folder))
    with hpcddp.init(backend="cpu") as world:
        engine = make_engine(world)
        for path in ("unsaved", "unsaved/model.h5"):
            with pytest.raises(hpcddp.UsageError, match="load_weights"):
                hpcddp.resume(engine, folder / path)
        assert hpcddp.resume(engine, folder / "run") is not None and engine.steps == 2
        weights = hpcddp.load_weights(folder / "run")
        assert all(torch.equal(tensor, weights[name]) for name, tensor in engine.model.state_dict().items())
        for run in ("run", "unsaved"):
            with pytest.raises(hpcddp.UsageError, match="a run is never overwritten"):
                save_at(engine, 3, folder / run / "checkpoints", keep=1)
    assert files(folder) == before


def test_an_engine_prunes_only_the_series_that_it_wrote_or_resumed(job, folder):
    def steps():
        return job.channel.on_root(lambda: [manifest.step_of(path) for path in manifest.list_checkpoints(folder)])

    plant(job, folder, "step-0/model.pt", "step-00000009.partial/notes")
    with hpcddp.init(backend="cpu") as world:
        first, other, resumed = (make_engine(world) for _ in range(3))
        for engine, step in ((first, 1), (first, 2), (other, 3), (other, 4)):
            save_at(engine, step, folder, keep=1)
        assert steps() == [0, 2, 4]
        hpcddp.resume(resumed, folder)
        save_at(resumed, 5, folder, keep=1)
        assert steps() == [0, 2, 5]
        with pytest.raises(hpcddp.UsageError, match="is not hpcddp's"):
            save_at(resumed, 9, folder)
    assert (folder / "step-00000009.partial/notes").read_text() == (folder / "step-0/model.pt").read_text() == "mine"
