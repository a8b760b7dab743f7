"""Finding a router that has collapsed, from the loads that the checked steps have counted."""

import torch
from torch import Tensor

from hpcddp.checks.health.mistakes import Mistake
from hpcddp.engine.engine import Engine
from hpcddp.errors import counted
from hpcddp.parallel.routers import BUSIEST, routed_blocks

_EVIDENCE_TOKENS = 200
_EVERY_TOKEN = 0.99
_COLLAPSED = 0.9  # of the way from an even load to one in which all tokens choose the same experts


class RouterLoads:
    """This rank's tokens since it last judged them. Under stages, only the last has any."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._tokens = engine, 0.0
        self._loads: Tensor | float = 0.0
        self._found: list[Mistake] = []

    def note_batch(self) -> None:
        """Call at a checked step, which may wait for the device."""
        loads, tokens = self._engine.batch.logged.get(BUSIEST, (None, 0))
        if isinstance(loads, Tensor) and loads.dim() == 2:
            self._loads, self._tokens = self._loads + loads.cpu(), self._tokens + float(tokens)

    def observe(self) -> list[Mistake]:
        """What it has found so far."""
        if self._tokens >= _EVIDENCE_TOKENS and not self._found:
            self._judge(torch.as_tensor(self._loads) / self._tokens)
            self._loads = self._tokens = 0.0
        return self._found

    def _judge(self, shares: Tensor) -> None:
        collapsed = {}
        for (_, routers), own in zip(routed_blocks(self._engine.model).values(), shares):
            picks = max(1, round(float(own.sum())))
            even, (busiest, experts) = picks / len(own), own.topk(picks)
            if even < 1 and (busiest[0] >= _EVERY_TOKEN or busiest.mean() >= even + _COLLAPSED * (1 - even)):
                collapsed[routers[-1].path] = (
                    f"sent {busiest[0]:.0%} of {self._tokens:,.0f} tokens to expert {experts[0]} of {len(own)}, where "
                    f"an even share is {even:.0%}"
                )
        for first, evidence in list(collapsed.items())[:1]:
            others = f" It is one of {counted(len(collapsed), 'such router')}." if len(collapsed) > 1 else ""
            self._found = [Mistake("router_collapsed", f"{first} {evidence}.{others}", list(collapsed))]
