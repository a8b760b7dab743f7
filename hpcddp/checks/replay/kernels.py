"""Making kernels repeat their bits for the passes that are replayed, and for no others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from hpcddp.compat import dispatch_mode

_HEEDING = set("aten prim torch_attn inductor higher_order profiler c10d _c10d_functional fsdp hpcddp".split())


def deterministic_already() -> bool:
    """Whether torch must use its deterministic algorithms. Where it only warns, attention does not use them."""
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


@contextmanager
def _deterministic(wanted: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(wanted)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)


@contextmanager
def repeatable_kernels(unrepeatable: set[str]) -> Iterator[None]:
    """Run with torch's deterministic algorithms, and add to `unrepeatable` each operator that they do not cover.

    Torch refuses an operator that has none, before it has written anything. Such a one is run again in the usual way.
    """

    class Lenient(dispatch_mode()):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # or a compiled model would run without its compiled kernels

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if operator.namespace not in _HEEDING:  # another library's kernel need not heed the setting
                unrepeatable.add(operator.name())
            try:
                return operator(*args, **(kwargs or {}))
            except RuntimeError as error:
                if "use_deterministic_algorithms" not in str(error):
                    raise
                if "CUBLAS_WORKSPACE_CONFIG" not in str(error):  # on one stream, cuBLAS repeats itself without it
                    unrepeatable.add(operator.name().removeprefix("aten::"))
            with _deterministic(False):
                return operator(*args, **(kwargs or {}))

    memory: Any = torch.utils.deterministic
    before = memory.fill_uninitialized_memory, torch.backends.cudnn.benchmark
    memory.fill_uninitialized_memory = torch.backends.cudnn.benchmark = False  # timing picks other kernels by rank
    try:
        with _deterministic(True), Lenient():
            yield
    finally:
        memory.fill_uninitialized_memory, torch.backends.cudnn.benchmark = before
