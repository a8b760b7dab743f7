"""Saved weights as the start of a language model: a run or any export, with or without adapters on either side."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hpcddp.errors import UsageError, name_some
from hpcddp.launch.logs import log
from hpcddp.storage.weights import LazyTensor, SavedModel
from hpcddp.workloads.llm import adapters
from hpcddp.workloads.llm.adapters import is_adapter, plain_key
from hpcddp.workloads.llm.embeddings import token_layers, with_rows
from hpcddp.workloads.llm.file_names import FileNames, Tensors
from hpcddp.workloads.llm.heads import in_head
from hpcddp.workloads.llm.labelling import LlmLabels, labels_in
from hpcddp.workloads.llm.models import outline_of
from hpcddp.workloads.llm.published import published_outline, renamed
from hpcddp.workloads.llm.stock import in_towers

_MERGE = "or export it with --merge and give that folder as --base-model"


def describe_source(llm: LlmLabels, saved: SavedModel, fields: Mapping[str, Any], exact: bool) -> dict[str, Any]:
    """What `llm.hpcddp_source` is to hold. `fields` are those of the source's run, where they are known."""
    if saved.step is None:
        folder = saved.path if saved.path.is_dir() else saved.path.parent
        adapter = any(map(is_adapter, saved.tensors)) and _read_json(folder / "adapter_config.json")
        lora = adapters.settings_in(adapter) if adapter else None
        added = {each["content"]: each["id"] for each in _read_json(folder / "tokenizer.json").get("added_tokens", ())}
        ends = _read_json(folder / "generation_config.json").get("eos_token_id")
        stops = [ends] if isinstance(ends, int) else ends
        template_file, labels = folder / "chat_template.jinja", labels_in(folder)
        template = template_file.read_text("utf-8") if template_file.exists() else None
        if adapter and (base := adapter.get("base_model_name_or_path")) not in (None, llm.base_model) and not exact:
            log.warning(f"the adapter in {folder} was trained on {base}, and --base-model is {llm.base_model}.")
    else:
        record = saved.base_model.to_json() if saved.base_model else {}
        lora = adapters.settings_of_run(record, fields)
        added, stops = record.get("added_tokens", {}), record.get("stop_tokens")
        labels = (record.get("scorer") or {}).get("labels")
        template, template_file = record.get("chat_template"), fields.get("chat_template") or Path("FILE")
    if lora is None and llm.lora_rank and any(map(is_adapter, saved.tensors)):
        lora = adapters.settings_of_run(None, vars(llm))
        log.warning(f"{saved.path} does not record its --lora-alpha and --lora-targets; they must be this run's.")
    if not exact:
        _check_tokens(llm, saved.path, added)
        if template is not None and llm.chat_template is None and template != llm.tokenizer.chat_template:
            raise UsageError(
                f"{saved.path} was tuned with another chat template than that of {llm.base_model}; add "
                f"--chat-template {template_file}, or name the template that you want in its place."
            )
        if llm.lora_rank and not lora:
            log.info(f"this run can be exported only with --merge, since its frozen weights are those of {saved.path}")
        if lora and llm.lora_rank not in (None, lora["r"]):
            raise UsageError(
                f"the adapters in {saved.path} are of rank {lora['r']}, and --lora-rank is {llm.lora_rank}; give "
                f"--lora-rank {lora['r']}, {_MERGE}."
            )
        if lora and llm.lora_rank and (llm.lora_alpha or 2 * llm.lora_rank) != lora["lora_alpha"]:
            log.info(f"{saved.path} has --lora-alpha {lora['lora_alpha']:g}; its adapters are scaled to act the same")
    found = {"lora": lora, "lora_targets": fields.get("lora_targets"), "stop_tokens": stops or [], "exact": exact}
    return found | {"labels": labels, "towers": saved.step is not None and bool(in_towers(llm.config, saved.tensors))}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"cannot read {path} ({error}); copy it again.") from None


