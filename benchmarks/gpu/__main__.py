"""Measures hpcddp on one GPU, beside TRL with Liger, and runs the tests that need one. Nothing is downloaded.

Each part ends within ten minutes, so they can be run one at a time. The models are kept in --folder between them.
"""

import argparse
import os
import sys
import time
from pathlib import Path

from benchmarks import table
from benchmarks.gpu.parts import PARTS
from benchmarks.gpu.runs import Bench, RunFailed
from hpcddp.backends.hardware import find_hardware, package_version
from tests.launching import ROOT


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--small", action="store_true", help="run tiny models on the CPU, to show that this works")
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "build/bench-gpu", help="for models and logs, about 35 GB"
    )
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"{unknown[0]} is no part; use any of {', '.join(PARTS)}")
    if not args.small and not find_hardware().gpus:
        parser.error("this machine shows no GPU; --small runs the same code on the CPU")
    packages = [
        "torch",
        "transformers",
        "peft",
        "trl",
        "pytest",
        "pytest-timeout",
        *["liger-kernel"] * (not args.small),
    ]
    if missing := [name for name in packages if package_version(name) is None]:
        parser.error(f"it needs {', '.join(missing)}; run pip install '.[llm,test,bench-gpu]'")
    os.environ["HF_HUB_OFFLINE"] = "1"
    folder = args.folder.absolute() / ("small" if args.small else "full")
    print(", ".join(f"{name} {package_version(name)}" for name in packages if "pytest" not in name))
    print(
        f"Logs are in {folder}.{' At this size the figures mean nothing.' * args.small}\n\n{table.HEADER}", flush=True
    )
    seconds = {}
    for name in args.parts or PARTS:
        began = time.monotonic()
        try:
            PARTS[name](Bench(folder, name, args.small))
        except RunFailed as failure:  # the other parts are still worth having
            table.show(f"The part `{name}`", "", "", "FAILED", str(failure))
            table.failures.append(f"{name}: {failure}")
        seconds[name] = time.monotonic() - began
    print("\nSeconds:", ", ".join(f"{name} {took:.0f}" for name, took in seconds.items()))
    sys.exit("\n".join(table.failures) or 0)


if __name__ == "__main__":
    main()
