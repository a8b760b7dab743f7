"""Resuming across launches."""

import hpcddp
from hpcddp.cli import main
from tests import oracle, workloads
from tests.launching import HPCDDP, mpirun, run
from tests.recovery.kills import campaign

ODD = [*HPCDDP, *"--backend cpu --workload tests.workloads:Odd --batch-size 3 --lr 0.01 --momentum 0.9".split()]


def test_kill_9(tmp_path):
    campaign(tmp_path, "zero1", kills=2)


def test_other_rank_counts_and_strategies(tmp_path):
    for ranks, strategy, steps in [(4, "zero1", 7), (2, "fsdp", 14), (3, "ddp", 20)]:
        done = run(
            [*mpirun(ranks), *ODD, "--strategy", strategy, "--steps", steps, "--resume", "--out", tmp_path / "run"]
        )
        assert done.status == 0 and "global batch 12" in done.output, done
    model, _ = oracle.train(workloads.Odd(), 20, 12, oracle.sgd())
    assert oracle.largest_gap(hpcddp.load_weights(tmp_path / "run"), model) < 1e-5


def test_compare_across_layouts(tmp_path):
    code = (
        "import sys\nfrom hpcddp.cli import main\nfor each in sys.argv[1:]:\n"
        "    assert main(f'--backend cpu --global-batch-size 16 --steps 20 {each}'.split()) == 0"
    )
    for ranks, runs in [
        (2, ["--out ddp", "--out faster --lr 0.0011"]),
        (4, ["--out fsdp --strategy fsdp", "--out pipeline --strategy pipeline --stages 2"]),
    ]:
        done = run([*mpirun(ranks), HPCDDP[0], "-c", code, *runs], tmp_path)
        assert done.status == 0, done
    for other in ("fsdp", "pipeline"):
        assert main(["compare", str(tmp_path / "ddp"), str(tmp_path / other)]) == 0
        assert main(["compare", str(tmp_path / "faster"), str(tmp_path / other)]) == 3
