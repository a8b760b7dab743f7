"""A run of `Llm` as its base model's folder with the trained tensors. The model is built on the meta device only."""

import json
import math
from pathlib import Path
from typing import Any

import torch

from hpcddp.errors import UsageError, name_some
from hpcddp.export import lora
from hpcddp.export.base_files import copy_base, find_base, patching
from hpcddp.export.safetensors_file import cast, write_safetensors
from hpcddp.export.scorer import keep_config_beside_adapter, patch_scorer
from hpcddp.export.tokens import name_tokenizer_class, patch_tokens
from hpcddp.launch.logs import log
from hpcddp.storage.base_model import BaseModel
from hpcddp.storage.weights import SavedModel
from hpcddp.tensors.host import dtype_name
from hpcddp.workloads.llm import adapters
from hpcddp.workloads.llm.embeddings import token_layers
from hpcddp.workloads.llm.file_names import FileNames, Tensors
from hpcddp.workloads.llm.heads import Scorer, in_head
from hpcddp.workloads.llm.models import outline_of, scoring_class
from hpcddp.workloads.llm.published import published_outline
from hpcddp.workloads.llm.repository import Repository
from hpcddp.workloads.llm.stock import has_towers, in_towers

SHARD_BYTES = 5_000_000_000


class OtherModel(UsageError):
    """The run's tensors are not those of the base model as it is built here."""


def write_llm(
    saved: SavedModel, base: BaseModel, fields: dict[str, Any], folder: Path, merge: bool, dtype: torch.dtype
) -> str:
    """Fill the folder, and return what it holds. `OtherModel` is raised before anything is written."""
    source = find_base(base)
    config = Repository(str(source), None).config(fields.get("attention"))
    if scorer := Scorer(**base.scorer) if base.scorer else None:
        config = scorer.configure(config)
    size = max([config.get_text_config().vocab_size, *(token + 1 for token in base.added_tokens.values())])
    towers = bool(in_towers(config, saved.tensors))
    model, adapted = outline_of(config, size, towers), None
    if settings := adapters.settings_of_run({"lora": base.lora}, fields):
        with torch.device("meta"):
            adapted = adapters.add_lora(outline_of(config, size, towers), settings)
    tensors = _in_order_of(model if adapted is None else adapted, saved, base)
    trained = {key: tensor for key, tensor in tensors.items() if adapted is not None and adapters.is_adapter(key)}
    weights = {adapters.plain_key(key): tensor for key, tensor in tensors.items() if key not in trained}
    stored = {} if fields.get("from_scratch") else _stored_tensors(base, source, needed=adapted is not None)
    names = FileNames(model, stored)
    copy_base(base, source, folder)
    new_stops = patch_tokens(base, config, folder)
    if scorer:
        patch_scorer(scorer, model, folder)
    if adapted is not None and not merge:
        head = in_head(model, weights)
        lora.check_frozen(base, weights, {key: each for key, each in names.in_model().items() if key not in head})
        # An adapter names the commit that it was trained on, since a branch may move.
        named = adapted.peft_config["default"]
        named.base_model_name_or_path, named.revision = base.name if base.commit else str(source), base.commit
        lora.write_adapter(adapted, trained, head, published_outline(config, model), dtype, folder)
        name_tokenizer_class(folder)
        if scorer:
            keep_config_beside_adapter(folder)
        else:
            (folder / "config.json").unlink()  # with which the folder would pass for a whole model
        _warn_of_adapter(base, new_stops, adapters.trained_tokens(settings or {}))
        return f"a PEFT adapter for {base.name}"
    if adapted is not None:
        weights = adapters.merged(adapted, weights, trained)
    with patching(folder / "config.json") as content:
        if not stored and type(model.config) is not type(config):  # there are no weights for the rest
            text = content["text_config"] | {"model_type": model.config.model_type}
            content.clear()
            content.update(text)
        elif not stored and has_towers(config) and not towers:
            log.warning("the export has no weights for the model's towers, so loading it gives them random ones.")
        if not stored or scoring_class(config):
            content["architectures"] = [type(model).__name__]
        if size != config.get_text_config().vocab_size:
            content.get("text_config", content)["vocab_size"] = size
            content.update(dict.fromkeys(content.keys() & {"vocab_size"}, size))
        _patch_config(content, model, weights, fields.get("attention"), dtype)
    loaded = {key: tensor for key, tensor in stored.items() if key not in names.unused and not tensor.widened}
    if scorer:  # it is another class than the base model, whose names and other heads would confuse its readers
        names, whole = FileNames(model, {}), FileNames(outline_of(config, size, towers=True), stored).in_model()
        names.unused = {key: whole[key] for key in in_towers(config, whole)}
    unused = {key: cast(key, each, dtype) if each.widened else each for key, each in names.unused.items()}
    _write_shards(_cast(names.in_files(weights), loaded, dtype) | unused, folder)
    return f"a {(content.get('architectures') or [type(model).__name__])[0]} in {dtype_name(dtype)}"


