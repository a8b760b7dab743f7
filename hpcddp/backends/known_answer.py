"""A short computation whose every bit is known, to expose a core gone bad."""

import numpy as np
import torch


def _operands(size: int) -> tuple[np.ndarray, np.ndarray]:
    # Small integers make every product and sum exact in any order, in bf16 and TF32 too.
    left, right = np.random.RandomState(size).randint(-7, 8, (2, size, size))
    return left, right


def compute(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The arithmetic whose answer is known."""
    return torch.relu(left @ right) * 3 - left


def wrong_values(device: torch.device, size: int = 128) -> int:
    """How many values the device gets wrong, against integer arithmetic on the host."""
    left, right = _operands(size)
    with torch.no_grad():
        found = compute(*(torch.from_numpy(each).float().to(device) for each in (left, right))).cpu().numpy()
    return int((found != np.maximum(left @ right, 0) * 3 - left).sum())
