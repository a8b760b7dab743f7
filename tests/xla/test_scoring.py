"""Classifiers and reward models on XLA, where a row's records must not change the graph."""

import h5py
import pytest
from torch_xla.debug import metrics

from hpcddp.cli import main
from tests.llm import scoring, tiny
from tests.xla.test_training import marks  # noqa: F401


@pytest.mark.parametrize(
    ("family", "records", "strategy"),
    [("llama", scoring.PAIRS, "zero1"), ("bert", scoring.TWO_TEXTS, "fsdp")],
    ids=["reward", "classify"],
)
def test_it_compiles_in_two_steps_and_equals_the_cpu(train, marks, tmp_path, monkeypatch, family, records, strategy):  # noqa: F811
    monkeypatch.setenv("HPCDDP_CACHE", str(tmp_path / "cache"))
    base, data = scoring.save_base(tmp_path / "base", family), tiny.write_lines(records, tmp_path / "data.jsonl")
    flags = f"--workload llm --objective {scoring.objective_of(records)} --base-model {base} --data {data} --context 32"
    flags += f" --holdout 0.3 --steps 5 --batch-size 2 --precision fp32 {scoring.PLAINLY}"
    result = train(f"{flags} --strategy {strategy} --parity-every 1")
    assert marks[2][0] == marks[4][0]
    assert set(metrics.executed_fallback_ops()) <= {"aten::_local_scalar_dense"}
    assert result["checks"]["reference"]["status"] == "passed"
    assert main([*flags.split(), "--backend", "cpu", "--out", str(tmp_path / "cpu")]) == 0
    found = {}
    for backend, run in (("xla", train.out), ("cpu", tmp_path / "cpu")):
        assert main(["evaluate", str(run), "--backend", backend, "--predictions", f"{run}.h5"]) == 0
        with h5py.File(f"{run}.h5") as file:
            found[backend] = file["outputs/chosen" if family == "llama" else "outputs/logits"][()]
    assert found["xla"] == pytest.approx(found["cpu"], abs=1e-5)
