"""On the stand-in for the XLA stack: `--precompile`, then the real run, counting what each has to compile."""

import json
import os
import sys
from pathlib import Path

from hpcddp.backends import hardware
from hpcddp.cli import main


def compilations():
    from torch_xla.debug import metrics

    return metrics.metric_data("CompileTime")[0]


def split_unequally():
    import torch
    import torch_xla

    parts = torch.arange(12).view(2, 6).to(torch_xla.device()).split([4, 1, 1], -1)
    return [part.cpu().tolist() for part in parts]


if __name__ == "__main__":
    hardware.ROOT = Path(sys.argv[1])
    seen = {}
    for strategy in ("ddp", "zero1", "fsdp"):
        words = [*sys.argv[2:], "--strategy", strategy, "--out", strategy, *["--audit"] * (strategy != "fsdp")]
        if seen:  # hpcddp exports its environment once in a process
            os.environ["NEURON_EXTRACT_GRAPHS_ONLY"] = "1"
        assert main([*words, "--precompile"]) == 0
        extracted, written = compilations(), sorted({*os.listdir()} - {*seen})
        del os.environ["NEURON_EXTRACT_GRAPHS_ONLY"]
        assert main(words) == 0
        seen[strategy] = {"written": written, "missed": compilations() - extracted}
    print("split gave", split_unequally())
    print("seen", json.dumps(seen))
