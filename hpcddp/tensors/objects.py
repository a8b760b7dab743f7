"""Python values as byte tensors, in torch.save's format, and read back without running any code."""

import io
import pickle
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcddp.compat import is_dtensor
from hpcddp.errors import UsageError
from hpcddp.tensors.nested import map_leaves, tensors_in


def _allowed() -> list[Any]:
    """Beside what torch.load allows: plain data that states often hold."""
    makers = [value.__reduce__()[0] for value in (np.zeros(1), np.float64(0))]
    return [deque, np.ndarray, np.dtype, *makers, *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDU"}]


def to_bytes(value: Any, what: str) -> Tensor:
    """Refuses what `from_bytes` could not give back. `what` names the value."""
    if any(is_dtensor(tensor) or tensor.is_meta for tensor in tensors_in(value)):
        raise UsageError(f"{what} holds a sharded tensor, which no file can piece together; use --strategy ddp.")
    file = io.BytesIO()
    try:
        torch.save(map_leaves(lambda tensor: tensor.detach().cpu().clone(), value), file)
        stored = torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)
        from_bytes(stored, what)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(f"{what} cannot be saved ({error}); make it of tensors, numbers, lists and dicts.") from None
    return stored


def from_bytes(stored: Tensor, what: str) -> Any:
    """The inverse of `to_bytes`, with tensors on the host."""
    file = io.BytesIO(stored.numpy().tobytes())
    try:
        with torch.serialization.safe_globals(_allowed()):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        file.seek(0)
        classes = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(file)) or "an object"
        raise UsageError(
            f"{what} holds {classes}, and loading that could run code. Make it of tensors, numbers, lists and dicts, "
            "or allow the class with torch.serialization.add_safe_globals."
        ) from None
