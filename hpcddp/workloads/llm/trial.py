"""A trial of a model's family on a narrow copy: whether it keeps packed records apart, and what it can be spared."""

import itertools
import json
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from hpcddp.backends.attention import PlainAttention
from hpcddp.data.cache import cached
from hpcddp.data.token_rows import IGNORED, make_row
from hpcddp.errors import UsageError
from hpcddp.parallel.lean_blocks import make_lean
from hpcddp.workloads.llm.attention import BY_RECORD, RecordLengths, RecordMasks, attention_of, use_attention
from hpcddp.workloads.llm.kernels import KernelUse, NoKernel
from hpcddp.workloads.llm.loss import Shaping
from hpcddp.workloads.llm.narrow import NoCopy, narrow_copy
from hpcddp.workloads.llm.shared_prompts import share_prompts
from hpcddp.workloads.llm.stock import auto_class, body_of, quietly

# An unpacked row gets a mask only to spare the model a read on the host. In a longer one the mask costs more.
LONGEST_OPTIONAL_MASK = 4096
_RULES = 11  # raise it when the trial or the masks change, so that no cached verdict is used
_WINDOW = 4
_LENGTHS = (7, 10)
_ROW = 20
_TOLERANCE = 1e-4
_BY_LENGTH = ("factor", "mscale")  # LongRoPE has a short_ and a long_ value of each
_UNTRIED = "it was not tried"


class Trial(NamedTuple):
    """What a narrow copy of the model showed. Each reason is None where there is nothing against it."""

    problem: str | None  # why records cannot share a row
    sees_ahead: bool = False
    model_class: str = ""
    classes: Sequence[str] = ()  # of all its modules
    why_masks_in_samples: str | None = _UNTRIED  # why positions alone do not show the stock model its records
    why_random: str | None = _UNTRIED  # how it draws random numbers in training
    why_no_objective: str | None = _UNTRIED  # why its logits are more than a shaped linear function of its body
    shaping: tuple[float, float | None] = Shaping()
    why_no_kernel: str | None = _UNTRIED
    why_not_shared: str | None = _UNTRIED  # why a pair's prompt must be computed twice
    why_not_by_record: str | None = _UNTRIED
    why_not_lean: str | None = _UNTRIED


def class_name(module: nn.Module) -> str:
    """The full name by which a trial knows a module's class."""
    return f"{type(module).__module__}.{type(module).__qualname__}"


def try_family(config: Any, context: int, attention: str | None) -> Trial:
    """Tries a model of this configuration, unless the cache has the result."""
    import transformers

    def build(folder: Path) -> None:
        with torch.device("cpu"):  # a model that is built on the meta device may be the first to ask
            (folder / "trial.json").write_text(json.dumps(_trial(config, context)._asdict()))

    key = [config.to_json_string(use_diff=False), attention, context, transformers.__version__, torch.__version__]
    return Trial(**json.loads((cached("attention", [_RULES, *key], build) / "trial.json").read_text()))


def check_rows(config: Any, name: str, context: int, packed: bool, trial: Trial) -> None:
    """Refuses a model that sees later tokens, or whose results would depend on the rest of the row or of the batch."""
    if not trial.model_class and getattr(auto_class(config), "__name__", None) == "AutoModelForMultimodalLM":
        raise UsageError(
            f"{name} ({config.model_type}) is not known to work on text alone, since {trial.problem}; give "
            "--base-model a causal language model."
        )
    if trial.sees_ahead:
        raise UsageError(
            f"{name} attends to later tokens, so it would read the token that it is to predict; give --base-model a "
            "causal language model."
        )
    if context > (limit := _rope_limit(config) or context):
        raise UsageError(
            f"{name} changes its rotary frequencies for a whole batch once any row is longer than {limit:,} tokens, so "
            f"at --context {context} a record's loss would depend on the padding and on the other rows. Use --context "
            f"{limit} or less. To train a LongRoPE model for long texts alone, set short_factor to long_factor in a "
            "copy of its config.json."
        )
    if packed and trial.problem:
        raise UsageError(f"records cannot be packed for {name} ({config.model_type}): {trial.problem}; add --no-pack.")


def _trial(config: Any, context: int) -> Trial:
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), quietly():  # remarks would be about the copy
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        masks = RecordMasks.of(config, context)
        try:
            model = narrow_copy(config, _WINDOW if masks.chunk or any(masks.windows.values()) else _ROW)
        except NoCopy as error:
            return Trial(f"no small copy of it runs, to show that they stay apart ({error})")
        return _try_copy(model, _packing_problem(model))


