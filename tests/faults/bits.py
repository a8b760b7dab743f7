"""Running a program with and without hpcddp in these processes, to compare the bits that it ends on."""

import runpy
import sys
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from hpcddp.tensors.digests import host_digest
from hpcddp.tensors.placement import local_part


@contextmanager
def recorded_bits():
    """Gives a list that gets the digests of the weights after each step, and of the random state at the end."""
    seen = []

    def record(optimizer, *_):
        seen.append([host_digest(local_part(each)) for group in optimizer.param_groups for each in group["params"]])

    torch.manual_seed(0)
    with register_optimizer_step_post_hook(record):
        yield seen
    seen.append(host_digest(torch.get_rng_state()))


def run_plainly(*argv):
    """Over MPI, which an earlier `run --transport mpi` has registered, since gloo can start only once in a launch."""
    start = dist.init_process_group
    with (
        mock.patch.object(sys, "argv", list(map(str, argv))),
        mock.patch.object(dist, "init_process_group", lambda backend=None, *a, **k: start("mpi4py", *a, **k)),
    ):
        runpy.run_path(sys.argv[0], run_name="__main__")


def run_both_ways(command, flags, *argv):
    """The result of `hpcddp run`, which must have changed no bit."""
    with recorded_bits() as checked:
        result = command(f"run --transport mpi {flags}", *argv, out=f"run{flags}".replace(" ", ""))
    with recorded_bits() as plain:
        run_plainly(*argv)
    assert checked == plain
    return result
