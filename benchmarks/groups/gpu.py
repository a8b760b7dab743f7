"""The rows that need a GPU."""

from benchmarks.commands import inside
from benchmarks.table import show, versus
from hpcddp.backends.hardware import find_hardware


def gpu(scratch):
    prints = {kind: (f"CUDA fingerprint of {kind}, share of bandwidth", "`sum`", "≥ 0.5") for kind in ("fp32", "bf16")}
    step = ("Step, gpt on one GPU", "a plain loop", "≤ 1.02")
    if not find_hardware().gpus:
        for row in (*prints.values(), step):
            show(*row, "not measured: no GPU")
        return
    seconds = inside(scratch, [], module="gpu")
    for kind, row in prints.items():
        versus(*row, seconds[f"fingerprint {kind}"], seconds[f"sum {kind}"], faster=True)
    versus(*step, seconds["ours"], seconds["plain"], 20)
