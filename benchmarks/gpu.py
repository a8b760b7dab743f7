"""The rows that need a GPU. `python -m benchmarks.gpu` prints each contender's seconds in each round, as JSON."""

import json
import random
import time

import torch

import hpcddp
from hpcddp.tensors.fingerprint import fingerprints
from hpcddp.workloads.gpt import Gpt

STEPS = 20


def interleave(contenders, rounds):
    seconds, order = {name: [] for name in contenders}, random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)):
            torch.cuda.synchronize()
            began = time.perf_counter()
            contenders[name]()
            torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - began)
    return {name: times[1:] for name, times in seconds.items()}  # the first round warms up


def reading(device):
    """8 GiB in 128 tensors, fingerprinted and scanned for NaN, beside one plain sum over the same memory."""
    seconds = {}
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        memory = torch.randn((8 << 30) // dtype.itemsize, dtype=dtype, device=device)
        tensors = memory.chunk(128)
        contenders = {f"fingerprint {name}": lambda tensors=tensors: fingerprints(tensors), f"sum {name}": memory.sum}
        seconds |= interleave(contenders, 15)
    return seconds


def stepping(world):
    """Blocks of steps of a GPT of GPT-2's width and depth: with the default checks, and as a plain loop."""
    workload = Gpt("", context=1024, width=768, depth=12, heads=12)
    tokens = torch.randint(256, (8, 1024), device=world.device)
    plain = workload.model().to(world.device)
    optimizer = torch.optim.AdamW(plain.parameters())
    engine = hpcddp.parallelize(
        world, workload.model, loss=workload.loss, optimizer=lambda model: torch.optim.AdamW(model.parameters())
    )
    hpcddp.watch(world, engine, every="auto")

    def ours():
        for _ in range(STEPS):
            engine.forward_backward(tokens, tokens)
            engine.step()

    def theirs():
        for _ in range(STEPS):
            optimizer.zero_grad()
            workload.loss(plain(tokens), tokens).backward()
            optimizer.step()

    return interleave({"ours": ours, "plain": theirs}, 7)


if __name__ == "__main__":
    with hpcddp.init(backend="cuda") as world:
        print("RESULT", json.dumps(reading(world.device) | stepping(world)))