def _check_tokens(llm: LlmLabels, source: Path, added: dict[str, int]) -> None:
    if not added or not llm.repository.tokenizer_files():
        return
    own = llm.tokenizer.get_vocab()
    if any(own.get(text) != token for text, token in added.items()):
        size = len(llm.repository.tokenizer())
        new = ",".join(text for text in sorted(added, key=added.__getitem__) if added[text] >= size)
        fix = f"begin --add-tokens with '{new}'" if new else "give --base-model the model that it was trained from"
        raise UsageError(f"{source} has special tokens that this run's tokenizer lacks or numbers otherwise; {fix}.")


def fit_source(llm: LlmLabels, model: Any, keys: Collection[str], saved: SavedModel) -> tuple[Tensors, set[str]]:
    """The saved tensors under the model's `keys`, and those keys that rightly keep their initial values."""
    from transformers import PreTrainedModel

    has_adapters = hasattr(model, "peft_config")
    if not isinstance(model.get_base_model() if has_adapters else model, PreTrainedModel):
        return saved.tensors, set()  # a subclass's own
    outline = outline_of(llm.model_config, llm.vocabulary_size)
    weights, trained, extra = _plain_parts(llm, outline, saved)
    head, new = in_head(outline, weights), set[str]()
    only_adapters = weights.keys() == head.keys()
    if llm.gives_scores and not head:  # a language model's output layer makes way for a head of this run's
        new = {key for key in keys if in_head(outline, {plain_key(key): None})}
        weights, trained = _in_body(outline, weights), _in_body(outline, trained)
    if only_adapters:
        stored = FileNames(outline, llm.repository.tensors()).in_model()
        weights = {key: stored[key] for key in stored.keys() - in_head(outline, stored)} | head
    weights, tied = _fit_tables(outline, weights), _tied_tables(outline)
    source = None
    if trained:
        source, trained = _adapters_of(llm, outline, trained, saved.path)
    if not has_adapters:
        weights = adapters.merged(source, weights, trained) if source else weights
        _check_tie([weights[key] for key in tied if key in weights], saved.path)
        return weights | extra, new
    _check_tie([weights[key] for key in tied if key in weights], saved.path)
    frozen = {plain_key(key): key for key in keys if not is_adapter(key)}
    tensors = {frozen.get(key, key): tensor for key, tensor in (head if only_adapters else weights).items()}
    if source:
        tensors |= _same_adapters(source, model, trained, saved.path)
        weights = adapters.with_trained_rows(source, weights, trained)
    for table, (key, tokens) in adapters.row_layers(model).items():
        if table in weights:
            shape = len(tokens), weights[table].shape[1]
            tensors[key] = LazyTensor(shape, weights[table].dtype, partial(_rows, weights[table], tokens))
    return tensors | extra, new | {key for key in keys if only_adapters or is_adapter(key)}


def _in_body(outline: Any, tensors: Tensors) -> Tensors:
    prefix = f"{outline.base_model_prefix}."
    return {key: tensor for key, tensor in tensors.items() if key.removeprefix(adapters.PREFIX).startswith(prefix)}


def _plain_parts(llm: LlmLabels, outline: Any, saved: SavedModel) -> tuple[Tensors, Tensors, Tensors]:
    """The weights by their plain keys, the adapters, and what belongs to neither."""
    towers = set(in_towers(llm.config, saved.tensors))  # no text has changed them
    text = {key: tensor for key, tensor in saved.tensors.items() if key not in towers}
    trained = {key: tensor for key, tensor in text.items() if is_adapter(key)}
    others = {plain_key(key): tensor for key, tensor in text.items() if key not in trained}
    if saved.step is not None:
        return others, trained, {}
    names = FileNames(outline, others)
    in_base = llm.repository.tensors() if names.unused and not llm.from_scratch else {}
    return names.in_model(), trained, {key: tensor for key, tensor in names.unused.items() if key not in in_base}


