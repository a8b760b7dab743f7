import re
import sys

import pytest

from tests.launching import ROOT, mpirun, run


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_suite_on_every_rank(ranks, capsys):
    pytest_ = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--color=no",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:hypothesispytest",
        "tests/ranks",
    ]
    done = run([*mpirun(ranks), *pytest_], cwd=ROOT, timeout=560)
    assert done.status == 0, done.output
    counts = re.findall(r"(\d+) passed", done.output)
    assert len(counts) == ranks and "skipped" not in done.output, done
    with capsys.disabled():
        print(f" [{counts[0]} tests on {ranks} ranks]", end="")
