"""The model that the options describe: the stock one with float32 weights, with new tokens' rows and LoRA."""

import copy
import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from hpcddp.errors import UsageError, name_some
from hpcddp.parallel.loading.deferral import as_slices, repeatable_initialisation
from hpcddp.storage.quantized import can_widen, plain_weights, quantization_in
from hpcddp.storage.safetensors_header import files_at
from hpcddp.workloads.llm import adapters
from hpcddp.workloads.llm.apart import keep_records_apart
from hpcddp.workloads.llm.embeddings import grow_vocabulary, token_layers, untrained_rows, with_vocabulary
from hpcddp.workloads.llm.file_names import FileNames
from hpcddp.workloads.llm.heads import in_head
from hpcddp.workloads.llm.labelling import LlmLabels
from hpcddp.workloads.llm.lora_targets import also_matching, choose_targets
from hpcddp.workloads.llm.stock import auto_class, from_config, has_towers, quietly, without_towers


def model_to_train(llm: LlmLabels) -> nn.Module:
    """In training mode, which from_pretrained would leave off."""
    llm.check_objective()
    grows = llm.vocabulary_size > llm.config.get_text_config().vocab_size
    if grows:
        _check_growth(llm)
    if llm.from_scratch:
        with repeatable_initialisation():
            model = from_config(with_vocabulary(llm.model_config, llm.vocabulary_size), torch.float32, _has_towers(llm))
    else:
        model = _pretrained(llm)
        if grows:
            grow_vocabulary(model, llm.vocabulary_size)
    if llm.lora_rank is not None:
        model = adapters.add_lora(model, _lora_settings(llm, model, llm.lora_rank))
        config = model.peft_config["default"]
        config.base_model_name_or_path, config.revision = llm.base_model, llm.revision  # not this machine's copy
    trained: nn.Module = keep_records_apart(model).train()
    return trained


def outline_of(config: Any, vocabulary_size: int | None = None, towers: bool = False) -> Any:
    """The stock model on the meta device, which has its names and shapes."""
    size = vocabulary_size or config.get_text_config().vocab_size
    with torch.device("meta"):
        return from_config(with_vocabulary(config, size), torch.float32, towers)


def scoring_class(config: Any) -> str | None:
    """The class that the configuration names, if that gives scores or labels in place of tokens."""
    names = config.architectures or ()
    return next((name for name in names if re.search("Classif|Reward|QuestionAnswering|MultipleChoice", name)), None)


def reads_records(llm: LlmLabels) -> bool:
    """False for a subclass that prepares samples of its own, whose --data may be anything."""
    own = {name for kind in type(llm).__mro__ if not kind.__module__.startswith("hpcddp.") for name in vars(kind)}
    return not ("prepare" in own and own & {"dataset", "stream"})


def _has_towers(llm: LlmLabels) -> bool:
    """A run that is resumed or evaluated keeps the towers if its files hold them."""
    if llm.hpcddp_source.get("exact"):
        return bool(llm.hpcddp_source.get("towers"))
    return bool(llm.hpcddp_resumed and not (llm.hpcddp_resumed.get("base_model") or {}).get("text_only"))


def _pretrained(llm: LlmLabels) -> Any:
    import transformers

    transformers.utils.logging.disable_progress_bar()  # or every rank would draw one
    new_run = not (llm.hpcddp_resumed or llm.hpcddp_source.get("exact"))  # any other has all its weights
    fix = "give --base-model the causal language model that it was made from"
    if new_run and not llm.gives_scores and (name := scoring_class(llm.config)):
        raise UsageError(
            f"{llm.base_model} is a {name}, which scores text and has no head that writes it; {fix}, or "
            "use --objective classify or reward."
        )
    # It would report each tensor of a tower, of the base model's head and of a new one, on every rank.
    with quietly() if has_towers(llm.config) or llm.gives_scores else nullcontext():
        model, report = _loader(llm)(
            ignore_mismatched_sizes=llm.gives_scores,  # a head for other labels is made anew
            use_safetensors=True,
            use_kernels=False,  # or transformers swaps layers for kernels that it downloads from the Hub and runs
            output_loading_info=True,
            dtype=torch.float32,
            trust_remote_code=False,
        )
    if not _has_towers(llm):
        without_towers(model)
    random = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    random -= in_head(model, model.state_dict()).keys()
    if new_run and (missing := [name for name, _ in model.named_parameters() if name in random]):
        other = (
            "Give --base-model a whole model"
            if llm.gives_scores
            else f"If it is a reward model, a classifier or an encoder, {fix}"
        )
        raise UsageError(
            f"the files of {llm.base_model} lack {name_some(missing, 3)}, which a {type(model).__name__} needs and "
            f"which would be random. {other}."
        )
    return model


