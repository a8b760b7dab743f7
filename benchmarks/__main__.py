"""`make bench`: every row as a ratio to its peer, measured in this run. Arguments choose groups of rows."""

import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.turns import FAST_ALLOCATOR, race, ratio
from hpcddp.backends.hardware import find_hardware
from hpcddp.config.options import parse_size
from tests.launching import HPCDDP, ROOT, environment, finish, metrics_of, mpirun, run, started

PYTHON = sys.executable
GPT_SIZES = {"gpt": ("", 8, 8), "larger gpt": ("--width 128 --depth 4 --context 128", 16, 1)}


def show(measure, beside, target, value, detail=""):
    """`value` is a median with its quartiles, or why there is none. `target` is such as "≤ 0.75", or empty."""
    if isinstance(value, str):
        figure, verdict = value, ""
    else:
        figure = f"{value[0]:.3g}" + (f" ({value[1]:.3g} to {value[2]:.3g})" if value[1] != value[2] else "")
        met = target and (value[0] <= float(target[1:]) if target[0] == "≤" else value[0] >= float(target[1:]))
        verdict = "met" if met else "missed" if target else ""
    print(f"| {measure} | {beside} | {target} | {figure} | {verdict} | {detail} |", flush=True)


def versus(measure, beside, target, ours, theirs, per=1, faster=False, note=""):
    detail = " against ".join(
        f"{1000 * statistics.median(each) / per:,.{2 if statistics.median(each) / per < 0.1 else 0}f} ms"
        for each in (ours, theirs)
    )
    show(measure, beside, target, ratio(theirs, ours) if faster else ratio(ours, theirs), detail + note)


def torchrun(ranks):
    return [
        PYTHON,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]


def contenders(block, batch, optimizer, workload):
    """Functions that give hpcddp's command and a peer's, for one model."""

    def ours(flags=""):
        size = f"--global-batch-size {2 * batch} --optimizer {optimizer} --eval-every 0"
        return [*mpirun(2), PYTHON, "-m", "benchmarks.ours", block, *f"--workload {workload} {size} {flags}".split()]

    def peer(name):
        return [
            *(mpirun(2) + [PYTHON] if name == "bare" else torchrun(2)),
            "-m",
            "benchmarks.peers",
            block,
            name,
            batch,
            optimizer,
            *workload.split(),
        ]

    return ours, peer


def parity_cost(name, seconds, block, note):
    every = f", checking every {note}"
    versus(
        f"Default parity, {name}", "`--no-compare-params`", "≤ 1.02", seconds["ddp"], seconds["off"], block, note=every
    )
    versus(f"Noise: `--no-compare-params`, {name}", "itself", "", seconds["twin"], seconds["off"], block)


def steps(scratch):
    for name, block, batch, workload, target in [
        ("8 × Linear(1024)", 3, 32, "benchmarks.workloads:Linears", "≤ 0.75"),
        ("`mlp`", 150, 8, "mlp", "≤ 0.7"),
    ]:
        ours, peer = contenders(block, batch, "sgd", workload)
        jobs = {"ddp": ours(), **dict.fromkeys(("off", "twin"), ours("--no-compare-params")), "peer": peer("ddp")}
        if workload != "mlp":
            unset = [f"--unset={each}" for each in (*FAST_ALLOCATOR, "THP_MEM_ALLOC_ENABLE")]
            jobs |= {"bare": peer("bare"), "stock": ["env", *unset, *peer("ddp")]}
        seconds, notes = race(jobs, 9)
        versus(f"Step, {name}", "torchrun + DDP + gloo", target, seconds["ddp"], seconds["peer"], block)
        if "bare" in seconds:
            versus(f"Step, {name}", "the same, allocator as it comes", "", seconds["ddp"], seconds["stock"], block)
            versus(
                f"Step, {name}",
                "no communication + one MPI all-reduce",
                "≤ 1.05",
                seconds["ddp"],
                seconds["bare"],
                block,
            )
        parity_cost(name, seconds, block, notes["ddp"])


