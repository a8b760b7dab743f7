"""Which router loss a run of `llm` has, and what its samples say of each record's weight in it."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcddp.data.token_rows import IGNORED, Record
from hpcddp.engine.router_loss import RouterLoss
from hpcddp.errors import UsageError
from hpcddp.launch.logs import log
from hpcddp.parallel.forward_pass import ForwardPass
from hpcddp.parallel.model import ParallelModel
from hpcddp.workloads.llm.options import LlmOptions

_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


def router_coefficient(llm: LlmOptions, outline: Any) -> float:
    """`--router-loss`, or else the model's own. A family has one only if transformers has a balance loss for it.

    A classifier or a reward model has none of its own, as in transformers.
    """
    families = (sys.modules.get(type(module).__module__) for module in outline.modules())
    has_loss = any(hasattr(family, "load_balancing_loss_func") for family in families)
    if llm.router_loss and not has_loss:
        raise UsageError(
            f"--router-loss {llm.router_loss:g} needs a balance loss, and transformers has none for {llm.base_model} "
            f"({llm.config.model_type}); drop the option."
        )
    if llm.hpcddp_resumed and not llm.hpcddp_source.get("exact"):
        earlier = float((llm.hpcddp_resumed.get("base_model") or {}).get("router_loss") or 0)
        if llm.router_loss not in (None, earlier):
            raise UsageError(
                f"--router-loss was {earlier:g} and is now {llm.router_loss:g}, and a resumed run must be the same "
                "run; drop the option, or start a new run from its weights with --init-from."
            )
        return earlier
    own = (getattr(owner, name, None) for owner in (llm.config.get_text_config(), outline) for name in _COEFFICIENTS)
    default = next((value for value in own if value is not None), 0) if has_loss and not llm.gives_scores else 0
    return float(default if llm.router_loss is None else llm.router_loss)


def add_router_loss(llm: LlmOptions, model: ParallelModel, chosen: ForwardPass, own_method: str | None) -> None:
    """`own_method` is one of a subclass that calls the model, or its layers, by itself. Every rank must call it."""
    coefficient = router_coefficient(llm, model.module)
    if own_method is None:
        RouterLoss(coefficient)(chosen, model.module, model)
        log.info(f"the router loss has the weight {coefficient:g}" if coefficient else "there is no router loss")
    elif llm.router_loss:
        raise UsageError(f"--router-loss cannot be added to a subclass's own {own_method}(); drop the option.")
    elif coefficient:
        log.warning(
            f"there is no router loss, since {type(llm).__name__} has its own {own_method}(); give --router-loss 0 if "
            "that is meant."
        )


def record_weights(records: Sequence[Record], context: int, by_tokens: bool) -> Tensor:
    """A row's input for the router loss. A record weighs as much as its trained tokens, or else 1.

    Its last token does not count, since nothing is predicted from it, unless the record is one to score.
    """
    weights, start = np.full(context, IGNORED, np.int32), 0
    for _, trained in records:
        own = trained[1:] if by_tokens else np.arange(len(trained) - bool(trained.any())) == 0
        weights[start : start + len(own)] = own
        start += len(trained)
    return torch.from_numpy(weights)