def _fit_tables(outline: Any, weights: Tensors) -> Tensors:
    """With rows for this run's further tokens, and under both keys of a tied table."""
    state, weights, grown = outline.state_dict(keep_vars=True), dict(weights), {}
    keys = [key for key in state if key.rpartition(".")[0] in token_layers(outline)]
    for key in keys:
        found = next((weights[each] for each in (key, *keys) if each in weights and state[each] is state[key]), None)
        if found is None:
            continue
        size = len(state[key])
        if found.shape[0] < size and found not in grown:
            grown[found] = LazyTensor((size, *found.shape[1:]), torch.float32, partial(_grown, found, size))
        weights[key] = grown.get(found, found)
    return weights


def _tied_tables(outline: Any) -> list[str]:
    keys = [f"{path}.weight" for path in token_layers(outline)]
    return keys if len({outline.get_parameter(key) for key in keys}) == 1 else []


def _check_tie(tables: list[LazyTensor], source: Path) -> None:
    if len(set(tables)) > 1 and not torch.equal(*(table.read().float() for table in tables)):
        raise UsageError(
            f"{source} has an output layer of its own, which --base-model ties to the embedding; give it as "
            "--base-model in place of --init-from, after `export --merge` if it has adapters."
        )


def _adapters_of(llm: LlmLabels, outline: Any, stored: Tensors, source: Path) -> tuple[Any, Tensors]:
    """The source's peft model on the meta device, and its tensors under that model's keys."""
    settings = llm.hpcddp_source.get("lora")
    if settings is None:
        raise UsageError(f"{source} has adapters, and no record of their scale; give --init-from their whole folder.")
    if llm.gives_scores:  # the source may have trained rows of an output layer too
        settings = settings | adapters.row_settings(outline, adapters.trained_tokens(settings))
    paths = published_outline(llm.model_config, outline)[1]
    with torch.device("meta"):
        adapted = adapters.add_lora(outline, settings)
    state = {key: tensor for key, tensor in adapted.state_dict(keep_vars=True).items() if is_adapter(key)}
    found, unused = {}, set(stored)
    for key, wanted in state.items():
        in_file = key.replace(".default", "")
        names = [name for name in (key, in_file, renamed(in_file, paths)) if name in stored]
        unused.difference_update(names)
        if names and stored[names[0]].shape == wanted.shape:
            found[wanted] = stored[names[0]]
    if wrong := [key for key, wanted in state.items() if wanted not in found] or sorted(unused):
        raise UsageError(
            f"the adapters in {source} are not plain LoRA for {llm.base_model}, in {name_some(wrong, 2)}; give "
            "--base-model the model that they were trained on, or merge them with peft first."
        )
    return adapted, {key: found[wanted] for key, wanted in state.items()}


def _same_adapters(source: Any, model: Any, trained: Tensors, path: Path) -> Tensors:
    """The source's adapters in the model's places, scaled so that they make the same update."""
    own, tensors = adapters.lora_layers(model), {}
    for weight, (before, layer) in adapters.lora_layers(source).items():
        if weight not in own or own[weight][1].r != layer.r:
            raise UsageError(
                f"{path} has an adapter on {weight} that this run has no place for; drop --lora-targets to take "
                f"those of the source, {_MERGE}."
            )
        now, factor = own[weight][0], layer.scaling["default"] / own[weight][1].scaling["default"]
        for name, _ in layer.named_parameters():
            if name.startswith("lora_"):
                tensor = trained[f"{before}.{name}"]
                if "_B." in name:
                    tensor = replace(tensor, read=partial(_scaled, tensor, factor), read_block=None)
                tensors[f"{now}.{name}"] = tensor
    return tensors


def _grown(table: LazyTensor, size: int) -> Tensor:
    return with_rows(table.read().float(), size)


def _rows(table: LazyTensor, tokens: list[int]) -> Tensor:
    return table.read()[tokens]


def _scaled(tensor: LazyTensor, factor: float) -> Tensor:
    return tensor.read().float() * factor