def _try_copy(model: Any, problem: str | None) -> Trial:
    shapings: list[Shaping] = []

    def find() -> str | None:
        shapings.extend(fitting_shapings(model))
        return None if shapings else "its logits are more than its output layer's result, scaled or capped"

    # In this order, since the last two change the copy.
    return Trial(
        problem=problem,
        sees_ahead=_sees_ahead(model),
        model_class=class_name(model),
        classes=sorted(set(map(class_name, model.modules()))),
        why_masks_in_samples=problem or _reason(lambda: _try_positions_alone(model)),
        why_random=_reason(lambda: _try_training_mode(model)),
        why_no_objective=_reason(find),
        shaping=shapings[0] if shapings else Shaping(),
        why_no_kernel=problem or _reason(lambda: _try_kernel(model)),
        why_not_shared=problem or _reason(lambda: _try_shared_prompt(model)),
        why_not_by_record=problem or _reason(lambda: _try_by_record(model)),
        why_not_lean=problem or _reason(lambda: _try_lean(model)),
    )


def _reason(attempt: Callable[[], str | None]) -> str | None:
    """What an attempt has against a way of computing. Families fail in too many ways to foresee, so an error is one."""
    try:
        return attempt()
    except NoKernel as error:
        return error.reason
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"a small copy of it raises {type(error).__name__} that way ({first_line})"


