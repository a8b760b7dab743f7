"""Exits, five times, while a thread of a gloo group that nobody destroys has yet to drop a tensor."""

import atexit
import ctypes
import gc
import os
import sys
import time

import numpy as np
import torch
import torch.distributed as dist

from hpcddp.config.options import Options
from hpcddp.world import join_job


class SlowShutdown:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)  # gives up the lock, once Python no longer lets other threads have it


def last_collective():
    group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    sys.setswitchinterval(1000)
    group.allreduce([torch.from_numpy(np.zeros(1))])


def leave():
    # On one CPU, and under this policy, gloo's thread runs only once this one sleeps: as on a crowded machine.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Exit handlers run last to first. A job is joined before torch is imported, so torch's come before all these.
    atexit._run_exitfuncs()
    atexit.register(ctypes.PyDLL(None).usleep, 50_000)  # sleeps with the interpreter lock
    join_job(Options())
    atexit.register(last_collective)
    sys.modules["slow_shutdown"] = SlowShutdown()
    sys.exit(0)


gc.freeze()
print([os.waitstatus_to_exitcode(os.waitpid(os.fork() or leave(), 0)[1]) for _ in range(5)])
