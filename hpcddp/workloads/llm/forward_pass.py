"""How a batch of `llm` goes through the model, and the choice of the fastest way that is known to be exact."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from hpcddp.backends.attention_trial import Demand, choose_kernel
from hpcddp.compat import Dropout, backward_hooks, forward_hooks
from hpcddp.data.token_rows import IGNORED, tokens_of
from hpcddp.engine.router_loss import with_weights
from hpcddp.launch.logs import log
from hpcddp.parallel.forward_pass import ForwardPass
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.tensor.styles import HEAD
from hpcddp.parallel.tensor.vocabulary import Vocabulary
from hpcddp.runs.result import Kernels
from hpcddp.workloads.llm.apart import keep_records_apart
from hpcddp.workloads.llm.attention import AS_ONE_ROW, BY_RECORD, RecordLengths, RecordMasks, use_attention
from hpcddp.workloads.llm.batches import holds_records, join_records, short_row, trim_rows, with_padding_as_record
from hpcddp.workloads.llm.heads import scores_text
from hpcddp.workloads.llm.kernels import KernelUse, NoKernel, attention_calls, install_masks
from hpcddp.workloads.llm.loss import ChunkedLoss, Shaping
from hpcddp.workloads.llm.objective import (
    BodyAndObjective,
    Head,
    Objective,
    Predictions,
    Targets,
    Terms,
    numbered,
)
from hpcddp.workloads.llm.pooling import reads_rows
from hpcddp.workloads.llm.recurrent import KEYWORD, RecordRows, recurrent_layers
from hpcddp.workloads.llm.shared_prompts import share_prompts
from hpcddp.workloads.llm.stock import body_of, output_layer
from hpcddp.workloads.llm.trial import LONGEST_OPTIONAL_MASK, Trial, class_name

_BRIEF_TOKENS, _BRIEF_CHUNKS = 256, 3  # of the batch that the reference check repeats on a CPU


@dataclass(frozen=True)
class Batching:
    """What may be done to a batch on its way to the model."""

    masks: RecordMasks
    own_masks: bool = False  # a mask in a batch is `llm`'s, and says no more than the positions do
    packed: bool = False  # its rows have little padding
    kernel: KernelUse | None = None  # that keeps its records apart
    joins: bool = False  # its records become one row without padding
    shares: bool = False  # they are pairs, and each one's prompt is then computed once
    trims: bool = False  # or else its rows lose the padding that all of them have
    selects: bool = False  # only trained positions reach the output layer
    recurrent: bool = False  # some layers take each record in a row of its own
    multiple: int = 1  # of tokens, that a row must have
    chunks: int | None = None  # of the loss, unless the sizes are to decide


class StockPass(ForwardPass):
    """Calls the stock model with masks, and leaves its whole output to `loss(output, target)`."""

    compiles_blocks = True

    def __init__(self, root: nn.Module, to_device: Callable[[Any], Any], masks: RecordMasks) -> None:
        super().__init__(root, to_device)
        self._masks = masks

    def arguments(self, inputs: Any, target: Any = None) -> Any:
        on_device = self._to_device(inputs)
        return self._masks.added_to(on_device) if holds_records(inputs) else on_device


class ObjectivePass(ForwardPass):
    """Calls the model's body, and gives its hidden states and the targets to the objective."""

    gives_loss = compiles_blocks = True

    def __init__(self, family: Any, objective: Objective, to_device: Callable[[Any], Any], batching: Batching) -> None:
        super().__init__(BodyAndObjective(body_of(family), objective), to_device)
        self.objective, self.batching, self._scores = objective, batching, scores_text(family.config)
        self.lengths_vary = batching.joins or batching.trims

    def arguments(self, inputs: Any, target: Any = None) -> tuple[Any, Targets | None]:
        batching, lengths, target = self.batching, None, numbered(target)
        if batching.own_masks:
            inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
        inputs = with_weights(inputs, target) if self.amendment else inputs
        records = holds_records(inputs)
        if records and target is not None and batching.joins:
            inputs, target, lengths = join_records(inputs, target, batching.multiple)
        elif records and target is not None and batching.trims:
            inputs, target = trim_rows(inputs, target, batching.multiple)
        if lengths is not None and batching.shares:
            short, short_target, shared = share_prompts(inputs, target, lengths.lengths, batching.multiple)
            moved, targets, shared = self._to_device((short, self._targets(short_target), shared))
            return shared.added_to(self._keywords(moved, inputs, target, lengths)), targets
        moved, targets = self._to_device((inputs, None if target is None else self._targets(target)))
        return self._keywords(moved, inputs, target, lengths) if records else moved, targets

    def _keywords(self, moved: Any, inputs: Any, target: Any, lengths: RecordLengths | None) -> dict[str, Any]:
        """Adds what keeps the records apart to the inputs on the device. The other arguments are on the host."""
        use, masks = self.batching.kernel, self.batching.masks
        if self.batching.recurrent and "position_ids" in inputs:
            moved = {**moved, KEYWORD: self._to_device(RecordRows.of(with_padding_as_record(inputs, target)))}
        if use is None:
            return (lengths or masks).added_to(moved)
        if inputs["input_ids"].shape[1] % use.kernel.multiple:  # rows that stay rows, of a length that it cannot take
            return masks.added_to(moved)
        return use.added_to(moved, with_padding_as_record(inputs, target), self._to_device)

    def _targets(self, target: Any) -> Targets:
        places = (tokens_of(target).flatten() != IGNORED).nonzero().flatten() if self.batching.selects else None
        named = target if isinstance(target, Mapping) else {"tokens": target}
        flat = {name: each.flatten() if places is None else each.flatten()[places] for name, each in named.items()}
        bare = named is target and len(named) == 1
        return Targets(places=places, chunks=self.batching.chunks, bare=bare, **flat)

    def plain(self, model: nn.Module) -> ForwardPass:
        family, own = keep_records_apart(family_of(model)), self.objective
        if self.batching.kernel is not None:
            install_masks(family)
        elif self.batching.joins:
            use_attention(family, AS_ONE_ROW)
        objective = Objective(output_layer(family), Head(own.head.shaping), own.terms)
        return ObjectivePass(family, objective, lambda batch: batch, self.batching)

    def stand_ins(self) -> dict[nn.Module, nn.Module]:
        return {self.objective.layer: self.objective}

    @contextmanager
    def brief(self, inputs: Any, target: Any) -> Iterator[tuple[Any, Any]]:
        """A short row, as whole logits would be large. Its loss still takes several chunks."""
        usual = self.batching
        self.batching = replace(usual, chunks=_BRIEF_CHUNKS)
        try:
            ours = usual.own_masks or holds_records(inputs)
            length = _BRIEF_TOKENS + -_BRIEF_TOKENS % usual.multiple
            yield short_row(inputs, target, length, self._scores) if ours else (inputs, target)
        finally:
            self.batching = usual


