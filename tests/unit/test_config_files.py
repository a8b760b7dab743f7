"""`--config`."""

import enum
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pytest

from hpcddp.cli import main
from hpcddp.cli.train_arguments import TrainArguments
from hpcddp.config.options import Options
from hpcddp.errors import UsageError
from hpcddp.integrations.requeue import run_folder
from hpcddp.launch.channel import Channel
from hpcddp.runs.folder import to_json
from hpcddp.workloads.loading import field_values
from hpcddp.workloads.toy import Toy

HERE = "tests.unit.test_config_files"


class Colour(enum.Enum):
    red, green = 1, 2


@dataclass
class Rich(Toy):
    data: Path | None = None
    name: str = "a"
    widths: tuple[int, ...] = (1,)
    tags: list[str] = field(default_factory=list)
    colour: Colour = Colour.red
    limit: float | None = 1.0
    bias: bool = True
    table: dict[str, Any] = field(default_factory=dict)
    activation: Callable = field(default_factory=lambda: lambda x: x)
    lr: float = 0.5


@dataclass
class Released(Toy):
    config: str = ""
    ema: str = ""
    patience: float = 0
    monitor: bool = False
    init_from: int = 0


@dataclass
class Doubles(Toy):
    size: int = 1

    def __post_init__(self):
        self.size *= 2


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def parse(text, words="--config a.yaml", encoding="utf-8"):
        Path("a.yaml").write_text(text, encoding)
        arguments = TrainArguments(words.split())
        arguments.first_options()
        return arguments.complete(Channel()), arguments.workload()

    return parse


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_read_by_their_options_type(parse, encoding):
    text = f"""\
        workload: {HERE}:Rich\r
        lr: 1e-3
        replay: off
        health: off
        checkpoint-every: 90
        seed: 010
        compare_params: No
        balance: [2, 1]
        clip-norm: ~
        name: no
        data: 2024-13-01
        widths: [3, 4]
        tags: ["a,b", 1.10, é]
        colour: green
        limit: .inf
        bias: off
        table: {{a: [1]}}
        <<: {{steps: 3, seed: 4}}
        set: {{lr: 2}}
    """
    options, workload = parse(text, encoding=encoding)
    same = {"replay": "off", "health": "off", "checkpoint_every": "90", "compare_params": False, "balance": "2,1"}
    assert options == Options(f"{HERE}:Rich", lr=0.001, seed=10, steps=3, **same)
    values = [Path("2024-13-01"), "no", (3, 4), ["a,b", "1.10", "é"], Colour.green, float("inf"), False, {"a": [1]}]
    assert list(field_values(workload).values())[-10:] == [*values, workload.activation, 2.0]


def test_the_command_line_wins_and_then_the_later_file(parse):
    text = f"workload: {HERE}:Rich\nsteps: 5\nbatch-size: 2\naudit: true\nname: b\nseed: 1\nema: 0.5\nresume: true"
    Path("b.yaml").write_text("seed: 2\nglobal-batch-size: 6\nout: there")
    options, workload = parse(text, "--epochs 2 --no-audit --config a.yaml --name c --config=b.yaml --ema 0.9")
    assert options == Options(f"{HERE}:Rich", epochs=2, global_batch_size=6, seed=2, ema=0.9, out="there", resume=True)
    assert workload.name == "c"


@pytest.mark.parametrize(
    "text, message",
    [
        ("steps: 1\nwarmup: 3", "line 2: warmup is not an option .* did you mean warmup-steps"),
        ("workload: toy\nnum-sample: 3", "did you mean num-samples"),
        ("eval-every: 1\nlr: 1\neval_every: 2", "line 3: eval_every is on line 1 too"),
        ("training:\n  lr: 1", "no sections"),
        ("optimizer:\n  name: adam", "nothing nested"),
        ("steps: 1e3", "line 1: steps: '1e3' is not a whole number"),
        ("lr: 0,01", "'0,01' is not a number"),
        ("lr: [1, 2]", "takes one value"),
        ("seed: null", "seed: it has no value"),
        ("out: #1", "out has no value"),
        ("audit: maybe", "'maybe' is not one of"),
        ("ema: 1", "--ema 1.0 is no decay"),
        ("patience: 2", "add --eval-every"),
        ("monitor: auc:high", "is not NAME, NAME:min or NAME:max"),
        ("lr:0.1", "with a space"),
        ("# nothing", "holds no option"),
        ("lr: 1\n\tsteps: 2", "line 2 is not valid YAML"),
        ("lr: 1\n---\nlr: 2", "a single document"),
        ("out: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("out: \0", "cannot be read as YAML"),
        pytest.param("#" * (1 << 20) + "\nlr: 1", "larger than 1 MB", id="large"),
    ],
)
def test_a_mistake_is_named(parse, text, message):
    with pytest.raises(UsageError, match=message):
        parse(text)


def test_a_released_field_keeps_its_flag(parse):
    words = f"--workload {HERE}:Released --config a.yaml --ema slow --patience 0.5 --monitor --init-from 3"
    options, workload = parse("steps: many\nbackend: cuda", words)
    assert options == Options(f"{HERE}:Released")
    assert workload == Released(config="a.yaml", ema="slow", patience=0.5, monitor=True, init_from=3)
    options, workload = parse(f"workload: {HERE}:Released\nema: slow\nconfig: own.json")
    assert (options.ema, workload.ema, workload.config) == (None, "slow", "own.json")


def recorded(options, workload):
    run = {"format": 1, "command": "train", "versions": {}, "options": asdict(options)}
    return to_json(run | {"workload": field_values(workload)})


def test_a_runs_config_gives_back_its_options_but_not_its_folder(parse):
    own = Rich(data=Path("x"), widths=(2, 3), tags=["😀"], colour=Colour.green, limit=None, table={"a": 1}, lr=0.25)
    given = {"workload": f"{HERE}:Rich", "lr": 1e-7, "replay": "off", "compare_params": False}
    text = recorded(Options(**given, out="old", resume=True, resume_from="checkpoints/step-00000002"), own)
    options, workload = parse(text)
    assert options == Options(**given) and asdict(workload) == asdict(own) | {"activation": workload.activation}
    assert parse(text, "--config a.yaml --resume")[0].out == "."
    with pytest.raises(UsageError, match="size = 2, of which Doubles makes 4"):
        parse(recorded(Options(f"{HERE}:Doubles"), Doubles()))


def test_a_file_wins_over_a_batch_scripts_defaults(parse, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    line = "--backend xla --out runs/job-7 --resume --config a.yaml"
    for text, more, backend, out in [
        ("steps: 1", "", "xla", "runs/job-7"),
        ("backend: cpu\nout: mine", "", "cpu", "mine"),
        ("out: mine", " --out last", "xla", "last"),
    ]:
        options, _ = parse(text, line + more)
        assert (options.backend, options.out, options.resume) == (backend, out, True)
        assert TrainArguments((line + more).split()).first_options().backend == backend
        assert run_folder(f"srun python -m hpcddp train {line}{more}".split()) == Path(out)


def test_plan_reads_the_file_and_passes_it_on(parse, capsys):
    parse("workload: toy\nstrategy: zero1\nbatch-size: 3")
    assert main("plan --instance cpu --ranks 2 --config a.yaml".split()) == 0
    words = capsys.readouterr().out.splitlines()[-1].partition(" -- train ")[2].removesuffix(" | sbatch")
    assert parse(Path("a.yaml").read_text(), words)[0] == Options("toy", strategy="zero1", global_batch_size=6)
