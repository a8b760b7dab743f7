"""Whether a family of models keeps packed records apart, tried on a narrow copy of the model."""

import copy
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from hpcddp.data.cache import cached
from hpcddp.data.packing import RecordMasks, make_row
from hpcddp.errors import UsageError

# An unpacked row gets a mask only to spare the model a read on the host. In a longer one the mask costs more.
LONGEST_OPTIONAL_MASK = 4096
_RULES = 1  # raise it when the trial or the masks change, so that no cached verdict is used
_WINDOW = 4
_LENGTHS = (7, 10)
_ROW = 20
_VOCABULARY = 64
_MOST_PARAMETERS = 200_000_000
_TOLERANCE = 1e-4
_HEADS = ("num_attention_heads", "num_key_value_heads")
_INNER_SIZES = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "dff", "intermediate_size_mlp", "_rank")


def choose_masks(config: Any, name: str, context: int, packed: bool, attention: str | None) -> RecordMasks | None:
    """The masks for each row, or None to leave masking to the model.

    Refuses a model that sees later tokens or, if `packed`, whose results would depend on the packing.
    """
    import transformers

    def build(folder: Path) -> None:
        (folder / "trial.json").write_text(json.dumps(_trial(config, context)))

    key = [config.to_json_string(use_diff=False), attention, context, transformers.__version__, torch.__version__]
    trial = json.loads((cached("attention", [_RULES, *key], build) / "trial.json").read_text())
    if trial["sees_ahead"]:
        raise UsageError(
            f"{name} attends to later tokens, so it would read the token that it is to predict; give --base-model a "
            "causal language model."
        )
    if packed and trial["problem"]:
        raise UsageError(
            f"records cannot be packed for {name} ({config.model_type}): {trial['problem']}; add --no-pack."
        )
    if packed or (not trial["problem"] and context <= LONGEST_OPTIONAL_MASK):
        return _record_masks(config, context)
    return None


def _record_masks(config: Any, context: int) -> RecordMasks:
    """The masks for a model's types of layer. A window as long as the row limits nothing."""
    text = config.get_text_config()
    window = getattr(text, "sliding_window", None)
    if not window or window >= context:
        window = None
    types = getattr(text, "layer_types", None) or ["sliding_attention"]
    return RecordMasks({name: window if name == "sliding_attention" else None for name in sorted(set(types))})


def _trial(config: Any, context: int) -> dict[str, Any]:
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its remarks would be about the copy
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            try:
                model = _narrow_copy(config, context)
            except _NoCopy as error:
                return {
                    "sees_ahead": False,
                    "problem": f"no small copy of it runs, to show that they stay apart ({error})",
                }
            problem = _length_problem(config, context) or _packing_problem(model)
            return {"sees_ahead": _sees_ahead(model), "problem": problem}
    finally:
        transformers.logging.set_verbosity(verbosity)


def _length_problem(config: Any, context: int) -> str | None:
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    limits = [getattr(text, "attention_chunk_size", None)]
    if rope.get("rope_type") == "longrope":
        limits.append(rope.get("original_max_position_embeddings"))
    limit = min(filter(None, limits), default=context)
    if context > limit:
        return f"beyond --context {limit}, its attention depends on what else is in the row"
    return None


def _packing_problem(model: Any) -> str | None:
    first, second = _records()
    masks = _record_masks(model.config, _ROW)
    inputs, _ = default_collate([make_row([(part, part > 0) for part in (first, second)], _ROW, masks)])
    span = slice(len(first), len(first) + len(second))
    try:
        logits, influence = _run(model, inputs, span)
    except Exception:
        return "it does not take an attention mask for each pair of tokens"
    if influence[: span.start].any():
        return "its layers carry information from one record to the next"
    alone, _ = _run(model, {"input_ids": torch.from_numpy(second)[None]}, slice(None))
    if not (logits - alone).abs().max() <= _TOLERANCE * alone.abs().max():
        return "a record's result depends on where in the row it lies"
    return None


def _sees_ahead(model: Any) -> bool:
    tokens = torch.from_numpy(_records()[1])[None]
    return bool(_run(model, {"input_ids": tokens}, slice(3))[1][3:].any())


def _records() -> list[np.ndarray]:
    return np.split(np.arange(sum(_LENGTHS)) + 10, [_LENGTHS[0]])


def _run(model: Any, inputs: dict[str, Any], span: slice) -> tuple[Tensor, Tensor]:
    """The logits in `span`, and whether each position has any effect on them, which a gradient shows exactly."""
    nudges: list[Tensor] = []

    def nudge(module: object, arguments: object, embedded: Tensor) -> Tensor:
        nudges.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + nudges[-1]

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(nudge):
        logits = model(**inputs).logits[0, span]
        (gradient,) = torch.autograd.grad(logits, nudges[0], torch.randn_like(logits))
    return logits.detach(), gradient.reshape(inputs["input_ids"].shape[1], -1).ne(0).any(dim=1)


class _NoCopy(Exception):
    pass


def _narrow_copy(config: Any, context: int) -> Any:
    """Every layer of the model, with random weights and as few of them as its family allows."""
    from transformers import AutoModelForCausalLM

    cause = "it is too large"
    for narrowness in ("heads and their size", "heads", "neither"):
        try:
            narrow = _narrowed(config, context, narrowness)
            with torch.device("meta"):
                outline = AutoModelForCausalLM.from_config(copy.deepcopy(narrow), trust_remote_code=False)
            if outline.num_parameters() > _MOST_PARAMETERS:
                continue
            model = AutoModelForCausalLM.from_config(narrow, dtype=torch.float32, trust_remote_code=False)
            _sees_ahead(model.eval().requires_grad_(False))
            return model
        except Exception as error:  # families tie their sizes together in too many ways to foresee
            cause = str(error).strip().partition("\n")[0]
    raise _NoCopy(cause)


def _narrowed(config: Any, context: int, narrowness: str) -> Any:
    text = copy.deepcopy(config.get_text_config())
    sizes = {name: 32 for name in vars(text) if name.endswith(_INNER_SIZES)}
    sizes |= {"vocab_size": _VOCABULARY, "vocab_size_per_layer_input": _VOCABULARY}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if any(_record_masks(config, context).windows.values()):
        sizes["sliding_window"] = _WINDOW
    else:
        sizes["sliding_window"] = _ROW
    if narrowness != "neither":
        head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        head = head if narrowness == "heads" else 16
        sizes |= dict.fromkeys(_HEADS, 2) | {"head_dim": head, "hidden_size": 2 * head, "rotary_dim": 8}
        if hasattr(text, "qk_rope_head_dim"):  # latent attention, where head_dim is only the rotary part
            del sizes["head_dim"]
    for name, size in sizes.items():
        current = getattr(text, name, None)
        derived = isinstance(getattr(type(text), name, None), property)
        if isinstance(current, int) and current and not derived:
            setattr(text, name, size)
    return text
