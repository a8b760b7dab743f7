"""A network namespace that has only loopback, for programs that would otherwise look around the network."""

import os
import sys
from pathlib import Path

from tests.launching import environment, run


def run_isolated(command, cwd, timeout=240, **variables):
    # The process namespace ends every daemon that the command leaves behind.
    unshare = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    unshare += ["--map-root-user"] * bool(os.geteuid())
    prologue = ["sh", "-ec", 'ip link set lo up; hostname localhost; "$@"', "-"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
    return run([*unshare, *prologue, *command], cwd, environment(PATH=path, **variables), timeout)
