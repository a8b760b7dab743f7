"""A rank's memory under each way of splitting, and `plan`'s."""

import json
import re
import statistics
import time

from benchmarks.commands import inside, text_file
from benchmarks.table import show
from benchmarks.turns import ratio
from hpcddp.config.options import parse_size
from tests.launching import HPCDDP, ROOT, mpirun, run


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
    for strategy, target in (("zero1", "≤ 0.7"), ("fsdp", "≤ 0.45"), ("pipeline", "≤ 0.45")):
        detail = f"{used[strategy] / 1e6:,.0f} MB against {used['ddp'] / 1e6:,.0f}"
        show(
            f"Peak memory, 100M parameters, 4 ranks, `{strategy}`",
            "`ddp`",
            target,
            ratio([used[strategy]], [used["ddp"]]),
            detail,
        )
    peaks = [
        peak(f"--workload gpt --data {text_file(scratch, megabytes)} --eval-every 0", 1) for megabytes in (20, 200)
    ]
    show("Peak memory, ten times the data", "20 MB of text", "", ratio(peaks[1:], peaks[:1]))


def tensor_memory(scratch):
    _split_four_ways(scratch, "150M Llama", mixture=False)


def expert_memory(scratch):
    _split_four_ways(scratch, "150M Qwen3-MoE", mixture=True)


def _split_four_ways(scratch, model, mixture):
    from benchmarks import llama

    warm_up, options = llama.write(scratch, mixture)
    alone, split = (
        max(inside(scratch, mpirun(ranks), json.dumps([warm_up + layout, options + layout]), module="llama"))
        for ranks, layout in ((1, []), (4, ["--tensor-parallel", "4"]))
    )
    name, layout = f"Peak memory, {model}, `--tensor-parallel 4`", "--strategy ddp --tensor-parallel 4".split()
    show(name, "one process", "≤ 0.35", ratio([split], [alone]), f"{split / 1e6:,.0f} MB against {alone / 1e6:,.0f}")
    _show_plan(scratch, 4, options + layout, split)


def long_context(scratch):
    from benchmarks import llama

    layout = "--strategy ddp --tensor-parallel 2 --sequence-parallel".split()
    warm_up = llama.write(scratch, sizes=["tiny"])[0] + layout
    options = {
        tokens: [*llama.write_long(scratch, 8192), *layout, "--context", str(tokens)] for tokens in (16, 1024, 8192)
    }
    least, short, long = (
        max(inside(scratch, mpirun(2), json.dumps([warm_up, each]), module="llama")) for each in options.values()
    )
    name = "Activations' memory at 8,192 tokens, with tensor and sequence parallelism"
    detail = f"{(long - least) / 1e6:,.0f} MB against {(short - least) / 1e6:,.0f}"
    show(name, "1,024 tokens", "≤ 9", ratio([long - least], [short - least]), detail)
    _show_plan(scratch, 2, options[8192], long)


def _show_plan(scratch, ranks, options, peak):
    done = run([*HPCDDP, "plan", "--instance", "cpu", "--ranks", ranks, *options], scratch, timeout=300)
    planned = parse_size(re.search(r"(\S+ \S+)  --strategy", done.output)[1])
    detail = f"{planned / 1e6:,.0f} MB against {peak / 1e6:,.0f}"
    show("Error of `plan` for that run", "the measured peak", "≤ 0.15", ratio([abs(planned - peak)], [peak]), detail)


def plan(scratch):
    for size, nodes in (("8B", 2), ("70B", 16)):
        model = ROOT / f"tests/llm/configs/Llama-3.1-{size}"
        options = ["--instance", "trn1.32xlarge", "--nodes", nodes, "--workload", "llm", "--base-model", model]
        began, found = time.perf_counter(), inside(scratch, [], "plan", *options)
        name, seconds = f"`plan`, Llama 3.1 {size} on {nodes} nodes", time.perf_counter() - began
        show(f"{name}, peak GB", "", "≤ 1", ratio([found], [1e9]), f"{seconds:.0f} s")
