"""The `llm` workload's records: its tokenizer, and its files as rows of tokens."""

import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpcddp.config.options import parse_patterns
from hpcddp.corpus import report
from hpcddp.corpus.forms import Columns
from hpcddp.corpus.loading import Corpus, Loaded, Sources, files_of, has_records, is_shard
from hpcddp.corpus.mixture import parse_mix
from hpcddp.corpus.sources import find_sources, other_splits
from hpcddp.corpus.streaming import MakeRow, Record, TokenStream, first_block
from hpcddp.corpus.tally import Tally
from hpcddp.data.holdout import Holdout
from hpcddp.data.overlap import without_held_out
from hpcddp.data.packing import Rows
from hpcddp.errors import UsageError, name_some
from hpcddp.workloads.llm.heads import is_encoder
from hpcddp.workloads.llm.options import LlmOptions
from hpcddp.workloads.llm.repository import CONFIG_FILES, TOKENIZER_FILES

log = logging.getLogger(__name__)


@dataclass
class LlmData(LlmOptions):
    """The part of `Llm` that needs no weights."""

    def prepare_data(self) -> None:
        """Fills the cache of tokens, and says how the data was understood."""
        self.refresh_data()
        for loaded in self.loaded:
            for line in self.describe_data(loaded):
                log.info(line)
        for warning in self.data_warnings():
            log.warning(warning)
        for label, rows in zip(("training", "held out"), self.rows):
            if rows is not None:
                log.info(report.rows_line(label, rows))
        first = self.first_sequences[0] if self.rows[0] is None else self.rows[0].records(0)[0]
        marked = ", with [[trained tokens]] marked" if first[1].any() else ""
        log.info(f"the first record{marked}: {report.marked_tokens(*first, self.decode)}")

    def describe_data(self, loaded: Loaded) -> list[str]:
        """The lines that say what these files held."""
        return list(report.contents(loaded, self.objective))

    def refresh_data(self) -> None:
        """Has this process ask the Hub and read the files again, where the other ranks trust what it has cached."""
        self.repository.fetch(CONFIG_FILES + TOKENIZER_FILES)
        self.check_objective()
        self._eval_sources = self._find_eval_sources(refresh=True)
        self.sources = self._find_sources(refresh=True)
        self.loaded = self._load(recheck=True)

    def data_warnings(self) -> list[str]:
        """What is not learned as it was written, but may well be meant."""
        length = self.longest_sequence
        found = (report.warnings(each.names, each.files, each.tally, length, self.objective) for each in self.loaded)
        tests = [path for files in self.sources.values() for path in other_splits(files)]
        trained = [f"--data has {name_some(tests)} too; to hold that out, give it as --eval-data."] if tests else []
        return trained + [warning for warnings in found for warning in warnings]

    @property
    def hpcddp_data_verdict(self) -> tuple[str | None, list[str]] | None:
        """What the `data` check has shown, and what it has not compared. None if a subclass brings its own data."""
        if "loaded" not in vars(self):
            return None
        return report.verdict(
            [each.tally for each in self.loaded], self.streaming, self.longest_sequence, self.objective
        )

    def stream_rows(self, index: int, count: int, make_row: MakeRow) -> TokenStream:
        """One data rank's rows under --streaming. `make_row` turns a row's records into a sample."""
        return TokenStream(self._corpus(), files_of(self.sources), index, count, make_row)

    def decode(self, tokens: list[int]) -> str:
        """Their text, or their numbers where the files hold nothing but tokens."""
        if all(map(is_shard, self._files)):
            return " ".join(map(str, tokens))
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    @property
    def tokens_per_sample(self) -> float | None:
        """On average, and without the padding. It is not known for a stream."""
        rows = self.rows[0]
        return None if rows is None else rows.summary["tokens"] / len(rows)

    @cached_property
    def hpcddp_holdout(self) -> Holdout:
        """Which records are held out, as checkpoints record it."""
        return Holdout()

    @cached_property
    def tokenizer(self) -> Any:
        """The base model's tokenizer, with the chat template that training uses and the tokens that it adds."""
        tokenizer = self.repository.tokenizer()
        if self.own_template is not None:
            tokenizer.chat_template = self.own_template
        tokenizer.add_tokens(parse_patterns(self.add_tokens), special_tokens=True)
        if self.gives_scores and tokenizer.pad_token is None and not is_encoder(self.config):
            # An ordinary token would be split off from its words once the export names it.
            own = tokenizer.added_tokens_decoder.get(getattr(self.config.get_text_config(), "pad_token_id", None))
            tokenizer.pad_token = own.content if own else tokenizer.eos_token
        return tokenizer

    @cached_property
    def new_tokens(self) -> list[int]:
        """The ids of --add-tokens. They may lie past the end of the base model's embeddings."""
        return [self.tokenizer.convert_tokens_to_ids(token) for token in parse_patterns(self.add_tokens)]

    @cached_property
    def vocabulary_size(self) -> int:
        """The rows that the model's embeddings need."""
        return max([self.config.get_text_config().vocab_size, *(token + 1 for token in self.new_tokens)])

    @property
    def stop_tokens(self) -> list[int]:
        """The tokens that end the assistant's turns in the data. The exported model must stop at each."""
        return self._training_tally.stop_tokens

    @property
    def special_targets(self) -> list[int]:
        """The tokenizer's added tokens that the data trains the model to write."""
        return self._training_tally.special_targets

    @cached_property
    def sources(self) -> Sources:
        """The files of each entry of --data."""
        return self._find_sources(refresh=False)

    @cached_property
    def loaded(self) -> list[Loaded]:
        """--data, unless it is streamed, and then --eval-data, if there is any."""
        return self._load(recheck=False)

    @property
    def rows(self) -> tuple[Rows | None, Rows | None]:
        """The training rows, which a stream lacks, and the held-out ones."""
        training = None if self.streaming else self.loaded[0].rows
        if self.eval_data is not None:
            return training, self.loaded[-1].rows
        return training, None if self.streaming else self.loaded[0].held_out

    @property
    def packed(self) -> bool:
        """Whether a row may hold several records."""
        return self.pack and any(map(has_records, self._files))

    @property
    def first_sequences(self) -> list[Record]:
        """Under --streaming, those of the first records of each entry."""
        return self._first_blocks[0]

    @cached_property
    def _first_blocks(self) -> tuple[list[Record], Tally]:
        found: list[tuple[np.ndarray, np.ndarray]] = []
        corpus, tally = self._corpus(), Tally()
        for files in self.sources.values():
            found += next(filter(None, (first_block(corpus, path, tally) for path in files)), [])
        if not found:
            raise UsageError(f"{self.data} holds nothing to learn; give --data files that are not empty.")
        if "chat record" in tally.kinds:  # later ones may call tools, though these do not
            template = corpus.tokenizing.chats.template({})
            stops = set(self.tokenizer.convert_tokens_to_ids([template.ending.stop, template.ending_of_calls.stop]))
            tally.note_tokens(stops, stops)
        return found, tally

    @property
    def _training_tally(self) -> Tally:
        if self.data is None:
            return Tally()
        return self._first_blocks[1] if self.streaming else self.loaded[0].tally

    @cached_property
    def _eval_sources(self) -> Sources:
        return self._find_eval_sources(refresh=False)

    def _find_eval_sources(self, refresh: bool) -> Sources:
        return {} if self.eval_data is None else find_sources(self.eval_data, "--eval-data", refresh)

    def _find_sources(self, refresh: bool) -> Sources:
        if self.data is None:
            raise UsageError("the workload llm needs --data (files, folders or patterns, with commas); add it.")
        sources = find_sources(self.data, "--data", refresh)
        kept = set(without_held_out(files_of(sources), files_of(self._eval_sources), self.hpcddp_holdout))
        return {entry: [path for path in files if path in kept] for entry, files in sources.items()}

    def _load(self, recheck: bool) -> list[Loaded]:
        if self.mix is not None and self.streaming:
            raise UsageError("--mix needs each entry's count of tokens, which --streaming does not make; drop one.")
        shares = None if self.mix is None else parse_mix(self.mix, len(self.sources))
        corpus, fraction = self._corpus(recheck), self.holdout if self.eval_data is None else 0
        training = [] if self.streaming else [corpus.load(self.sources, self.hpcddp_holdout, fraction, shares)]
        return training + ([corpus.load_held_out(self._eval_sources)] if self._eval_sources else [])

    @property
    def _files(self) -> list[Path]:
        return files_of(self.sources) + files_of(self._eval_sources)

    @cached_property
    def own_template(self) -> str | None:
        """The text of --chat-template, which is a Jinja file or a tokenizer's configuration."""
        if self.chat_template is None:
            return None
        try:
            text = Path(self.chat_template).read_text("utf-8-sig")
            return str.__str__(json.loads(text)["chat_template"]) if self.chat_template.endswith(".json") else text
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UsageError(
                f"cannot read --chat-template {self.chat_template}: {error}. Give a Jinja file in UTF-8, or a "
                "tokenizer_config.json that has one chat_template."
            ) from None

    def _corpus(self, recheck: bool = False) -> Corpus:
        def tokenizer_files() -> list[Path]:
            files = self.repository.tokenizer_files()
            return files + sorted(Path(self.config.name_or_path).glob("additional_chat_templates/*.jinja"))

        # A subclass's own tokenizer is not known by any files.
        tokenizer = self.tokenizer if type(self).tokenizer is not LlmData.tokenizer else None
        own = tokenizer and [
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
        ]
        padding = [getattr(self.config.get_text_config(), "pad_token_id", None)] * self.gives_scores
        return Corpus(
            name=self.base_model,
            tokenizer=lambda: self.tokenizer,
            tokenizer_files=tokenizer_files,
            tokenizer_options=[self.config.model_type, self.own_template, self.add_tokens, own, *padding],
            vocabulary=self.vocabulary_size,
            context=self.longest_sequence,
            token_dtype=self.token_dtype,
            columns=Columns(self.columns, self.objective),
            pack=self.packed,
            recheck=recheck,
        )
