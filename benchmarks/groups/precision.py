"""A rank's memory in bf16: under fsdp as the ranks grow, and under LoRA beside fp32."""

import json

from benchmarks.commands import inside
from benchmarks.table import show
from benchmarks.turns import ratio
from tests.launching import mpirun


def bf16_memory(scratch):
    """The rows are short, since a CPU without bf16 instructions takes long over each product."""
    from benchmarks import llama

    commands = llama.write(scratch)

    def peak(ranks, words):
        more = f"--context 8 --global-batch-size 4 --steps 2 --eval-every 0 --checkpoint-every off {words}".split()
        return max(inside(scratch, mpirun(ranks), json.dumps([each + more for each in commands]), module="llama"))

    def compare(name, other, target, ours, theirs):
        detail = f"{ours / 1e6:,.0f} MB against {theirs / 1e6:,.0f}"
        show(f"Peak memory, 150M Llama in bf16, {name}", other, target, ratio([ours], [theirs]), detail)

    compare("`fsdp` on 4 ranks", "2 ranks", "≤ 0.65", *(peak(n, "--strategy fsdp --precision bf16") for n in (4, 2)))
    compare("LoRA", "fp32", "≤ 0.65", *(peak(1, f"--lora-rank 8 --precision {name}") for name in ("bf16", "fp32")))
