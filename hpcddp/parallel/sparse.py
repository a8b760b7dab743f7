"""Sparse gradients. They are reduced as dense ones, and made sparse again for an optimizer that can tell."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.optimizer import is_torch_class


def sparse_weights(model: ParallelModel) -> set[str]:
    """The weights of the embeddings that ask for sparse gradients."""
    tables = [module for module in model.module.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    sparse = {id(parameter) for table in tables if table.sparse for parameter in table.parameters()}
    return {name for name, parameter in model.parameters.items() if id(parameter) in sparse}


class SparseGradients:
    """SparseAdam updates each row that was looked up, even one whose gradient is zero. So the rows are noted."""

    def __init__(self, model: ParallelModel, optimizer: Optimizer) -> None:
        self._model = model
        self._indices: dict[str, list[Tensor | None]] = {}  # None for a dense gradient
        can_tell = isinstance(optimizer, torch.optim.SparseAdam) or (
            not is_torch_class(optimizer) and model.channel.any(bool(sparse_weights(model)))
        )
        self._hooks = model.hook_gradients(self._note) if can_tell else None

    def _note(self, name: str, parameter: Tensor, gradient: Tensor) -> None:
        self._indices.setdefault(name, []).append(gradient.coalesce().indices().cpu() if gradient.is_sparse else None)

    def begin(self) -> None:
        """Call before each step's first backward pass."""
        self._indices = {}
        if self._hooks is not None:
            self._hooks.follow_unfrozen()

    def restore(self) -> None:
        """Make sparse again the reduced gradients that were sparse on every rank. Every rank must call it."""
        if self._hooks is None:
            return
        everyone = self._model.channel.allgather(self._indices)
        for name, parameter in self._model.parameters.items():
            noted = [indices for theirs in everyone for indices in theirs.get(name, [])]
            sparse = [indices for indices in noted if indices is not None]
            if parameter.grad is not None and sparse and len(sparse) == len(noted):
                union = torch.cat(sparse, 1).unique(dim=1).to(parameter.device)
                parameter.grad = torch.sparse_coo_tensor(
                    union, parameter.grad[tuple(union)], parameter.shape, is_coalesced=True, check_invariants=False
                )
