"""DPO beside TRL's DPOTrainer. Each side is one process that has all the cores, and they run one after another."""

import os

from benchmarks.commands import inside
from benchmarks.pairs import Epoch, compare
from benchmarks.turns import FAST_ALLOCATOR, sized
from tests.launching import environment


def dpo(scratch):
    from benchmarks import chats

    run(scratch, "8M Llama", chats.miniature(scratch), steps=sized(12, 2))


def dpo_135m(scratch):
    from benchmarks import chats

    run(scratch, "SmolLM2-135M", chats.published(), steps=3)


def run(scratch, name, model, steps):
    from benchmarks import chats

    def measure(role, epoch):
        env = environment(HPCDDP_CACHE=scratch, OMP_NUM_THREADS=len(os.sched_getaffinity(0)))
        return inside(scratch, [], role, epoch, env=env | ({} if role == "ours" else FAST_ALLOCATOR), module="pairs")

    data = chats.write_pairs(scratch / "pairs.jsonl", 8 * steps)
    epoch = Epoch(str(model), str(data), "cpu", context=1024, steps=steps, microbatches=8)
    compare(name, measure, epoch, [("precomputed", 8), ("precomputed", 4), ("live", 8)])
