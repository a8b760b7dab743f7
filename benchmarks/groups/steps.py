"""A step on two ranks of one machine: beside PyTorch's own classes over gloo, and beside hpcddp without its checks."""

from benchmarks.commands import ours, text_file, torchrun
from benchmarks.table import versus_steps
from benchmarks.turns import Result, jobs, race

LINEARS, BLOCKS = "benchmarks.workloads:Linears", "benchmarks.workloads:Blocks"
UNCHECKED = "--no-compare-params --health off --replay off"


def arguments(workload, batch, optimizer):
    """Functions that give hpcddp's arguments and a peer's, for one model and global batch."""
    own = f"--workload {workload} --global-batch-size {batch} --optimizer {optimizer} --checkpoint-every off"
    return lambda flags="": f"{own} {flags}".split(), lambda peer: [peer, batch, optimizer, *workload.split()]


def steps(scratch):
    with jobs(torchrun("benchmarks.peers"), *[ours()] * 4) as (peer, *own):
        flags, named = arguments(LINEARS, 64, "sgd")
        found = race([(own[0], flags()), (peer, named("ddp"))], block=3, rounds=5, turns=5)
        versus_steps("Step, 8 × Linear(1024)", "tuned torchrun: DDP over gloo", "≤ 0.75", *found)

        flags, named = arguments(BLOCKS, 4, "adamw")
        found = race([(own[0], flags("--tensor-parallel 2")), (peer, named("dtensor"))], block=2, rounds=5, turns=3)
        versus_steps("Step, 4 transformer blocks, `--tensor-parallel 2`", "DTensor over gloo", "≤ 0.9", *found)

        checks(own, arguments(f"gpt --data {text_file(scratch, 1)}", 16, "adamw")[0])


def checks(own, flags):
    """Two processes differ by about as much as the checks cost, so each set of options takes each process in turn."""
    targets = {UNCHECKED: "", "--replay auto": "≤ 1.02", "--audit": "≤ 1.05", "--audit --parity-every 1": "≤ 1.05"}
    totals = {options: Result() for options in targets}
    for shift in range(len(own)):
        entries = [(job, flags(options)) for job, options in zip(own[shift:] + own[:shift], targets)]
        for total, result in zip(totals.values(), race(entries, block=4, rounds=1, turns=24, warm_up=3)):
            total.seconds += result.seconds
            total.notes = result.notes
    for options, target in list(targets.items())[1:]:
        measure = f"Step, gpt, all default checks and `{options}`"
        versus_steps(measure, "checks off", target, totals[options], totals[UNCHECKED])


def strategies(own, peer, name, workload, batch, block, peers):
    flags, named = arguments(workload, batch, "adamw")
    for kind in peers:
        strategy, beside = ("ddp", "Accelerate") if kind == "accelerate" else (kind, "by hand on gloo")
        found = race([(own, flags(f"--strategy {strategy}")), (peer, named(kind))], block, rounds=5, turns=6)
        versus_steps(f"Step, {name}, `{strategy}`", beside, "≤ 1.0", *found)


def small(scratch):
    """Where a step's fixed costs show."""
    with jobs(ours(), torchrun("benchmarks.peers")) as (own, peer):
        flags, named = arguments("mlp", 16, "sgd")
        found = race([(own, flags()), (peer, named("ddp"))], block=50, rounds=5)
        versus_steps("Step, `mlp`", "tuned torchrun: DDP over gloo", "≤ 0.7", *found)
        gpt = f"gpt --data {text_file(scratch, 1)}"
        strategies(own, peer, "gpt", gpt, 16, 4, ("ddp", "zero1", "fsdp", "pipeline", "accelerate"))


def larger(scratch):
    gpt = f"gpt --data {text_file(scratch, 1)} --width 128 --depth 4 --context 128"
    with jobs(ours(), torchrun("benchmarks.peers")) as (own, peer):
        strategies(own, peer, "larger gpt", gpt, 32, 1, ("ddp", "zero1", "fsdp", "pipeline", "accelerate"))
