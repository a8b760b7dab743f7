"""An engine's loop. It clears the gradients and seeds each data rank itself, so those cannot go wrong."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from hpcddp.checks.health.batches import PASSES, Pass, Passes, digest_inputs, rows_differ
from hpcddp.checks.health.loop import Loop
from hpcddp.checks.health.routers import RouterLoads
from hpcddp.engine.engine import Engine


class EngineLoop(Loop):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine, self._passes = engine, Passes("the model")
        self._routers = RouterLoads(engine)
        self.observers.append(self._routers.observe)

    def models(self) -> list[tuple[str, nn.Module]]:
        return [("", self._engine.model)]

    def parameters(self) -> Mapping[str, Tensor]:
        return self._engine.parallel.parameters

    def optimizers(self) -> list[Optimizer]:
        return list(self._engine.optimizers.values())

    def passes(self) -> list[Passes]:
        return [self._passes]

    def note_batch(self) -> None:
        self._routers.note_batch()
        if len(self._passes.seen) < PASSES and self._engine.data_size > 1:
            batch = self._engine.batch.microbatches
            self._passes.seen.append(Pass(digest_inputs(batch), whole_batch=rows_differ(batch)))
