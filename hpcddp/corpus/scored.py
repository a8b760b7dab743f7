"""Tokens for a model that scores a whole text. They are those that the tokenizer gives that model in use."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from hpcddp.corpus.chat import Passage
from hpcddp.corpus.encoding import Encoded
from hpcddp.corpus.labels import write_labels
from hpcddp.corpus.records import CUT, BadRecord, Completion, Conversation, Label, Record, Text, Tokens
from hpcddp.corpus.tally import Tally
from hpcddp.corpus.tokenizing import Draft, Source, Tokenizing, require_whole_characters
from hpcddp.data.token_store import TokenStore

# For each record that is kept: its number among all those of the files, and the tokens before its second text.
_FACTS = np.dtype([("number", "<i8"), ("first", "<i8")])
UNKNOWN = "the tokenizer has no token for some of the text, which the model will not see in use either"


@lru_cache(8)
def facts_of(store: TokenStore) -> np.ndarray:
    """What `Numbered.write_facts` has stored."""
    return np.memmap(store.folder / "facts", _FACTS, "r")


def end_token(tokenizer: Any) -> int | None:
    """The token that a reward model's plain texts get at their end, as in TRL, where the tokenizer adds none."""
    closes = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"][-1]
    return None if closes or tokenizer.eos_token_id == tokenizer.pad_token_id else tokenizer.eos_token_id


class Numbered(Tokenizing):
    """Remembers which records are kept, so that a prediction can name its record."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._facts: list[tuple[int, int]] = []
        self._labels: list[Label] = []
        self._seen = 0

    def write_facts(self, folder: Path, tally: Tally, files: Sequence[Path]) -> list[str] | None:
        """Stores the facts and labels of the records so far, gives their classes, and begins to count anew."""
        np.array(self._facts, _FACTS).tofile(folder / "facts")
        classes = write_labels(folder, self._labels, tally, files) if self._labels else None
        self._facts, self._labels, self._seen = [], [], 0
        return classes

    def _noted(self, source: Source, kept: list[Draft]) -> list[Draft]:
        """Call it once for each record, with the sequences that remain of it."""
        if kept:
            self._facts.append((self._seen, source.first or self._context))
            self._labels += [] if source.label is None else [source.label]
        self._seen += 1
        return kept


class Scored(Numbered):
    """No token is trained. A sequence ends where transformers reads its score, at the last that is not padding."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._end = end_token(self._tokenizer) if self._objective == "reward" else None

    def _texts(self, record: Record, source: Source) -> Iterator[Passage | Tokens]:
        if isinstance(record, Text) and record.text_pair is not None:
            return iter([self._joined([record.text, record.text_pair], source)])
        return super()._texts(record, source)

    def _joined(self, texts: list[str], source: Source) -> Tokens:
        """The tokenizer joins two texts in its own way, and shortens the longer one first."""
        require_whole_characters(" ".join(texts))
        for encoded in self._encoder.beginnings(texts):
            self._note_unknown(encoded, source)
        joined = self._tokenizer(*texts, return_token_type_ids=True, verbose=False)
        if len(joined["input_ids"]) > self._context:
            source.remarks.add(CUT)
            joined = self._tokenizer(*texts, return_token_type_ids=True, truncation=True, max_length=self._context)
        source.first = joined["token_type_ids"].count(0)
        return Tokens(np.array(joined["input_ids"], np.int64), np.zeros(len(joined["input_ids"]), bool))

    def _passages(self, record: Text | Completion | Conversation, remarks: set[str]) -> Iterable[Passage]:
        if isinstance(record, Conversation):
            return [self._chats_for_record().whole(record, remarks)]
        return super()._passages(record, remarks)

    def _note_unknown(self, encoded: Encoded, source: Source) -> None:
        """An encoder's vocabulary lacks much, such as emoji, and real texts have it all the same."""
        try:
            self._encoder.require_faithful(encoded)
        except BadRecord:
            source.remarks.add(UNKNOWN)

    def _marked(self, source: Source, passage: Passage, encoded: Encoded) -> Iterator[Draft]:
        self._note_unknown(encoded, source)
        text, tokens = encoded.text, encoded.tokens
        beyond = (len(passage.text) - len(text)) * len(tokens) // max(1, len(text))
        if passage.spans and source.kind != "chat":
            closing = self._encoder.closing
            end = self._end
            if end is not None and end not in tokens[-1:]:
                closing = [end]
            tokens = np.concatenate([self._missing_opening(tokens), tokens, closing]).astype(np.int64)
        yield Draft(source, tokens, np.zeros(len(tokens), bool), len(tokens) + beyond, set())

    def _fitted(self, source: Source, drafts: list[Draft]) -> list[Draft]:
        """A labelled text is cut before its closing tokens. A pair, whose sides may differ late, is left out."""
        if any(draft.length > self._context for draft in drafts):
            source.remarks.add(CUT)
        rows = [self._fitting(draft.tokens, source) for draft in drafts]
        if not all(map(len, rows)) or (len(rows) == 2 and CUT in source.remarks):
            return self._noted(source, [])
        kept = [draft._replace(tokens=row, trained=np.zeros(len(row), bool)) for draft, row in zip(drafts, rows)]
        return self._noted(source, kept)

    def _fitting(self, tokens: np.ndarray, source: Source) -> np.ndarray:
        if len(tokens) > self._context:
            closing = self._encoder.closing if source.kind != "chat" else []
            tokens = np.concatenate([tokens[: self._context - len(closing)], closing]).astype(np.int64)
        real = np.flatnonzero(tokens != self._tokenizer.pad_token_id)
        return tokens[: real[-1] + 1 if len(real) else 0]
