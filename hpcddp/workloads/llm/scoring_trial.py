"""A trial of a classifier's family on a narrow copy: whether records in one row get the scores that they get alone."""

import copy
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hpcddp.data.cache import cached
from hpcddp.workloads.llm.attention import RecordMasks
from hpcddp.workloads.llm.heads import Scorer, is_encoder, without_head
from hpcddp.workloads.llm.loss import Shaping
from hpcddp.workloads.llm.narrow import narrow_copy
from hpcddp.workloads.llm.pooling import head_layers, read_rows
from hpcddp.workloads.llm.stock import quietly
from hpcddp.workloads.llm.trial import Trial, class_name, try_family

_RULES = 1  # raise it when this trial or the pooling changes, so that no cached verdict is used
_LENGTHS, _PADDING, _WINDOW = (7, 10), 3, 4


def try_scoring(config: Any, context: int, attention: str | None) -> Trial:
    """Tries a classifier on a base model of this configuration, unless the cache has the result."""
    import transformers

    def build(folder: Path) -> None:
        (folder / "trial.json").write_text(json.dumps(_trial(config, context)))

    key = [config.to_json_string(use_diff=False), attention, context, transformers.__version__, torch.__version__]
    with torch.device("cpu"):  # a model that is built on the meta device may be the first to ask
        own = json.loads((cached("attention", ["scoring", _RULES, *key], build) / "trial.json").read_text())
        # A decoder's body is that of the causal model, and can be spared the same work.
        body = Trial(None) if is_encoder(config) else try_family(without_head(config), context, attention)
    own["problem"] = own["problem"] or body.problem
    own["why_no_objective"] = own["problem"] or own.get("why_no_objective")
    return body._replace(sees_ahead=False, shaping=Shaping(), **own)


def _trial(config: Any, context: int) -> dict[str, Any]:
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), warnings.catch_warnings(), quietly():
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            model = _copy(config, context)
            found = {"model_class": class_name(model), "problem": _packing_problem(model)}
    except Exception as error:  # families fail in too many ways to foresee
        first_line = str(error).strip().partition("\n")[0]
        return {"problem": f"a small copy of it does not run with a mask for each pair of tokens ({first_line})"}
    if is_encoder(config):
        found["why_no_objective"] = "it is an encoder"
    elif head_layers(model) != [getattr(model, "score", None)]:
        found["why_no_objective"] = "its head is not the usual one"
    return found


def _copy(config: Any, context: int) -> Any:
    """Its windows are short enough to matter, and its weights large enough for attention to."""
    config = Scorer(["a", "b", "c"], None).configure(config)
    if getattr(config, "local_attention", None):  # ModernBERT derives its window from this
        config.local_attention = _WINDOW
    masks = RecordMasks.of(config, context)
    windowed = masks.chunk or any(masks.windows.values())
    model = narrow_copy(config, _WINDOW if windowed else sum(_LENGTHS) + _PADDING)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    return model.requires_grad_()


def _packing_problem(stock: Any) -> str | None:
    """Compares each record's scores and their gradients, in a row and alone."""
    packed = copy.deepcopy(stock)
    read_rows(packed)
    tokens = torch.arange(sum(_LENGTHS) + _PADDING)[None] + 10
    positions = torch.cat([*map(torch.arange, _LENGTHS), torch.zeros(_PADDING, dtype=torch.long)])[None]
    in_row = packed(input_ids=tokens, position_ids=positions).logits[0, torch.tensor(_LENGTHS).cumsum(0) - 1]
    alone = torch.cat([stock(input_ids=part).logits for part in tokens[:, :-_PADDING].split(list(_LENGTHS), 1)])
    if not (in_row - alone).abs().max() <= 1e-4 * alone.abs().max():
        return "a record's scores depend on what else is in the row"
    found, wanted = _gradients(packed, in_row), _gradients(stock, alone)
    noise = 1e-6 * max(float(gradient.norm()) for gradient in wanted.values())
    for name, gradient in wanted.items():
        if not (found[name] - gradient).norm() <= 1e-2 * gradient.norm() + noise:
            return f"the gradient of {name} depends on where in the row a record lies"
    return None


def _gradients(model: Any, logits: Tensor) -> dict[str, Tensor]:
    weights = dict(model.named_parameters())
    total = logits.log_softmax(1)[:, 0].sum()
    return dict(zip(weights, torch.autograd.grad(total, list(weights.values()), materialize_grads=True)))
