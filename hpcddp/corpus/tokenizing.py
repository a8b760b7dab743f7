"""The one way from a record to tokens, each marked as trained or not."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpcddp.corpus.chat import Chats, Passage
from hpcddp.corpus.encoding import Encoded, Encoder
from hpcddp.corpus.forms import Columns
from hpcddp.corpus.labels import parse_label
from hpcddp.corpus.records import (
    CUT,
    OF_PAIRS,
    BadRecord,
    Completion,
    Conversation,
    Label,
    Labelled,
    Pair,
    Record,
    Text,
    Tokens,
)
from hpcddp.corpus.refusals import Refusals
from hpcddp.corpus.tally import Tally
from hpcddp.data.file_lists import kind_of
from hpcddp.data.text_files import open_text
from hpcddp.errors import UsageError

CHARACTERS_AT_ONCE = 2**18
TEXT_BLOCK = 2**18
# A block of a long text is tokenized with this many characters of its neighbours, so its edges change no token.
TEXT_MARGIN = 2**11
_KINDS = {Text: "text", Completion: "prompt", Conversation: "chat", Tokens: "tokenized"}
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(eq=False)
class Source:
    """The record that some sequences come from."""

    place: str
    kind: str = ""
    label: Label | None = None
    first: int | None = None  # how many tokens belong to the first text, where there are two
    remarks: set[str] = field(default_factory=set)


class Draft(NamedTuple):
    """A sequence before it is cut to the context."""

    source: Source
    tokens: np.ndarray
    trained: np.ndarray
    length: int  # which is more than that of `tokens`, if only the text's beginning was tokenized
    stops: set[int]


class Tokenizing:
    """`name` is the model's, for messages."""

    def __init__(self, tokenizer: Any, name: str, vocabulary: int, context: int, columns: Columns) -> None:
        self._tokenizer, self._name, self._vocabulary, self._context = tokenizer, name, vocabulary, context
        self._columns, self._objective = columns, columns.objective
        self._encoder = Encoder(tokenizer, context)
        self.chats = Chats(tokenizer, self._encoder.overflows)

    def sequences(
        self, path: Path, raw: Iterable[tuple[str, Any]], tally: Tally, file: int = 0
    ) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
        """Tokens that fit the context, which of them are trained, and whether they are the first of their record.

        `raw` is what `read_records` gives for `path`, which is number `file` in `tally`.
        """
        is_added, noun = self._encoder.is_added, "pair" if self._objective in OF_PAIRS else "record"
        for source, group in itertools.groupby(self._drafts(path, raw, tally), lambda draft: draft.source):
            drafts = list(group)
            tally.longest = max(tally.longest, *(draft.length for draft in drafts))
            drafts = self._fitted(source, drafts)
            for number, (_, tokens, trained, _, stops) in enumerate(drafts):
                targets = tokens[trained & (tokens < len(is_added))]
                tally.note_tokens(stops, set(targets[is_added[targets]].tolist()))
                yield tokens, trained, number == 0
            kept = bool(drafts)
            cut = CUT in source.remarks
            tally.count(f"{source.kind} {noun}", kept)
            tally.cut += cut
            tally.cut_away += cut and not kept
            tally.empty += not cut and not kept
            if kept and source.label is not None:
                tally.note_label(source.label, file, source.place)
            for remark in sorted(source.remarks - {CUT}):
                tally.remark(remark, file, source.place)

    def _fitted(self, source: Source, drafts: list[Draft]) -> list[Draft]:
        """A record's sequences cut to the context, but for those that then have nothing to learn."""
        context, fitted = self._context, []
        for draft in drafts:
            if draft.trained[context:].any() or draft.length > len(draft.tokens):
                source.remarks.add(CUT)
            trained = draft.trained[:context] & (np.arange(min(len(draft.tokens), context)) > 0)
            fitted += [draft._replace(tokens=draft.tokens[:context], trained=trained)] if trained.any() else []
        return fitted

    def text_blocks(self, path: Path) -> Iterator[np.ndarray]:
        """The tokens of a text file of any size."""
        refusals = Refusals(path)
        with open_text(path) as file:
            earlier, block, line = "", file.read(TEXT_BLOCK), 1
            while block:
                following = file.read(TEXT_BLOCK)
                with refusals.noting(f"from line {line}"):
                    (encoded,) = self._encoder.whole([earlier + block + following[:TEXT_MARGIN]])
                    self._encoder.require_faithful(encoded)
                    self._require_known(encoded.tokens)
                refusals.raise_any()
                own = encoded.starts >= len(earlier)
                if following:
                    own &= encoded.starts < len(earlier) + len(block)
                if not earlier:
                    yield np.array(self._missing_opening(encoded.tokens), np.int64)
                yield encoded.tokens[own]
                line += block.count("\n")
                earlier, block = block[-TEXT_MARGIN:], following
        yield np.array(self._encoder.closing, np.int64)

    def _drafts(self, path: Path, raw: Iterable[tuple[str, Any]], tally: Tally) -> Iterator[Draft]:
        """Texts go to the tokenizer in batches, which it shares among the cores."""
        refusals = Refusals(path)
        written = self._written(raw, tally, refusals, kind_of(path) == "csv")
        while batch := _take(written):
            found = iter(self._encoder.beginnings([each.text for _, each in batch if isinstance(each, Passage)]))
            for source, each in batch:
                with refusals.noting(source.place):
                    if isinstance(each, Tokens):
                        drafts = [Draft(source, each.tokens, each.trained, len(each.tokens), set())]
                    else:
                        drafts = list(self._marked(source, each, next(found)))
                    for draft in drafts:
                        self._require_known(draft.tokens)
                        self._require_single_ends(draft)
                    yield from drafts
        refusals.raise_any()

    def _written(
        self, raw: Iterable[tuple[str, Any]], tally: Tally, refusals: Refusals, has_cells: bool
    ) -> Iterator[tuple[Source, Passage | Tokens]]:
        """Each record's texts. One with nothing to learn gives an empty text, so that it is counted."""
        for place, value in raw:
            source = Source(place)
            refusals.count_record()
            with refusals.noting(place):
                parsed = self._columns.parse(value, source.remarks)
                if isinstance(parsed, Labelled):
                    source.label, parsed = parse_label(parsed.label, has_cells), parsed.record
                for record in (parsed.chosen, parsed.rejected) if isinstance(parsed, Pair) else (parsed,):
                    source.kind = _KINDS[type(record)]
                    self._note_columns(value, record, tally)
                    yield from ((source, each) for each in self._texts(record, source))

    def _texts(self, record: Record, source: Source) -> Iterator[Passage | Tokens]:
        if isinstance(record, Tokens):
            yield record
            return
        passages = iter(self._passages(record, source.remarks))
        for passage in itertools.chain([next(passages, Passage("", []))], passages):
            require_whole_characters(passage.text)
            yield passage

    def _note_columns(self, value: dict[str, Any], record: Record, tally: Tally) -> None:
        names = {name.strip().lower(): name for name in value if name}
        unused = {names[name] for name in names.keys() - self._columns.wanted}
        if isinstance(record, Conversation):
            keys = set().union(*record.messages) - {
                "role",
                "content",
                "reasoning_content",
                "tool_calls",
                "tool_call_id",
            }
            unused |= {f"a message's {key}" for key in keys if key not in str(self._tokenizer.chat_template)}
        tally.note_columns(unused, names.keys() & self._columns.sources.values())

    def _passages(self, record: Text | Completion | Conversation, remarks: set[str]) -> Iterable[Passage]:
        if isinstance(record, Conversation):
            return self._chats_for_record().passages(record, remarks)
        prompt, text = (
            ("", record.text) if isinstance(record, Text) else (record.prompt, record.prompt + record.completion)
        )
        return [Passage(text, [(len(prompt), len(text))] if text else [])]

    def _chats_for_record(self) -> Chats:
        if not self._tokenizer.chat_template:
            raise BadRecord(
                f"the record is a chat, but {self._name} has no chat template; use the model's instruction-tuned "
                "version, give --chat-template FILE.jinja, or write the records as prompt and completion"
            )
        return self.chats

    def _marked(self, source: Source, passage: Passage, encoded: Encoded) -> Iterator[Draft]:
        """The passage's sequence, and one more for each turn whose prompt has other tokens when it stands alone."""
        self._encoder.require_faithful(encoded)
        text, tokens = encoded.text, encoded.tokens
        beyond = (len(passage.text) - len(text)) * len(tokens) // max(1, len(text))
        trained, apart = np.zeros(len(tokens), bool), False
        stops: set[int] = set()
        for start, stop in passage.spans:
            first = self._encoder.border(encoded, start) if start < len(text) or not beyond else len(tokens)
            if first is None:
                prompt, rest = self._encoder.apart(text[:start], text[start:stop])
                own, cut = np.array(prompt + rest, np.int64), beyond if stop > len(text) else 0
                yield self._ended(source, own, np.arange(len(own)) >= len(prompt), cut, set() if cut else {rest[-1]})
                apart = True
                continue
            last = len(tokens) if stop >= len(text) else int(np.searchsorted(encoded.starts, stop))
            trained[first:last] = True
            stops.update(tokens[last - 1 : last].tolist() if stop <= len(text) else ())
        if trained.any() or not apart:
            lost = beyond if passage.spans and passage.spans[-1][1] > len(text) else 0
            yield (
                self._ended(source, tokens, trained, lost, stops)
                if passage.spans
                else Draft(source, tokens, trained, 0, set())
            )

    def _ended(self, source: Source, tokens: np.ndarray, trained: np.ndarray, beyond: int, stops: set[int]) -> Draft:
        """A chat's template has written its start and end tokens. Other records get those that they lack."""
        if source.kind == "chat":
            for token in stops:
                if not self._encoder.is_added[token]:
                    raise BadRecord("a turn does not end in a token of its own; give another --chat-template")
            return Draft(source, tokens, trained, len(tokens) + beyond, stops)
        end = self._tokenizer.eos_token_id
        if end is None:
            raise UsageError(f"the tokenizer of {self._name} has no end token; set eos_token in tokenizer_config.json.")
        opening, closing = self._missing_opening(tokens), self._encoder.closing
        closing = closing if end in closing else [*closing, end]
        ends = np.flatnonzero((tokens == end) & trained)
        if len(ends) and not self._tokenizer.decode(tokens[ends[-1] + 1 :][:16]).strip():
            closing = []
        tokens = np.concatenate([opening, tokens, closing]).astype(np.int64)
        trained = np.concatenate([np.zeros(len(opening), bool), trained, np.ones(len(closing), bool)])
        return Draft(source, tokens, trained, len(tokens) + beyond, {end})

    def _missing_opening(self, tokens: np.ndarray) -> list[int]:
        opening = self._encoder.opening
        return [] if tokens[: len(opening)].tolist() == opening else opening

    def _require_known(self, tokens: np.ndarray) -> None:
        for token in tokens[(tokens < 0) | (tokens >= self._vocabulary)][:1]:
            raise BadRecord(
                f"it has token {token}, outside the vocabulary of {self._vocabulary:,} in the config.json of "
                f"{self._name}; use the model's own tokenizer, or name new tokens in --add-tokens"
            )

    def _require_single_ends(self, draft: Draft) -> None:
        start, ends = self._tokenizer.bos_token_id, {self._tokenizer.eos_token_id, *draft.stops}
        last = draft.tokens[np.flatnonzero(draft.trained)[-1:].sum() - 1 :][:2].tolist()
        doubled = [start] if draft.tokens[:2].tolist() == [start, start] else []
        doubled += last[:1] if len(last) == 2 and last[0] == last[1] and last[0] in ends else []
        for token in doubled:
            twice = f"it has {self._tokenizer.convert_ids_to_tokens(token)} twice in a row"
            if draft.source.kind != "tokenized":
                raise BadRecord(f"{twice}; remove it from the record's text, since it is added where it belongs")
            draft.source.remarks.add(f"{twice}, as when a chat's text is tokenized with add_special_tokens")


def require_whole_characters(text: str) -> None:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    if not text.isascii() and (half := _HALF_CHARACTER.search(text)):
        near = text[max(0, half.start() - 20) : half.end()]
        raise BadRecord(f"it has {near!a}, which ends in half a character; complete or remove that")


def _take(written: Iterator[tuple[Source, Passage | Tokens]]) -> list[tuple[Source, Passage | Tokens]]:
    """The next batch, whose size in memory does not depend on the records' lengths."""
    batch, size = [], 0
    for source, each in written:
        batch.append((source, each))
        size += 256 + len(each.text if isinstance(each, Passage) else each.tokens)
        if size > CHARACTERS_AT_ONCE:
            break
    return batch