def fitting_shapings(model: Any) -> list[Shaping]:
    """The shapings under which a small model's logits are its linear output layer's result on its body's output."""
    head, config, given = model.get_output_embeddings(), model.config.get_text_config(), []
    if type(head) is not nn.Linear:
        return []
    values = torch.linspace(-300, 300, 601).view(1, -1, 1)

    def substitute(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        given.append(args[0])
        return values.clone()

    with torch.enable_grad(), head.register_forward_hook(substitute):
        logits = model.requires_grad_()(**_alone()).logits
        hidden = body_of(model)(**_alone(), use_cache=False)[0]
    if len(given) != 1 or not torch.equal(given[0], hidden) or logits.requires_grad or logits.shape != values.shape:
        return []

    def settings(*names: str) -> list[float]:
        return [value for name in names if isinstance(value := getattr(config, name, None), int | float) and value]

    scales = [1.0, *settings("logit_scale", "lm_head_multiplier"), *(1 / each for each in settings("logits_scaling"))]
    caps = [None, *settings("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")]
    shapings = itertools.starmap(Shaping, itertools.product(scales, caps))
    return [shaping for shaping in shapings if torch.allclose(logits, shaping(values), rtol=1e-6, atol=1e-6)]


def _try_training_mode(model: Any) -> str | None:
    before = torch.get_rng_state()
    try:
        model.train()(**_alone())
    finally:
        model.eval()
    return None if torch.equal(before, torch.get_rng_state()) else "it draws random numbers"


@torch.no_grad()
def _try_positions_alone(model: Any) -> str | None:
    inputs = _packed(sum(_LENGTHS))
    same = _close(model(**inputs).logits, model(**_masked(model, inputs)).logits)
    return None if same else "it does not find the records by their positions"


class _FarAlong(TorchFunctionMode):
    """Makes a model that counts a row's tokens itself find them at the end of a very long row."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        return result + 10**6 if function is torch.arange and len(result) == sum(_LENGTHS) else result


def _plain_kernel(model: Any) -> KernelUse:
    chunk = RecordMasks.of(model.config, _ROW).chunk
    return KernelUse(PlainAttention(), (None, _WINDOW, _ROW), torch.float32, _ROW, chunk)


def _try_kernel(model: Any) -> str | None:
    """Whether a kernel that is right would be right for this family, which must tell it all that its masks say."""
    use, own = _plain_kernel(model), attention_of(model)
    inputs = _packed(sum(_LENGTHS))
    try:
        same = _as_under_masks(model, use.install, use.added_to(inputs, inputs["position_ids"], lambda one: one))
    finally:
        model.set_attn_implementation(own)
    return None if same else "a kernel would give other results than its masks do"


@torch.no_grad()
def _try_shared_prompt(model: Any) -> str | None:
    """It fails where a layer other than attention looks at earlier tokens, or counts them."""
    use, own = _plain_kernel(model), attention_of(model)
    whole, body = _packed(sum(_LENGTHS)), body_of(model)
    whole["input_ids"][0, _LENGTHS[0] : _LENGTHS[0] + 5] = whole["input_ids"][0, :5]
    expected = body(**_masked(model, whole), use_cache=False)[0]
    short, _, shared = share_prompts(whole, torch.full_like(whole["input_ids"], IGNORED), _LENGTHS, 1)
    try:
        use.install(model)
        found = body(**shared.added_to(use.added_to(short, whole["position_ids"], lambda one: one)), use_cache=False)[0]
    finally:
        model.set_attn_implementation(own)
    return None if _close(found, expected[:, shared.kept]) else "the rejected side would get other results"


def _try_by_record(model: Any) -> str | None:
    inputs = RecordLengths(_LENGTHS, strip=_WINDOW - 1).added_to(_packed(sum(_LENGTHS)))
    same = _as_under_masks(model, partial(use_attention, name=BY_RECORD), inputs)
    return None if same else "a call for each record gives other results than its masks do"


@torch.no_grad()
def _as_under_masks(model: Any, prepare: Callable[[Any], None], inputs: dict[str, Any]) -> bool:
    """Whether the model, once prepared, makes of these keywords what it made of both records with masks."""
    body = body_of(model)
    expected = body(**_masked(model, _packed(sum(_LENGTHS))), use_cache=False)[0]
    prepare(model)
    with _FarAlong():
        return _close(body(**inputs, use_cache=False)[0], expected)


def _try_lean(model: Any) -> str | None:
    """It fails in a family that changes a product in place."""
    inputs = _alone() | {"use_cache": False}
    expected = _gradients(model, inputs, slice(None))
    make_lean(model, least_elements=0)
    found = _gradients(model, inputs, slice(None))
    return None if all(map(torch.equal, found.values(), expected.values())) else "its gradients would change"


def _rope_limit(config: Any) -> int | None:
    """The length beyond which the rotary embedding follows the longest row of its batch, if there is one."""
    text = config.get_text_config()
    given = getattr(text, "rope_parameters", None) or {}
    limits = []
    for rope in [given, *(each for each in given.values() if isinstance(each, dict))]:  # one for each type of layer
        kind = rope.get("rope_type") or "default"
        if "dynamic" in kind:
            limits.append(text.max_position_embeddings)
        elif kind != "default" and any(rope.get(f"short_{key}") != rope.get(f"long_{key}") for key in _BY_LENGTH):
            limits.append(rope["original_max_position_embeddings"])
    return min(limits, default=None)


def _packing_problem(model: Any) -> str | None:
    inputs, span = _masked(model, _packed(_ROW)), slice(_LENGTHS[0], sum(_LENGTHS))
    try:
        logits, influence = _run(model, inputs, span)
    except Exception:
        return "it does not take an attention mask for each pair of tokens"
    if influence[: span.start].any():
        return "its layers carry information from one record to the next"
    if not _close(logits, _run(model, _alone(), slice(None))[0]):
        return "a record's result depends on where in the row it lies"
    # A table of relative positions gives the same logits anywhere in the row, but other rows of it are trained.
    packed, wanted = _gradients(model, inputs, span), _gradients(model, _alone(), slice(None))
    noise = 1e-6 * max(float(gradient.norm()) for gradient in wanted.values())
    for name, gradient in wanted.items():
        if not (packed[name] - gradient).norm() <= 1e-2 * gradient.norm() + noise:
            return f"the gradient of {name} depends on where in the row a record lies"
    return None


def _gradients(model: Any, inputs: dict[str, Any], span: slice) -> dict[str, Tensor]:
    """Each weight's gradient of a loss on the logits in `span`."""
    weights = dict(model.requires_grad_().named_parameters())
    with torch.enable_grad():
        total = model(**inputs).logits[0, span].log_softmax(-1)[:, 3].sum()
        return dict(zip(weights, torch.autograd.grad(total, list(weights.values()), materialize_grads=True)))


def _sees_ahead(model: Any) -> bool:
    return bool(_run(model, _alone(), slice(3))[1][3:].any())


def _records() -> list[np.ndarray]:
    return np.split(np.arange(sum(_LENGTHS)) + 10, [_LENGTHS[0]])


def _alone() -> dict[str, Any]:
    """The second record as a batch by itself."""
    return {"input_ids": torch.from_numpy(_records()[1])[None]}


def _packed(length: int) -> dict[str, Any]:
    """Both records as a batch of one row."""
    return dict(default_collate([make_row([(part, part > 0) for part in _records()], length)])[0])


def _masked(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    return RecordMasks.of(model.config, _ROW).added_to(inputs)


def _close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())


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
