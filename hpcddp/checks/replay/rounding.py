"""Honest reasons why two runs of the same work differ in their last bits."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch

from hpcddp.checks.replay.kernels import deterministic_already
from hpcddp.compat import dispatch_mode, inductor_can_repeat, inductor_is_deterministic
from hpcddp.errors import name_some
from hpcddp.parallel.model import ParallelModel

# Operators whose threads may add into one place in any order. Another library's kernel is not known not to.
_UNORDERED = re.compile(
    r"^(?!aten::|c10d|_c10d|fsdp::|profiler::|prim::)|index_(add|put|reduce|copy)|scatter|::put|cumsum|bincount|histc"
    r"|nll_loss2d|ctc_loss|sparse|rnn|(convolution|attention|pool|upsample|pad|grid_sampler|embedding|unfold).*backward"
)


def rounding_of(model: ParallelModel) -> float:
    """The share by which rounding alone may move a whole gradient."""
    types = {parameter.dtype for parameter in model.parameters.values() if parameter.is_floating_point()}
    own = max([model.backend.epsilon(model.config.precision), *(torch.finfo(dtype).eps for dtype in types)])
    return math.sqrt(max(model.channel.allgather(own)))


def why_ranks_may_differ(model: ParallelModel) -> str | None:
    """Why ranks that each repeat their own bits may not get each other's. Every rank must call it."""
    device = model.backend.device
    if device.type == "cuda":
        kind: object = torch.cuda.get_device_name(device)
    else:
        kind = (torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()) if device.type == "cpu" else None
    if len(set(model.channel.allgather((kind, torch.__version__)))) > 1:
        return "the ranks' devices, thread counts or versions of torch differ"
    if model.channel.any(device.type == "cuda" and torch.backends.cudnn.benchmark):
        return "cudnn.benchmark lets each rank pick its own kernels"
    return "each rank has compiled its own kernels" if _compiles_own_kernels(model) else None


def _compiles_own_kernels(model: ParallelModel) -> bool:
    """Whether the ranks' compilers may have made different choices. Every rank must call it."""
    device = model.backend.device.type
    if model.compiled_whole:
        return not (device in ("cpu", "cuda") and inductor_is_deterministic())
    compiled = model.channel.allgather(bool(model.compiler.used))
    # Inductor tunes a graph of any length for the first that it meets.
    alike = all(compiled) and device == "cuda" and inductor_can_repeat() and not model.forward_pass.lengths_vary
    return any(compiled) and not alike


def may_reorder(model: ParallelModel) -> bool:
    """Whether this rank's kernels are free to add in another order each time."""
    parallel = model.backend.device.type == "cuda" or (model.backend.on_host and torch.get_num_threads() > 1)
    return parallel and not deterministic_already()


def why_runs_may_differ(model: ParallelModel, repeat: Callable[[], object]) -> str | None:
    """Why one rank may repeat its bits nearly always, and yet not always. Every rank must call it."""
    if not model.channel.any(may_reorder(model)):
        return None
    if model.compiled_whole or model.channel.any(bool(model.compiler.used)):
        return "compiled kernels may add in any order"
    found: set[str] = set()

    class Noting(dispatch_mode()):  # type: ignore[misc]
        supports_higher_order_operators = True

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if _UNORDERED.search(operator.name()):
                found.add(operator.name().removeprefix("aten::"))
            return operator(*args, **(kwargs or {}))

    with Noting():
        repeat()
    return name_unordered(model, found)


def name_unordered(model: ParallelModel, found: set[str]) -> str | None:
    """The operators that any rank has found, as a reason. Every rank must call it."""
    names = sorted(set().union(*model.channel.allgather(found)))
    return f"{name_some(names, 3)} may add in any order" if names else None
