"""`hpcddp train`, with its checks on and off in alternate blocks of steps.

Two processes differ by more than the checks cost, so this resolves what a race cannot. Arguments: the block's length,
the number of pairs of blocks, then the options. Rank 0 prints the blocks' seconds as JSON.
"""

import json
import sys
import time
from itertools import pairwise

from benchmarks.turns import pin
from hpcddp.backends.environment import export_cpu
from hpcddp.cli import main
from hpcddp.launch.launchers import detect

WARM_UP = 2  # pairs

if __name__ == "__main__":
    pin(rank := detect().rank)
    export_cpu()

    from hpcddp.training.trainer import Trainer

    block, pairs, marks, take_step = int(sys.argv[1]), int(sys.argv[2]) + WARM_UP, [], Trainer.take_step

    def toggling(trainer, *arguments, **keywords):
        number, inside = divmod(trainer.engine.steps, block)
        interval = trainer.monitor.interval
        if not inside:
            marks.append((time.perf_counter(), interval.steps))
            trainer.monitor.enabled = number % 2 == 0
            if number and number % 2 == 0:  # as if the unchecked block had not been
                interval._last += block
                interval._resumed += marks[-1][0] - marks[-2][0]
        take_step(trainer, *arguments, **keywords)

    Trainer.take_step = toggling
    assert main([*sys.argv[3:], *f"--backend cpu --eval-every 0 --steps {2 * pairs * block + 1}".split()]) == 0
    seconds = [end[0] - start[0] for start, end in pairwise(marks)][2 * WARM_UP :]
    if rank == 0:
        print("RESULT", json.dumps({"on": seconds[::2], "off": seconds[1::2], "every": marks[-1][1]}))
