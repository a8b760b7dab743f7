"""`make bench`: every row as a ratio to its peer, measured in this run. Arguments choose groups of rows.

With BENCHMARK_TINY=1 the default groups run at sizes that show only that they work.
"""

import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import table
from benchmarks.groups import collectives, growth, language, launch, link, memory, precision, preferences, saving, steps

DEFAULT = (
    language.language,
    preferences.dpo,
    steps.steps,
    launch.first_step,
    growth.growth,
    growth.records,
    growth.streams,
)
BY_NAME = (
    *(steps.small, steps.larger, link.link, language.language_135m, saving.check, saving.checkpoint),
    *(collectives.collectives, launch.launch, launch.launch64, memory.memory, memory.tensor_memory, memory.plan),
    *(memory.expert_memory, memory.long_context, precision.bf16_memory, growth.vote, preferences.dpo_135m),
)

if __name__ == "__main__":
    groups = {group.__name__: group for group in (*DEFAULT, *BY_NAME)}
    if unknown := set(sys.argv[1:]) - set(groups):
        sys.exit(f"{', '.join(unknown)}: no such group; use any of {', '.join(groups)}")
    print(table.HEADER, flush=True)
    seconds = {}
    for group in [groups[name] for name in sys.argv[1:]] or DEFAULT:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            try:
                group(Path(folder))
            except Exception:  # the other groups are still worth having
                traceback.print_exc()
                table.failures.append(f"{group.__name__} failed")
        seconds[group.__name__] = time.monotonic() - began
    print("\nSeconds:", ", ".join(f"{name} {took:.0f}" for name, took in seconds.items()))
    sys.exit("\n".join(table.failures) or 0)
