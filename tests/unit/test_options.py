import enum
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest

from hpcddp.cli import main
from hpcddp.config.options import Options, parse_period, parse_size
from hpcddp.errors import UsageError
from hpcddp.workloads.loading import instantiate, load_class


class Colour(enum.Enum):
    red = 1


@dataclass
class Fields:
    data: Path
    widths: tuple[int, ...] = (1,)
    rate: float | None = None
    bias: bool = True
    kind: Literal["a", "b"] = "a"
    colour: Colour | None = None
    seed: int = 0
    names: list[str] = field(default_factory=list)


def test_fields_become_options():
    flags = "--data x --widths 3,4 --rate 1e-3 --no-bias --kind b --colour red --names p,q".split()
    assert instantiate(Fields, flags, ["seed=5"]) == Fields(
        Path("x"), (3, 4), 0.001, False, "b", Colour.red, 5, ["p", "q"]
    )


@pytest.mark.parametrize(
    "flags, assignments, message",
    [
        ("", [], "needs --data"),
        ("--data x --widths 3,x", [], "'x' is not a whole number"),
        ("--data x --kind c", [], "'c' is not one of a, b"),
        ("--data x --wdths 3", [], "did you mean --widths"),
        ("--data x", ["nothing=1"], "name=value for a field of Fields"),
        ("--data x", ["bias=perhaps"], "'perhaps' is not one of"),
    ],
)
def test_a_wrong_field_says_the_fix(flags, assignments, message):
    with pytest.raises(UsageError, match=message):
        instantiate(Fields, flags.split(), assignments)


def test_a_workload_loads_from_a_file_beside_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "a_neighbour.py").write_text("from hpcddp.workloads.toy import Toy as Base")
    (tmp_path / "my-workload.py").write_text("from a_neighbour import Base\nclass Own(Base): ...\nclass Plain: ...")
    (tmp_path / "json.py").write_text("")
    assert load_class(f"{tmp_path}/my-workload.py:Own")().num_samples == 1024
    for spec, message in [
        ("my-workload.py", "names no class; use .*:Own"),
        ("my-workload.py:Onw", "use .*:Base or .*:Own"),
        ("my-workload.py:Plain", "not a dataclass"),
        ("json.py:X", "rename the file"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_class(f"{tmp_path}/{spec}")


@pytest.mark.parametrize(
    "words, message",
    [
        ("--steps 5 --epochs 1", "give only one"),
        ("--lr nan", "--lr nan is out of range"),
        ("--optimizer adam --momentum 0.9", "--momentum is for sgd"),
        ("--resume", "add --out"),
        ("--audit --no-compare-params", "drop one"),
        ("--parity-every 0", "neither auto nor"),
        ("run --health fail --no-compare-params a.py", "--health builds on the checks"),
        ("--checkpoint-every soon", "neither steps nor a duration"),
        ("--skip-steps 9-3", "rising ranges"),
        ("--balance 2,0", "at least one layer"),
        ("--cacheset ../x", "only letters, digits"),
        ("--snapshot-limit big", "is not a size"),
        ("trian", "did you mean train?"),
        ("train.py", "hpcddp run train.py"),
        ("run", "needs a script"),
    ],
)
def test_a_wrong_option_is_one_message(words, message, capsys):
    assert main(words.split()) == 2
    printed = capsys.readouterr().err
    assert message in printed and printed.count("\n") == 1


def test_sizes_periods_and_schedules():
    assert [parse_size(text) for text in ("10", "1.5k", "2 GiB")] == [10, 1536, 2 << 30]
    assert [parse_period(text) for text in (None, "7", "1.5h", "off")] == [
        (None, 1800),
        (7, None),
        (None, 5400),
        (None, None),
    ]
    linear = Options(warmup_steps=2, schedule="linear")
    assert [linear.lr_factor(step, 6) for step in range(1, 7)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
