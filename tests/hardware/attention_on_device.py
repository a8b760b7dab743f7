"""Run on every rank: the backend's attention kernels at the heads of published models. Rank 0 writes which it took."""

import json
import sys
from pathlib import Path

import hpcddp

CONTEXT = 2048
# Heads, key heads, their size, the values' size, the window, the soft cap, and the type.
MODELS = {
    "llama": (32, 8, 128, 128, None, None, "bfloat16"),
    "window": (4, 1, 64, 64, 1024, None, "bfloat16"),
    "gemma2": (8, 4, 256, 256, 1024, 50.0, "bfloat16"),
    "deepseek": (4, 4, 192, 128, None, None, "bfloat16"),
    "fp32": (8, 2, 64, 64, None, None, "float32"),
}


def choices(backend):
    import torch

    from hpcddp.backends.attention import AttentionCall, Scoring
    from hpcddp.backends.attention_trial import Demand, choose_kernel

    found, offered = {}, backend.attention_kernels
    for name, (*sizes, window, cap, dtype) in MODELS.items():
        calls = [AttentionCall(*sizes, Scoring(sizes[2] ** -0.5, window, cap, CONTEXT))]
        for compiled in [False] if backend.lazy else [False, True]:
            torch.compiler.reset()
            kernels = offered()
            for kernel in kernels if compiled else ():
                kernel.attend = backend.compile(kernel.attend)
            backend.attention_kernels = kernels.copy
            kernel, reasons = choose_kernel(backend, Demand(calls, getattr(torch, dtype), CONTEXT))
            found.setdefault(name, []).append({"kernel": kernel and kernel.name, "not_used": reasons})
    return found


if __name__ == "__main__":
    with hpcddp.init(backend=sys.argv[1]) as world:
        seen = choices(world.backend)
        if world.rank == 0:
            Path(sys.argv[2]).write_text(json.dumps(seen, indent=2))
