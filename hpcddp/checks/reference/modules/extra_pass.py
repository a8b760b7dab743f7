"""One more forward and backward pass over a step's first microbatch, of which nothing is kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from hpcddp.checks.own_step.surroundings import Surroundings
from hpcddp.engine.batch import Batch, StepBatch
from hpcddp.engine.engine import Engine
from hpcddp.parallel.module_state import ModuleState
from hpcddp.tensors.digests import host_digest
from hpcddp.tensors.nested import map_leaves

_TOKENS = 256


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


def first_microbatch(engine: Engine) -> Batch:
    """Of the last step. A language model runs without its shortcut, so it gets too few tokens for large logits."""
    inputs, target = engine.batch.microbatches[0]
    if engine.parallel.shortcut is None:
        return inputs, target
    length = _TOKENS + -_TOKENS % engine.parallel.mesh.tensor
    inputs = map_leaves(lambda one: one[:1, :, :length, :length] if one.dim() == 4 else one[:1, :length], inputs)
    return inputs, target[:1, :length].clamp(min=0)  # even a prompt's tokens are to give gradients


def repeat(engine: Engine, microbatch: Batch) -> None:
    """Every rank must call it, inside `undone`."""
    model = engine.parallel
    batch = StepBatch(model.backend, engine.batch.loss)
    batch.microbatches.append(microbatch)
    with patch.object(model, "shortcut", None):
        engine.passes.repeat(batch, range(1), engine.seed_of)
    model.backend.end_step()
