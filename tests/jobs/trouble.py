"""Workloads that fail, hang or dawdle on one rank."""

import os
import signal
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hpcddp.config.options import Options
from hpcddp.world import join_job
from tests.workloads import Odd


def wait_for_a_file_that_never_comes():
    time.sleep(600)


@dataclass
class Trouble(Odd):
    how: str = "raise"
    rank: int = 1
    calls = 0

    def __post_init__(self):
        # However busy the machine is, only the planted stall can exceed the timeout.
        self.progress, self.patience = join_job(Options()).progress, ExitStack()
        self.patience.enter_context(self.progress.long("the first steps"))

    def loss(self, output, target):
        self.calls += 1
        if self.calls == 3:
            phase = self.progress.phase
            self.patience.close()
            self.progress.mark(phase)
        if self.calls == 3 and int(os.environ["RANK"]) == self.rank:
            Path("began").write_text(str(time.time()))
            if self.how == "raise":
                raise ValueError("the planted error")
            if self.how == "exit":
                sys.exit(0)
            if self.how == "vanish":
                os._exit(0)
            if self.how == "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            wait_for_a_file_that_never_comes()
        return super().loss(output, target)


@dataclass
class SlowToPrepare(Odd):
    def prepare(self):
        with open("prepared", "a") as file:
            file.write("once")
        time.sleep(5)

    def dataset(self):
        assert Path("prepared").read_text() == "once"
        time.sleep(4 * (os.environ["RANK"] == "1"))
        return super().dataset()

    @cached_property
    def patience(self):
        stack = ExitStack()
        stack.enter_context(join_job(Options()).progress.long("training"))
        return stack

    def loss(self, output, target):
        assert self.patience  # the phases under test are over, and a slow step is not what is tested
        return super().loss(output, target)