def _in_order_of(model: Any, saved: SavedModel, base: BaseModel) -> Tensors:
    """In the model's own order, the first key of a tied weight is the one that transformers looks for."""
    wanted = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    found = {key: tensor.shape for key, tensor in saved.tensors.items()}
    if wrong := sorted(key for key in wanted | found if wanted.get(key) != found.get(key)):
        raise OtherModel(f"{saved.path} does not fit {base.name} as it is built here, in {name_some(wrong, 3)}")
    return {key: saved.tensors[key] for key in wanted}


def _stored_tensors(base: BaseModel, source: Path, needed: bool) -> Tensors:
    """The base model's weights, which give an export its names and the tensors that training never loaded."""
    repository = Repository(base.name, base.commit) if source.name == base.commit else Repository(str(source), None)
    try:
        return repository.tensors()
    except UsageError:
        if needed:
            raise base.unusable(f"the weights in {source} are missing or damaged") from None
    log.warning(
        f"the weights of {base.name} are missing or damaged, so the export has only the trained model, under its "
        "family's usual names. Restore them to keep the base model's names, and any parts that training never loaded."
    )
    return {}


def _warn_of_adapter(base: BaseModel, new_stops: list[str], rows: list[int]) -> None:
    if new_stops:
        log.warning(
            f"{base.name} does not stop at {name_some(new_stops)}, and loading an adapter does not change that. Give "
            "generate() or the server this folder's generation_config.json, or export with --merge."
        )
    if rows:
        kind = "SequenceClassification" if base.scorer else "CausalLM"
        log.warning(
            f"the adapter has trained rows for the token ids {name_some(rows)}. Load it with peft's "
            f"AutoPeftModelFor{kind}, which also grows the embeddings where that is needed, or export with --merge."
        )


def _patch_config(
    content: dict[str, Any], model: Any, weights: Tensors, attention: str | None, dtype: torch.dtype
) -> None:
    text = content.get("text_config") or content
    if not content.keys() & {"dtype", "torch_dtype"}:
        content["torch_dtype"] = None  # which every version reads
    tables = [f"{path}.weight" for path in token_layers(model)]
    untied = len({model.get_parameter(key) for key in tables}) < len({weights[key] for key in tables})
    for part in (content, text):
        part.update(dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, dtype_name(dtype)))
        part.pop("quantization_config", None)
        if untied:  # as after merging an adapter into the output layer
            part["tie_word_embeddings"] = False
    # Some families compute otherwise under sdpa: Gemma 2 leaves out its soft cap. Older versions read the second key.
    if (attention or content.get("attn_implementation")) == "eager":
        content["attn_implementation"] = content["_attn_implementation"] = "eager"
    elif attention:
        content.update(dict.fromkeys(content.keys() & {"attn_implementation", "_attn_implementation"}, attention))


def _cast(tensors: Tensors, stored: Tensors, dtype: torch.dtype) -> Tensors:
    """What the base model keeps in float32 among narrower weights, such as a router's bias, needs that precision."""
    narrow = stored and max(stored.values(), key=lambda tensor: math.prod(tensor.shape)).dtype.itemsize < 4
    kept = {key for key, tensor in stored.items() if narrow and tensor.dtype == torch.float32}
    return {key: cast(key, tensor, torch.float32 if key in kept else dtype) for key, tensor in tensors.items()}


def _write_shards(tensors: Tensors, folder: Path) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for name, keys in split.filename_to_tensors.items():
        write_safetensors(folder / name, {key: tensors[key] for key in keys})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
