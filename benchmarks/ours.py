"""`hpcddp train`, pausing for its turn after each block of steps."""

import resource
import sys
import time

from benchmarks.turns import Turn, pin
from hpcddp.backends.environment import export_cpu
from hpcddp.cli import main
from hpcddp.launch.launchers import detect


def note_of(engine, last):
    note = {"loss": engine.loss(), "tokens": engine.batch.local_totals[1].item()}
    note["peak"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if last and "hpcddp.workloads.llm" in sys.modules:
        from benchmarks.chats import held_out_loss

        note["loss"] = held_out_loss(engine.model)
    return note


if __name__ == "__main__":
    pin(detect().rank)
    export_cpu()

    from hpcddp.training.metrics import MetricsLogger  # which imports torch, so the environment comes first

    count, clock, paused, turn = MetricsLogger.count, time.perf_counter, 0.0, Turn()

    def counted(metrics_logger, seconds):
        global paused
        count(metrics_logger, seconds)
        engine = metrics_logger._engine
        if engine.steps % block == 0:
            began = clock()
            turn(lambda: note_of(engine, engine.steps == block * blocks))
            paused += clock() - began

    MetricsLogger.count = counted
    time.perf_counter = lambda: clock() - paused  # or the checks would take the pauses for time that they may share
    for arguments, block, blocks in turn.races():  # `counted` reads them
        assert main([*arguments, *f"--backend cpu --eval-every 0 --steps {block * blocks}".split()]) == 0