def _loader(llm: LlmLabels) -> Callable[..., Any]:
    """`from_pretrained` with its weights and its configuration. Weights in fp8 or mxfp4 reach it widened."""
    folder = llm.repository.weights_folder()
    if not (quantization := quantization_in(folder)):
        return partial(auto_class(llm.model_config).from_pretrained, folder, config=copy.deepcopy(llm.model_config))
    if not can_widen(quantization):
        raise UsageError(
            f"{llm.base_model} is quantized by {quantization.get('quant_method', 'an unknown method')}, and only fp8 "
            "and mxfp4 can be widened for training; give --base-model the original."
        )
    outline, weights = outline_of(llm.model_config), as_slices(plain_weights(files_at(folder)))
    return partial(type(outline).from_pretrained, None, config=outline.config, state_dict=weights)


def _check_growth(llm: LlmLabels) -> None:
    """Refuse a family whose tokens have rows anywhere but in the input embedding and the output layer."""
    model, grown = outline_of(llm.model_config), outline_of(llm.model_config, llm.vocabulary_size)
    with torch.device("meta"):
        grow_vocabulary(model, llm.vocabulary_size)
    shapes = {key: tensor.shape for key, tensor in grown.state_dict().items()}
    others = [key for key, tensor in model.state_dict().items() if tensor.shape != shapes[key]]
    others += [key for key in shapes if "embed_tokens_per_layer" in key]
    if others:
        raise UsageError(
            f"--add-tokens cannot add rows to {name_some(others, 2)} of {llm.base_model}; give it tokens that the "
            "tokenizer has in reserve, or drop it."
        )


def _lora_settings(llm: LlmLabels, model: Any, rank: int) -> adapters.Settings:
    """A run that is resumed or evaluated keeps its adapters' places, and a warm start takes over its source's."""
    scale = {"r": rank, "lora_alpha": llm.lora_alpha or 2 * rank}
    earlier, exact = llm.hpcddp_source.get("lora") or {}, llm.hpcddp_source.get("exact")
    if llm.hpcddp_resumed and not exact:
        manifest, exact = llm.hpcddp_resumed, True
        earlier = adapters.settings_of_run(manifest.get("base_model"), manifest["extra"]["train"]["fields"]) or {}
    places = {key: earlier[key] for key in adapters.TARGETS if key in earlier}
    if earlier and exact:
        return places | scale
    if not earlier or llm.lora_targets not in (None, llm.hpcddp_source.get("lora_targets")):
        places = choose_targets(model, llm.lora_targets)
    # Rows past the base model's own are in none of its files, so the adapter must have them all.
    needed = {*llm.new_tokens, *range(llm.config.get_text_config().vocab_size, llm.vocabulary_size)}
    needed.update(adapters.trained_tokens(earlier))
    names = places.get("target_modules")
    adapted = also_matching(model, names, ()) if isinstance(names, list) else None
    if both := set(token_layers(model)).intersection(adapted or ()):
        if needed:
            raise UsageError(f"{min(both)} cannot have both an adapter and trained rows; drop it from --lora-targets.")
        return places | scale  # that adapter can move any row
    return places | scale | adapters.row_settings(model, sorted(needed | _untrained_targets(llm, model)))


def _untrained_targets(llm: LlmLabels, model: Any) -> set[int]:
    """The special tokens that the data trains, and that frozen embeddings could not tell from others."""
    if llm.from_scratch or not reads_records(llm):  # `plan` builds the model from scratch
        return set()
    tokens = [token for token in llm.special_targets if token < llm.config.get_text_config().vocab_size]
    if not tokens:
        return set()
    stored = FileNames(model, llm.repository.tensors()).in_model()
    tables = {stored[key] for path in token_layers(model) if (key := f"{path}.weight") in stored}
    return {token for table in tables for token in untrained_rows(table, tokens)}