def family_of(model: Any) -> Any:
    """The transformers model itself, from inside peft's wrapper if there is one."""
    return model.get_base_model() if callable(getattr(type(model), "get_base_model", None)) else model


def stock_pass(model: ParallelModel, masks: RecordMasks, reason: str) -> ForwardPass:
    """The plain path, for this reason, which is logged."""
    log.info(f"the model runs as it is, with masks and whole logits, since {reason}")
    chosen = StockPass(model.module, model.backend.to_device, masks)
    unused = {kernel.name: reason for kernel in model.backend.attention_kernels()}
    chosen.kernels = Kernels("masked", "whole_logits", unused)
    return chosen


def choose_pass(
    model: ParallelModel,
    trial: Trial,
    terms: Callable[[Predictions], Terms],
    batching: Batching,
    context: int,
    attention: str | None,
) -> ForwardPass:
    """Spares the model what work its family's trial allows on this device, and logs what it cannot, and why.

    `attention` is the option's value. Every rank must call it.
    """
    backend, family = model.backend, family_of(model.module)
    if reason := _why_stock(model, trial):
        return stock_pass(model, batching.masks, reason)
    layer, shaping, scores = output_layer(family), Shaping(*trial.shaping), scores_text(family.config)
    vocabulary = None if scores else _vocabulary(model, layer)
    compiler = model.compiler if model.config.compile else None
    loss = None if vocabulary is None else ChunkedLoss(vocabulary, shaping, model.precision, compiler)
    if loss is None and _has_dropout(layer):
        return stock_pass(model, batching.masks, "its output layer has dropout, which draws by the shape")
    changes, multiple = _why_same_shapes(model, trial), model.mesh.tensor if model.config.sequence_parallel else 1
    twice = changes or trial.why_not_shared
    pairs, batching = batching.shares, replace(batching, shares=batching.shares and not twice)
    # Joining packed rows saves little, and a compiled block is best served by one shape.
    fixed = bool(changes) or (model.config.compile and batching.packed and not batching.shares)
    use, unused = _choose_kernel(model, trial, context, attention, fixed)
    masked = None if use else changes or _why_masks(model, trial, context)
    if use:
        use = replace(use, chunk=batching.masks.chunk)
        use.install(family)
        batching = replace(batching, kernel=use, joins=not fixed, multiple=math.lcm(multiple, use.kernel.multiple))
    else:
        trims = changes in (None, trial.problem)  # whatever its layers carry along a row, they carry nothing back
        batching = replace(batching, joins=not masked, trims=trims, multiple=multiple)
        if not masked:
            use_attention(family, BY_RECORD)
    recurrent = backend.any_shape and not trial.problem and bool(recurrent_layers(body_of(family)))
    batching = replace(batching, selects=backend.any_shape, recurrent=recurrent)
    objective = Objective(layer, Head(shaping, loss, None if scores else backend.recompute), terms)
    chosen = ObjectivePass(family, objective, backend.to_device, batching)
    # A GPU would wait for the Python that follows each operator, tensor ranks would repeat their collectives, an
    # adapter's products are more than its frozen layer keeps, and a compiler makes this choice itself.
    pays = backend.on_host and model.mesh.tensor == 1 and family is model.module and not (model.config.compile or use)
    chosen.lean_blocks = pays and not (masked or trial.why_not_lean)
    way = use.kernel.name if use else "masked" if masked else "by_record"
    chosen.kernels = Kernels(way, "whole_logits" if scores else "chunked" if loss else "chunked_calls", unused)
    parts = [f"masked attention, since {masked}" if masked else f"attention by {way if use else 'record'}"]
    parts += [f"no {name}, since {reason}" for name, reason in unused.items()]
    parts += ["the recurrent layers by record"] * recurrent
    if pairs and batching.joins:
        parts.append(f"each prompt twice, since {twice}" if twice else "each prompt once")
    if not scores:
        parts.append("the loss in chunks" + ("" if loss else f", each by a call of its {class_name(layer)}"))
    if pays and not (masked or model.config.activation_checkpointing):
        parts.append(f"no lean blocks, since {trial.why_not_lean}" if trial.why_not_lean else "lean blocks")
    log.info(f"the model runs with {'; '.join(parts)}")
    return chosen


