"""One check, and one checkpoint, of a large model."""

from benchmarks.commands import inside
from benchmarks.table import versus
from tests.launching import mpirun


def check(scratch):
    seconds, name = inside(scratch, mpirun(2), "check"), "One check of 200 MB"
    versus(
        f"{name}, times faster", "`torch.save`, load and compare", "≥ 25", seconds["ours"], seconds["save"], faster=True
    )
    versus(f"{name}, times faster", "SHA-1 and all-gather", "≥ 5", seconds["ours"], seconds["sha1"], faster=True)
    versus(name, "one pass over the bytes (`sum`)", "≤ 1.5", seconds["ours"], seconds["pass"])


def checkpoint(scratch):
    seconds = inside(scratch, mpirun(2), "checkpoint")
    versus(
        "Training stalled by a 1 GB checkpoint", "a synchronous `torch.save`", "≤ 0.5", seconds["ours"], seconds["save"]
    )
