"""Switching a model and its optimizer between training and evaluation, as a careful plain loop does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn

from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.optimizer import RankOptimizer


@contextmanager
def module_in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Afterwards each submodule is told its own mode again: a frozen part may have been in eval mode all along."""
    modes = [(child, child.training) for child in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for child, training in modes:  # parents first, each of which also switches its children
            if child.training != training:
                child.train(training)


@contextmanager
def first_replicas_statistics(model: ParallelModel) -> Iterator[None]:
    """Every replica takes the first one's running statistics, which model.h5 holds, and then has its own back."""
    local = [piece for piece in model.buffers() if piece.local]
    own = {piece.name: piece.host().clone() for piece in local}
    offered = {piece.name: own[piece.name] for piece in local if piece.peers[0] == model.mesh.rank}
    first = {name: values for theirs in model.channel.allgather(offered) for name, values in theirs.items()}

    def assign(values: dict[str, Tensor]) -> None:
        for piece in model.buffers():
            if piece.name in own and piece.tensor.shape == values[piece.name].shape:
                piece.assign(values[piece.name])
        model.backend.end_step()

    assign(first)
    yield
    assign(own)


class OptimizerMode:
    """A schedule-free optimizer has `train` and `eval`, which swap the weights. A user who calls them is left alone."""

    def __init__(self, optimizer: RankOptimizer) -> None:
        self._optimizer = optimizer.optimizer
        self._training: bool | None = None
        self._switches = all(callable(getattr(self._optimizer, name, None)) for name in ("train", "eval"))
        for name in ("train", "eval") if self._switches else ():
            setattr(self._optimizer, name, partial(self._switch, getattr(self._optimizer, name), name == "train"))

    def _switch(self, method: Callable[[], object], training: bool) -> object:
        self._training = training
        return method()

    def start_training(self) -> None:
        """Call before a step."""
        if self._switches and self._training is None:
            self._optimizer.train()  # type: ignore[attr-defined]

    @contextmanager
    def evaluating(self, has_state: bool) -> Iterator[None]:
        """The weights are those to evaluate and to keep. Before its first step, an optimizer has no others."""
        if not self._switches or self._training is False or not has_state:
            yield
            return
        self._optimizer.eval()  # type: ignore[attr-defined]
        yield
        self._optimizer.train()  # type: ignore[attr-defined]
