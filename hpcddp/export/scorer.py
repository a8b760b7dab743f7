"""What a classifier's or a reward model's export has in its configuration and its tokenizer."""

import json
from pathlib import Path
from typing import Any

from hpcddp.export.base_files import patching
from hpcddp.launch.logs import log
from hpcddp.workloads.llm.heads import ADAPTERS_CONFIG, Scorer
from hpcddp.workloads.llm.repository import Repository


def patch_scorer(scorer: Scorer, model: Any, folder: Path) -> None:
    """Names the class and its labels, and has padded batches give each text the scores that it gets alone.

    A decoder is read at its last token that is not padding, so the model and the tokenizer must agree on that token.
    """
    (folder / "generation_config.json").unlink(missing_ok=True)
    with patching(folder / "config.json") as content:
        content.update(scorer.settings(), architectures=[type(model).__name__])
        for key in ("num_labels", "_num_labels"):
            content.pop(key, None)
        for part in (content, content.get("text_config", content)):
            part["pad_token_id"] = scorer.pad_token_id
    tokenizer = Repository(str(folder), None).tokenizer()
    with patching(folder / "tokenizer_config.json") as settings:
        if tokenizer.pad_token_id != scorer.pad_token_id:
            settings["pad_token"] = tokenizer.convert_ids_to_tokens(scorer.pad_token_id)
        if tokenizer.padding_side != "right":  # or a text's positions would depend on the rest of its batch
            settings["padding_side"] = "right"
        if scorer.end_token_id is not None and "add_eos_token" in settings:
            settings["add_eos_token"] = True
    if scorer.end_token_id is not None:
        _end_texts(tokenizer, scorer.end_token_id, folder)


def _end_texts(tokenizer: Any, end: int, folder: Path) -> None:
    """Has the tokenizer end each text as training did, since the score is read at that token."""
    from tokenizers import processors

    before, backend = tokenizer("a")["input_ids"], tokenizer.backend_tokenizer
    opening = before[: -len(tokenizer("a", add_special_tokens=False)["input_ids"])]
    names = {token: tokenizer.convert_ids_to_tokens(token) for token in [*opening, end]}
    backend.post_processor = processors.TemplateProcessing(
        single=[*map(names.get, opening), "$A", names[end]],
        pair=[*map(names.get, opening), "$A", "$B:1", names[end]],
        special_tokens=[(name, token) for token, name in names.items()],
    )
    whole = json.loads(backend.to_str())
    with patching(folder / "tokenizer.json") as content:
        content.update({"post_processor": whole["post_processor"]} if content else whole)
    if Repository(str(folder), None).tokenizer()("a")["input_ids"] != [*before, end]:
        log.warning(
            f"training ended each text with {names[end]}, which this tokenizer cannot be told to add; append it."
        )


def keep_config_beside_adapter(folder: Path) -> None:
    """peft has no place for the labels and the padding token, and with a config.json the folder would seem whole."""
    (folder / "config.json").rename(folder / ADAPTERS_CONFIG)
    log.info(
        "an adapter holds neither labels nor a padding token, so load it with them: config = "
        f'AutoConfig.from_pretrained("FOLDER/{ADAPTERS_CONFIG}"), and then '
        'AutoModelForSequenceClassification.from_pretrained("FOLDER", config=config). Or export with --merge.'
    )