def _choose_kernel(
    model: ParallelModel, trial: Trial, context: int, attention: str | None, fixed: bool
) -> tuple[KernelUse | None, dict[str, str]]:
    """The backend's best attention kernel that is right for this model, and why not those that it prefers."""
    names, family = [kernel.name for kernel in model.backend.attention_kernels()], family_of(model.module)
    if not names:
        return None, {}
    reason = f"--attention is {attention}" if attention else _why_untried(model, trial) or trial.why_no_kernel
    try:
        calls = [] if reason else attention_calls(family.config, context)
    except NoKernel as error:
        reason = error.reason
    except Exception as error:  # the meta device serves most families, and none promises it
        first_line = str(error).strip().partition("\n")[0]
        reason = f"the shapes of the model's heads were not found ({type(error).__name__}: {first_line})"
    if reason or not calls:
        return None, dict.fromkeys(names, reason or "the model has attention of its own")
    parts, precision = model.mesh.tensor, model.precision
    calls = [
        call if call.heads % parts else call._replace(heads=call.heads // parts, key_heads=-(-call.key_heads // parts))
        for call in calls
    ]
    dtype = precision.compute if precision.mixed else family.get_input_embeddings().weight.dtype
    kernel, unused = choose_kernel(model.backend, Demand(calls, dtype, context if fixed else None))
    windows = tuple(dict.fromkeys(call.scoring.window for call in calls))
    return KernelUse(kernel, windows, dtype, context) if kernel else None, unused


def _why_stock(model: ParallelModel, trial: Trial) -> str | None:
    """Why the objective cannot take the output layer's place, if it cannot."""
    module, family = model.module, family_of(model.module)
    if model.config.strategy == "fsdp" and not model.backend.has_dtensor:
        return "fsdp on XLA replaces the output layer's weight"
    if trial.why_no_objective:
        return trial.why_no_objective
    if class_name(family) != trial.model_class:
        return f"it is a {type(family).__name__}, and no such model was tried"
    adapters = getattr(module, "peft_config", {}) if family is not module else {}
    if any(each.is_prompt_learning or getattr(each, "alora_invocation_tokens", None) for each in adapters.values()):
        return "its adapter changes the inputs"
    called = {*body_of(family).modules(), *output_layer(family).modules()}
    for path, outer in module.named_modules():
        if outer not in called and (_has_own_code(outer) or any(True for _ in outer.parameters(recurse=False))):
            return f"{path or 'the model'} has weights, hooks or code beside the body and the output layer"
    return None


def _why_same_shapes(model: ParallelModel, trial: Trial) -> str | None:
    """Why a batch must keep its shape and its padding, if it must."""
    if not model.backend.any_shape:
        return "this device compiles a program for each shape"
    if trial.why_random or _has_dropout(model.module):
        return f"{trial.why_random or 'it has dropout'}, and must draw what it would in a plain loop"
    return _why_untried(model, trial)


def _why_untried(model: ParallelModel, trial: Trial) -> str | None:
    """Why it is not known that this model's records stay apart, if it is not."""
    kinds = {class_name(module) for module in body_of(family_of(model.module)).modules()}
    if foreign := sorted(kind for kind in kinds - {*trial.classes} if not kind.startswith(("torch.nn.", "peft."))):
        return f"it has a {foreign[0]}, which was not tried"
    return trial.problem


def _why_masks(model: ParallelModel, trial: Trial, context: int) -> str | None:
    if not model.backend.on_host and context < LONGEST_OPTIONAL_MASK:
        return f"below --context {LONGEST_OPTIONAL_MASK} a call for each record would cost a GPU more than it saves"
    return trial.why_not_by_record


def _vocabulary(model: ParallelModel, layer: nn.Module) -> Vocabulary | None:
    """How the output layer's rows are split; None unless its weight and bias say all that it computes."""
    style = model.tensor_styles.get(layer, "replicate")
    if class_name(layer) == "peft.utils.other.TrainableTokensWrapper":
        layer = layer.get_submodule("original_module")
    if type(layer) is not nn.Linear or style not in (HEAD, "replicate") or forward_hooks(layer):
        return None
    if any(backward_hooks(layer)) or (style != HEAD and _has_own_code(layer)):
        return None
    group = model.backend.group(model.mesh, *(["tensor"] if style == HEAD else []))
    return Vocabulary(layer.out_features, group, model.backend.device)


def _has_own_code(module: nn.Module) -> bool:
    """Whether a subclass's model() has given it hooks or another forward(), which must then be called."""
    replaced = "forward" in vars(module) and not reads_rows(module)
    return bool(forward_hooks(module) or any(backward_hooks(module)) or replaced)


def _has_dropout(model: nn.Module) -> bool:
    """Finds what a subclass or an adapter has added. The trial has shown whether the family itself draws numbers."""
    return any(isinstance(module, Dropout) and module.p > 0 for module in model.modules())
