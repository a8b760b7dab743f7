"""Which outputs a classifier or a reward model has, given the data's labels and those of its starting weights."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcddp.corpus import report
from hpcddp.corpus.labels import check_classes, check_labels
from hpcddp.corpus.loading import Loaded
from hpcddp.corpus.scored import end_token
from hpcddp.errors import name_some
from hpcddp.workloads.llm.data import LlmData
from hpcddp.workloads.llm.heads import ADAPTERS_CONFIG, Scorer, is_encoder


@dataclass
class LlmLabels(LlmData):
    """The part of `Llm` that decides the model's head. It needs no weights."""

    @property
    def label_names(self) -> list[str] | None:
        """The classes as the data spells them, in the order of the model's outputs. None where it gives a number."""
        if self.objective != "classify":
            return None
        known, fixed = self._known_labels, bool(self.hpcddp_resumed or self.hpcddp_source.get("exact"))
        if self.data is None:  # as for `plan`
            return known if known and len(known) > 1 else ["0", "1"]
        found: list[str] | None = self.loaded[0].store.summary["classes"]
        if known and len(known) > 1 and (spelled := _in_order_of(known, found, fixed)):
            return spelled
        if known and fixed:  # the records with other labels will be refused
            return known if len(known) > 1 else None
        if found is not None:
            check_classes(found, self.loaded[0].tally, self.data)
        return found

    def describe_data(self, loaded: Loaded) -> list[str]:
        """With the labels as the model takes them. Those that it cannot take are refused."""
        names = self.label_names
        if self.objective == "classify":
            check_labels(loaded.store, names, loaded.files)
        return list(report.contents(loaded, self.objective, as_numbers=names is None))

    @property
    def scorer(self) -> Scorer | None:
        """The head to train, or None for a model that writes text."""
        if not self.gives_scores:
            return None
        known, names = self._known_labels or [], self.label_names
        keeps = len(known) == 1 if names is None else len(known) == len(names) and _in_order_of(known, names, True)
        labels = known if keeps else names or ["reward" if self.reads_pairs else "label"]
        padding = getattr(self.config.get_text_config(), "pad_token_id", None)
        if self.data is None or (is_encoder(self.config) and padding is not None):  # its positions may depend on that
            return Scorer(labels, padding or 0)
        has_texts = self.reads_pairs and {"text pair", "prompt pair"} & self.loaded[0].tally.kinds.keys()
        return Scorer(labels, self.tokenizer.pad_token_id, end_token(self.tokenizer) if has_texts else None)

    @property
    def model_config(self) -> Any:
        """The configuration of the model to train."""
        return self.config if (scorer := self.scorer) is None else scorer.configure(self.config)

    def describe_head(self) -> str:
        """A line that says what the model gives, and where its last layer comes from."""
        known, labels = self._known_labels, self.scorer.labels if self.scorer else []
        gives = "one number" if len(labels) == 1 else f"the classes {name_some(labels, 12)}"
        if self.from_scratch or not known:
            return f"the model gets a new head, which gives {gives}"
        if known == labels:
            return f"the model keeps its head, which gives {gives}"
        start = "starts from the one" if len(known) == len(labels) else "is new, in place of the one"
        return f"the model's last layer gives {gives}. It {start} for {name_some(known, 12)}"

    @property
    def _known_labels(self) -> list[str] | None:
        """Those of the checkpoint that is resumed, or else of the weights that the model starts from."""
        resumed = (self.hpcddp_resumed.get("base_model") or {}).get("scorer") or {}
        known: list[str] | None = resumed.get("labels") or self.hpcddp_source.get("labels")
        return known or _labels_of(self.config.architectures, self.config.id2label)


def labels_in(folder: Path) -> list[str] | None:
    """The labels of an export, which may be an adapter. A language model has none."""
    paths = [path for name in ("config.json", ADAPTERS_CONFIG) if (path := folder / name).exists()]
    settings = json.loads(paths[0].read_bytes()) if paths else {}
    return _labels_of(settings.get("architectures"), settings.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"})


def _labels_of(classes: Sequence[str] | None, id2label: dict[Any, Any]) -> list[str] | None:
    if not any(name.endswith("ForSequenceClassification") for name in classes or ()):
        return None
    return [str(id2label[number]) for number in sorted(id2label, key=int)]


def _in_order_of(known: Sequence[str], found: Sequence[str] | None, trained_on: bool) -> list[str] | None:
    """The model's `known` labels as the data spells them, or None if it has others.

    The data may write them in another case. It may give their numbers, if it has them all or was `trained_on`.
    """
    if not found:
        return None
    if set(found) <= set(known) and len(set(known)) == len(known):
        return list(known)
    own, folded = {name.casefold(): name for name in found}, [name.casefold() for name in known]
    if len(own) == len(found) and len(set(folded)) == len(known) and own.keys() <= set(folded):
        return [own.get(key, name) for key, name in zip(folded, known)]
    numbers = list(map(str, range(len(known))))
    by_number = set(found) <= set(numbers) and (trained_on or len(found) == len(known))
    return numbers if by_number and not any(re.fullmatch(r"-?\d+", name) for name in known) else None
