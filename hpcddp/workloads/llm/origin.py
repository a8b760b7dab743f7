"""What a run records of its base model, so that the same one is found later and `export` knows what changed."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from hpcddp.data.file_prints import file_digest
from hpcddp.storage.base_model import BaseModel
from hpcddp.storage.safetensors import locate
from hpcddp.workloads.llm.adapters import settings_in
from hpcddp.workloads.llm.labelling import LlmLabels
from hpcddp.workloads.llm.models import reads_records
from hpcddp.workloads.llm.routing import router_coefficient
from hpcddp.workloads.llm.stock import in_towers


def describe_base_model(llm: LlmLabels, model: Any) -> BaseModel:
    """The record, without any reference to weights."""
    folder = Path(llm.config.name_or_path)
    files = [folder / "config.json", *folder.glob("generation_config.json"), *llm.repository.tokenizer_files()]
    name, commit, _ = locate(folder / "config.json")
    lora = getattr(model, "peft_config", {}).get("default")
    return BaseModel(
        name=name,
        folder=str(folder),
        commit=commit,
        files={path.name: file_digest(path) for path in files if path.suffix != ".py"},
        chat_template=llm.own_template,
        added_tokens={llm.tokenizer.convert_ids_to_tokens(token): token for token in llm.new_tokens},
        stop_tokens=_stop_tokens(llm),
        lora=settings_in(vars(lora)) if lora is not None and lora.peft_type == "LORA" else None,
        scorer=None if llm.scorer is None else asdict(llm.scorer),
        router_loss=router_coefficient(llm, model) or None,
        text_only=not in_towers(llm.config, dict(model.named_parameters())),
    )


def _stop_tokens(llm: LlmLabels) -> list[int] | None:
    """What the model learned to end its turns with before this run, it goes on writing."""
    if not reads_records(llm):
        return None
    resumed = llm.hpcddp_resumed.get("base_model", {}).get("stop_tokens") or ()
    return sorted({*llm.stop_tokens, *resumed, *llm.hpcddp_source.get("stop_tokens", ())})
