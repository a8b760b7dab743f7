"""One more forward and backward pass over a step's first microbatch, of which nothing is kept."""

from contextlib import AbstractContextManager
from unittest.mock import patch

from hpcddp.checks.replay.state import PassState
from hpcddp.engine.batch import Batch, StepBatch
from hpcddp.engine.engine import Engine
from hpcddp.tensors.nested import map_leaves

_TOKENS = 256


def undone(engine: Engine, workload: object) -> AbstractContextManager[None]:
    """Afterwards the model, its gradients and the workload are as before."""
    state = PassState(engine.parallel, workload)
    state.written.update(state.whole_weights())  # nothing has shown that the forward pass leaves them alone
    return state.kept()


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
