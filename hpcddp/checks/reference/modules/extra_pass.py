"""One more forward and backward pass over a step's first microbatch, of which nothing is kept."""

from collections.abc import Iterator
from contextlib import contextmanager

from hpcddp.checks.own_step.surroundings import Surroundings
from hpcddp.engine.batch import StepBatch
from hpcddp.engine.engine import Engine
from hpcddp.parallel.module_state import ModuleState
from hpcddp.tensors.digests import host_digest


@contextmanager
def undone(engine: Engine) -> Iterator[None]:
    """Afterwards the model, its gradients and the workload are as before."""
    parameters = list(engine.parallel.parameters.values())
    gradients = [parameter.grad for parameter in parameters]
    # A forward pass may write to weights, and a backward pass to the buffer that holds the reduced gradients.
    pieces = [piece for piece in engine.tensors("weights", "grads") if not piece.tensor.is_sparse]
    saved = {piece.key: piece.host().clone() for piece in pieces}
    modules = ModuleState(engine.model.modules())
    for parameter in parameters:
        parameter.grad = None
    with Surroundings(engine).kept():
        yield
    modules.restore()
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient
    for piece in engine.tensors("weights", "grads"):
        if piece.key in saved and host_digest(piece.host()) != host_digest(saved[piece.key]):
            piece.assign(saved[piece.key])
    engine.parallel.backend.end_step()


def repeat_first(engine: Engine) -> None:
    """Every rank must call it, inside `undone`."""
    batch = StepBatch(engine.parallel.backend, engine.batch.loss)
    batch.microbatches += engine.batch.microbatches[:1]
    engine.passes.repeat(batch, range(1), engine.seed_of)
    engine.parallel.backend.end_step()
