"""From data files to tokens, each marked as trained on or not."""

import itertools
import logging
import re
import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpcddp.data.record_files import open_text, read_records
from hpcddp.data.token_store import TokenWriter
from hpcddp.errors import UsageError
from hpcddp.workloads.llm.chat import ChatTemplate
from hpcddp.workloads.llm.records import COLUMNS, BadRecord, Completion, Conversation, Text, parse_record

log = logging.getLogger(__name__)

RECORDS_AT_ONCE = 256
TEXT_BLOCK = 2**18
# A block of a long text is tokenized with this many characters of its neighbours, so its edges change no token.
TEXT_MARGIN = 2**11
_REPORT_SECONDS = 30
_NOT_UNICODE = re.compile("[\ud800-\udfff]")
_ENCODING_FIX = "which is not valid UTF-8; save the file as UTF-8, as with `iconv -f cp1252 -t UTF-8`"


class Tokenizing:
    """`name` is the model's, for messages."""

    def __init__(self, tokenizer: Any, name: str, vocabulary: int) -> None:
        self._tokenizer, self._name, self._vocabulary = tokenizer, name, vocabulary
        sample = tokenizer("a", return_special_tokens_mask=True)
        added = len(list(itertools.takewhile(bool, sample["special_tokens_mask"])))
        self._opening: list[int] = sample["input_ids"][:added]
        self._closing: list[int] = sample["input_ids"][added + sample["special_tokens_mask"].count(0) :]

    def add_records(self, path: Path, writer: TokenWriter) -> None:
        """Writes each record of a JSON, CSV, Parquet or Arrow file."""
        reported = time.monotonic()
        for done, record in enumerate(self.records(read_records(path, COLUMNS)), 1):
            writer.add_record(*record)
            if time.monotonic() - reported > _REPORT_SECONDS:
                log.info(f"tokenized {done:,} records of {path}")
                reported = time.monotonic()

    def records(self, raw: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """For each of `read_records`' pairs: the record's kind, its tokens, and which are trained on."""
        written = ((where, *self._write_out(where, record)) for where, record in raw)
        while True:
            batch = list(itertools.islice(written, RECORDS_AT_ONCE))
            if not batch:
                return
            encoded = self._encode([text for _, _, text, _ in batch])
            for (where, record, _, spans), tokens, offsets in zip(
                batch, encoded["input_ids"], encoded["offset_mapping"]
            ):
                if isinstance(record, Conversation):
                    kind, trained = "chat", _overlapping(offsets, spans)
                else:
                    kind = "text" if isinstance(record, Text) else "prompt"
                    tokens, trained = self._with_end_token(record, tokens)
                yield kind, self._checked(tokens, where), trained

    def text_blocks(self, path: Path) -> Iterator[np.ndarray]:
        """The tokens of a text file of any size."""
        yield np.array(self._opening, np.int64)
        with open_text(path) as file:
            earlier, block, line = "", file.read(TEXT_BLOCK), 1
            while block:
                following = file.read(TEXT_BLOCK)
                text = earlier + block + following[:TEXT_MARGIN]
                bad = _NOT_UNICODE.search(text)
                if bad:
                    line += text.count("\n", len(earlier), bad.start())
                    raise UsageError(f"{path}, line {line}: it has {_around(bad)}, {_ENCODING_FIX}.")
                encoded = self._encode(text)
                starts = np.array([start for start, _ in encoded["offset_mapping"]])
                own = starts >= len(earlier)
                if following:
                    own &= starts < len(earlier) + len(block)
                yield self._checked(encoded["input_ids"], str(path))[own]
                line += block.count("\n")
                earlier, block = block[-TEXT_MARGIN:], following
        yield np.array(self._closing, np.int64)

    def _write_out(self, where: str, raw: Any) -> tuple[Text | Completion | Conversation, str, list[tuple[int, int]]]:
        try:
            record = parse_record(raw)
            if isinstance(record, Conversation):
                text, spans = self._template.spans(record)
            else:
                text, spans = record.text if isinstance(record, Text) else record.prompt + record.completion, []
            bad = _NOT_UNICODE.search(text)
            if bad:
                raise BadRecord(f"it has {_around(bad)}, {_ENCODING_FIX}")
        except BadRecord as error:
            raise UsageError(f"{where}: {error}.") from None
        return record, text, spans

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self._tokenizer.chat_template:
            raise BadRecord(
                f"the record has messages, but {self._name} has no chat template; use the model's instruction-tuned "
                "version, give --chat-template FILE.jinja, or write the records as prompt and completion"
            )
        return ChatTemplate(self._tokenizer)

    def _with_end_token(self, record: Text | Completion, tokens: list[int]) -> tuple[list[int], np.ndarray]:
        end = self._tokenizer.eos_token_id
        if end is None:
            raise UsageError(f"the tokenizer of {self._name} has no end token; set eos_token in tokenizer_config.json.")
        prompt: list[int] = []
        if isinstance(record, Completion):
            prompt = self._encode(record.prompt)["input_ids"]
            if tokens[: len(prompt)] != prompt:  # a token spans both, and in use the model gets the prompt alone
                tokens = prompt + self._encode(record.completion)["input_ids"]
        closing = self._closing if end in self._closing else [*self._closing, end]
        whole = [*self._opening, *tokens, *closing]
        trained = np.arange(len(whole)) >= len(self._opening) + len(prompt)
        return whole, trained & bool(tokens)

    def _encode(self, text: str | list[str]) -> Any:
        return self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)

    def _checked(self, tokens: list[int], where: str) -> np.ndarray:
        array = np.array(tokens, np.int64)
        if array.max(initial=0) >= self._vocabulary:
            raise UsageError(
                f"{where}: the tokenizer gives token {array.max()}, outside the vocabulary of {self._vocabulary:,} in "
                f"the config.json of {self._name}; use the model's own tokenizer, or resize its embeddings."
            )
        return array


def _overlapping(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> np.ndarray:
    starts, stops = np.array(offsets).reshape(-1, 2).T
    inside = np.zeros(len(offsets), bool)
    for start, stop in spans:
        inside |= (stops > start) & (starts < stop)
    return inside


def _around(match: re.Match[str]) -> str:
    return ascii(match.string[max(0, match.start() - 20) : match.end()])