def text_file(scratch, megabytes):
    path, line = scratch / f"{megabytes}.txt", (ROOT / "hpcddp/config/options.py").read_bytes()
    path.write_bytes(line * (megabytes * 10**6 // len(line)))
    return path


def gpt(scratch):
    for name, (fields, batch, block) in GPT_SIZES.items():
        ours, peer = contenders(block, batch, "adamw", f"gpt --data {text_file(scratch, 1)} {fields}")
        jobs = {"ddp": ours(), **dict.fromkeys(("off", "twin"), ours("--no-compare-params"))}
        jobs |= {"audit": ours("--audit --parity-every 1"), "peer": peer("ddp"), "accelerate": peer("accelerate")}
        seconds, notes = race(jobs, 11)
        versus(f"Step, {name}, `ddp`", "by hand on gloo", "≤ 1.0", seconds["ddp"], seconds["peer"], block)
        versus(f"Step, {name}, `ddp`", "Accelerate", "≤ 1.0", seconds["ddp"], seconds["accelerate"], block)
        parity_cost(name, seconds, block, notes["ddp"])
        versus(
            f"`--audit --parity-every 1`, {name}",
            "`--no-compare-params`",
            "≤ 1.05",
            seconds["audit"],
            seconds["off"],
            block,
        )
        for strategy in ("zero1", "fsdp", "pipeline"):
            seconds, notes = race({"ours": ours(f"--strategy {strategy}"), "peer": peer(strategy)}, 9)
            versus(f"Step, {name}, `{strategy}`", "by hand on gloo", "≤ 1.0", seconds["ours"], seconds["peer"], block)


def parity(scratch):
    text = f"gpt --data {text_file(scratch, 1)} --optimizer adamw"
    for name, block, pairs, batch, workload in [
        ("8 × Linear(1024)", 10, 70, 32, "benchmarks.workloads:Linears"),
        ("`mlp`", 120, 200, 8, "mlp"),
        ("gpt", 16, 120, 8, text),
        ("larger gpt", 2, 80, 16, f"{text} {GPT_SIZES['larger gpt'][0]}"),
    ]:
        options = f"--workload {workload} --global-batch-size {2 * batch} --checkpoint-every off".split()
        found = inside(scratch, mpirun(2), block, pairs, *options, module="toggled")
        # A block may hold no check or several, so a round is the mean of ten.
        on, off = ([statistics.mean(found[key][at : at + 10]) for at in range(0, pairs, 10)] for key in ("on", "off"))
        beside = "checks off, in the same process"
        versus(f"Default parity, {name}", beside, "≤ 1.02", on, off, block, note=f", checking every {found['every']}")


def inside(scratch, launcher, *arguments, env=None, module="inside"):
    shutil.rmtree(scratch / "run", ignore_errors=True)
    env = (env or environment()) | {"THP_MEM_ALLOC_ENABLE": "1"}  # as `train` sets it before torch is imported
    done = run([*launcher, PYTHON, "-m", f"benchmarks.{module}", *arguments], scratch, env, timeout=900)
    assert done.status == 0, done
    return json.loads(done.output.rpartition("RESULT")[2].splitlines()[0])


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


def collectives(scratch):
    def rows(where, seconds):
        for size in ("1 KB", "32 MB"):
            versus(
                f"All-reduce of {size} over MPI, {where}", "gloo", "", seconds[f"mpi {size}"], seconds[f"gloo {size}"]
            )

    rows("one node", inside(scratch, mpirun(2), "collectives"))
    if os.geteuid() or not shutil.which("slurmd"):
        return show("All-reduce, two test nodes", "gloo", "", "not measured: needs root and Slurm")
    cluster = ROOT / "tests/slurm/minicluster"
    env = {name: value for name, value in environment().items() if not name.endswith("if_include")}
    try:
        assert run([cluster, "up"]).status == 0
        rows(
            "two test nodes",
            inside(scratch, [cluster, "on", "head", "srun", "--mpi=pmix", "--nodes=2"], "collectives", env=env),
        )
    finally:
        run([cluster, "down"])


def timed(command, scratch):
    """Seconds from launch to exit, and the most memory that the machine had in use beyond what it began with."""
    began, free = time.perf_counter(), [psutil.virtual_memory().available]
    with started(command, scratch, environment(GLOO_SOCKET_IFNAME="lo")) as process:
        while process.poll() is None and time.perf_counter() - began < 1800:
            free.append(psutil.virtual_memory().available)
            time.sleep(0.005 if time.perf_counter() - began < 20 else 0.2)
        seconds, done = time.perf_counter() - began, finish(process, 1)
    assert done.status == 0, done
    return seconds, free[0] - min(free)


def launches(scratch, ranks, rounds):
    # mpirun starts the bare script too, since torchrun's own process would add a third import of torch to two.
    exports = f"RANK=${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}} WORLD_SIZE={ranks} MASTER_ADDR=127.0.0.1 MASTER_PORT=29517"
    bare = [*mpirun(ranks), "sh", "-c", f'{exports} exec "$0" -m benchmarks.bare_ddp', PYTHON]
    pairs = [
        (timed([*mpirun(ranks), *HPCDDP, "--backend", "cpu"], scratch), timed(bare, scratch)) for _ in range(rounds)
    ]
    memory = f"; {pairs[0][0][1] / 1e9:.1f} GB against {pairs[0][1][1] / 1e9:.1f}"
    versus(
        f"Launch to exit, {ranks} ranks",
        "a bare DDP script",
        "≤ 1.0",
        [each[0][0] for each in pairs],
        [each[1][0] for each in pairs],
        note=memory if ranks > 2 else "",  # two ranks are lost in what else the machine does
    )


def launch(scratch):
    launches(scratch, 2, 5)
    snapshot = next(scratch.glob("runs/*/parity/*.h5"))
    for name, words in (("`--help`", ["--help"]), ("`compare` on small files", ["compare", snapshot, snapshot])):
        show(f"{name}, seconds", "", "≤ 0.5", ratio([timed([*HPCDDP, *words], scratch)[0] for _ in range(7)], [1] * 7))


def launch64(scratch):
    launches(scratch, 64, 1)


def memory(scratch):
    def peak(flags, ranks=4):
        return statistics.mean(
            inside(scratch, mpirun(ranks), "memory", *f"--optimizer adamw --steps 4 --log-interval 2 {flags}".split())
        )

    big = "--workload benchmarks.workloads:Linears --width 2048 --depth"
    idle = peak("")
    used = {
        strategy: peak(f"{big} 24 --strategy {strategy}") - idle for strategy in ("zero1", "fsdp", "pipeline", "ddp")
    }
    pace = metrics_of(scratch / "run")[-1]["step_seconds"]
    for strategy, target in (("zero1", "≤ 0.7"), ("fsdp", "≤ 0.45"), ("pipeline", "≤ 0.45")):
        detail = f"{used[strategy] / 1e6:,.0f} MB against {used['ddp'] / 1e6:,.0f}"
        show(
            f"Peak memory, 100M parameters, 4 ranks, `{strategy}`",
            "`ddp`",
            target,
            ratio([used[strategy]], [used["ddp"]]),
            detail,
        )
    small = peak("--workload benchmarks.workloads:Linears --width 648 --depth 24") - idle
    show("Peak memory, ten times the model", "10M parameters", "", ratio([used["ddp"]], [small]))
    show(
        "Step, ten times the model",
        "10M parameters",
        "",
        ratio([pace], [metrics_of(scratch / "run")[-1]["step_seconds"]]),
    )
    peaks = [
        peak(f"--workload gpt --data {text_file(scratch, megabytes)} --eval-every 0", 1) for megabytes in (20, 200)
    ]
    show("Peak memory, ten times the data", "20 MB of text", "", ratio(peaks[1:], peaks[:1]))


def tensor_memory(scratch):
    from benchmarks import llama

    warm_up, options = llama.write(scratch)
    alone, split = (
        max(inside(scratch, mpirun(ranks), json.dumps([warm_up + layout, options + layout]), module="llama"))
        for ranks, layout in ((1, []), (4, ["--tensor-parallel", "4"]))
    )
    name, layout = "Peak memory, 150M Llama, `--tensor-parallel 4`", "--strategy ddp --tensor-parallel 4".split()
    show(name, "one process", "≤ 0.35", ratio([split], [alone]), f"{split / 1e6:,.0f} MB against {alone / 1e6:,.0f}")
    done = run([*HPCDDP, "plan", "--instance", "cpu", "--ranks", 4, *options, *layout], scratch, timeout=300)
    planned = parse_size(re.search(r"(\S+ \S+)  --strategy", done.output)[1])
    detail = f"{planned / 1e6:,.0f} MB against {split / 1e6:,.0f}"
    show("Error of `plan` for that run", "the measured peak", "≤ 0.15", ratio([abs(planned - split)], [split]), detail)


def plan(scratch):
    for size, nodes in (("8B", 2), ("70B", 16)):
        model = ROOT / f"tests/llm/configs/Llama-3.1-{size}"
        options = ["--instance", "trn1.32xlarge", "--nodes", nodes, "--workload", "llm", "--base-model", model]
        began, found = time.perf_counter(), inside(scratch, [], "plan", *options)
        name, seconds = f"`plan`, Llama 3.1 {size} on {nodes} nodes", time.perf_counter() - began
        show(f"{name}, peak GB", "", "≤ 1", ratio([found], [1e9]), f"{seconds:.0f} s")


def scale(scratch):
    for label, bad in (("one bad rank", "one"), ("all ranks differ", "all")):
        tenth, whole = (
            json.loads(run([PYTHON, "-m", "benchmarks.scale", ranks, 1000, bad]).output) for ranks in (1638, 16384)
        )
        detail = (
            f"{whole['seconds']:.1f} s and {whole['bytes'] / 1e6:.0f} MB against {tenth['seconds']:.2f} s and "
            f"{tenth['bytes'] / 1e6:.0f} MB"
        )
        show(
            f"Vote and snapshot plan, 16,384 ranks × 1,000 tensors, {label}",
            "a tenth of the ranks",
            "",
            ratio([whole["seconds"]], [tenth["seconds"]]),
            detail,
        )


def gpu(scratch):
    rows = [
        ("CUDA fingerprint, share of bandwidth", "`sum`", "≥ 0.5"),
        ("Step, gpt on one GPU", "a plain loop", "≤ 1.02"),
    ]
    if not find_hardware().gpus:
        for row in rows:
            show(*row, "not measured: no GPU")
        return
    seconds = inside(scratch, [], "gpu")
    versus(*rows[0], seconds["fingerprint"], seconds["read"], faster=True)
    versus(*rows[1], seconds["ours"], seconds["plain"], 20)


if __name__ == "__main__":
    speed = (steps, gpt, parity, check, checkpoint, collectives, launch, launch64)
    groups = {group.__name__: group for group in (*speed, memory, tensor_memory, plan, scale, gpu)}
    if unknown := set(sys.argv[1:]) - set(groups):
        sys.exit(f"{', '.join(unknown)}: no such group; use any of {', '.join(groups)}")
    print("| Measure | Beside | Target | Ratio (quartiles) | | Medians |\n|---|---|---|---|---|---|")
    for name in sys.argv[1:] or groups:
        with tempfile.TemporaryDirectory() as folder:
            groups[name](Path(folder))
