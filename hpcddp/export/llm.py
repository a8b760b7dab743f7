"""A run of the llm workload as a folder for `from_pretrained`. The model is built on the meta device only."""

import dataclasses
import json
import os
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hpcddp.errors import UsageError, name_some
from hpcddp.export import lora
from hpcddp.export.safetensors_file import untie, write_safetensors
from hpcddp.launch.logs import log
from hpcddp.storage.base_model import BaseModel
from hpcddp.storage.weights import LazyTensor, SavedModel
from hpcddp.workloads.llm import Llm
from hpcddp.workloads.llm.models import add_lora, build_model
from hpcddp.workloads.llm.origin import describe_base_model
from hpcddp.workloads.llm.repository import Repository

SHARD_BYTES = 5_000_000_000
Tensors = dict[str, LazyTensor]


def write_llm(saved: SavedModel, fields: dict[str, Any], folder: Path, merge: bool) -> str:
    """Fill the folder, and return what it holds."""
    workload = Llm(**{spec.name: fields[spec.name] for spec in dataclasses.fields(Llm) if spec.name in fields})
    base = saved.base_model or describe_base_model(workload)
    repository = Repository(str(_base_folder(base)), None)
    with torch.device("meta"):
        model: Any = build_model(repository, repository.config(workload.attention), from_scratch=True)
    adapted = None
    if workload.lora_rank is not None:
        # An adapter names the commit that it was trained on, since a branch may move.
        origin = Repository(base.name if base.commit else repository.name, base.commit)
        with torch.device("meta"):
            adapted = add_lora(model, origin, workload.lora_rank, workload.lora_alpha, workload.lora_targets)
    tensors = _in_order_of(model if adapted is None else adapted, saved, base)
    _write_tokenizer(repository, base, folder)
    if adapted is not None and not merge:
        lora.write_adapter(adapted, tensors, base, folder)
        return f"a PEFT adapter for {base.name}"
    if adapted is not None:
        tensors = lora.merged(adapted, tensors)
        model = adapted.unload()  # type: ignore[operator]
    tensors, tied = untie(tensors)
    _write_config(model, Path(repository.name), bool(tied), workload.attention, folder)
    _write_shards(_as_published(model, tensors), folder)
    return f"a {type(model).__name__} in float32"


def _base_folder(base: BaseModel) -> Path:
    folder = base.find(base.files)
    changed = [name for name in base.files if base.has_changed(folder / name)]
    if "config.json" in changed:
        raise base.unusable(f"{folder / 'config.json'} has changed")
    if changed:
        log.warning(f"{name_some(changed)} in {folder} changed after training began; the export has what is there now.")
    return folder


def _in_order_of(model: Any, saved: SavedModel, base: BaseModel) -> Tensors:
    """In the model's own order, the first key of a tied weight is the one that transformers looks for."""
    wanted = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    found = {key: tensor.shape for key, tensor in saved.tensors.items()}
    wrong = sorted(key for key in wanted | found if wanted.get(key) != found.get(key))
    if wrong:
        raise UsageError(
            f"{saved.path} does not fit {base.name} as it is built here, in {name_some(wrong, 3)}; export with the "
            "versions of transformers and peft that trained it."
        )
    return {key: saved.tensors[key] for key in wanted}


def _write_tokenizer(repository: Repository, base: BaseModel, folder: Path) -> None:
    if not any(name.startswith(("tokenizer.", "vocab.", "tekken.")) or name.endswith(".model") for name in base.files):
        return  # a run on token files needs none
    tokenizer = repository.tokenizer()
    tokenizer.init_kwargs.pop("auto_map", None)  # it names Python files, which are not copied
    if base.chat_template is not None:
        tokenizer.chat_template = base.chat_template
    tokenizer.save_pretrained(folder)


def _write_config(model: Any, source: Path, tied: bool, attention: str | None, folder: Path) -> None:
    config = model.config
    config.architectures = [type(model).__name__]
    for part in (config, config.get_text_config()):
        part.dtype, part.use_cache = torch.float32, True
        if not tied:  # as after merging an adapter into the output layer
            part.tie_word_embeddings = False
    settings = json.loads(config.to_json_string())
    settings.pop("auto_map", None)
    # Some families compute otherwise under sdpa: Gemma 2 leaves out its soft cap.
    if (attention or json.loads((source / "config.json").read_bytes()).get("attn_implementation")) == "eager":
        settings["attn_implementation"] = "eager"
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
    if os.path.exists(source / "generation_config.json"):
        shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")
    else:
        type(model.generation_config).from_model_config(config).to_json_file(folder / "generation_config.json")


def _as_published(model: Any, tensors: Tensors) -> Tensors:
    """transformers renames or fuses some families' weights as it loads them, and other tools expect the files' form.

    A conversion may need several tensors of one layer, so such a layer is in memory whole.
    """
    from transformers.core_model_loading import revert_weight_conversion

    layers: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        layer = re.match(r".*?\.\d+\.", key)
        layers.setdefault(layer[0] if layer else key.rpartition(".")[0], {})[key] = tensor

    converted: dict[str, Tensor] = {}

    def read(layer: str, key: str) -> Tensor:
        if key not in converted:
            converted.clear()
            values = {name: tensor.read() for name, tensor in layers[layer].items()}
            converted.update(revert_weight_conversion(model, values))
        return converted.pop(key)

    published: Tensors = {}
    for name, own in layers.items():
        outline = {key: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for key, tensor in own.items()}
        reverted = revert_weight_conversion(model, dict(outline))
        if reverted.keys() == own.keys() and all(reverted[key] is outline[key] for key in own):
            published |= own
        else:
            for key, tensor in reverted.items():
                published[key] = LazyTensor(tuple(tensor.shape), tensor.dtype, partial(read, name, key))
    return published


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
