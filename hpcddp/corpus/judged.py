"""Tokens for `--objective dpo`, which compares the answers of a pair's two sequences."""

from collections.abc import Iterable, Iterator
from os.path import commonprefix

import numpy as np

from hpcddp.corpus.chat import Passage
from hpcddp.corpus.encoding import Encoded
from hpcddp.corpus.records import CUT, BadRecord, Completion, Conversation, Text
from hpcddp.corpus.scored import Numbered
from hpcddp.corpus.tokenizing import Draft, Source


class Judged(Numbered):
    """The trained tokens are the answers', to the text's end."""

    def _passages(self, record: Text | Completion | Conversation, remarks: set[str]) -> Iterable[Passage]:
        passages = list(super()._passages(record, remarks))
        if len(passages) > 1:
            raise BadRecord(
                "an answer has several turns, and the chat template rewrites the earlier ones, so no one sequence "
                "holds it; move all turns but the last into the prompt"
            )
        return passages

    def _marked(self, source: Source, passage: Passage, encoded: Encoded) -> Iterator[Draft]:
        self._encoder.require_faithful(encoded)
        text, tokens = encoded.text, encoded.tokens
        beyond = (len(passage.text) - len(text)) * len(tokens) // max(1, len(text))
        if not passage.spans:
            yield Draft(source, tokens[:0], np.zeros(0, bool), 0, set())
        else:
            trained, stops = self._answers(passage, encoded)
            yield self._ended(source, tokens, trained, beyond, stops)

    def _answers(self, passage: Passage, encoded: Encoded) -> tuple[np.ndarray, set[int]]:
        """The tokens that an answer has a part in, and those that end its turns."""
        trained, stops = np.zeros(len(encoded.tokens), bool), set[int]()
        for start, stop in passage.spans:
            first, last = np.searchsorted(encoded.starts, [start, stop]).tolist()
            if start < len(encoded.text):
                border = self._encoder.border(encoded, start)
                first = first - 1 if border is None else border
            trained[first : None if stop == passage.spans[-1][1] else last] = True
            stops.update(encoded.tokens[last - 1 : last].tolist() if stop <= len(encoded.text) else ())
        return trained, stops

    def _fitted(self, source: Source, drafts: list[Draft]) -> list[Draft]:
        """A pair is kept whole or not at all."""
        if len(drafts) < 2 or not all(len(draft.tokens) for draft in drafts):
            return self._noted(source, [])
        if any(draft.length > self._context for draft in drafts):
            source.remarks.add(CUT)
        drafts = super()._fitted(source, _from_parting(source, drafts))
        same = CUT in source.remarks and len(drafts) == 2 and np.array_equal(drafts[0].tokens, drafts[1].tokens)
        return self._noted(source, drafts if len(drafts) == 2 and not same else [])


def _from_parting(source: Source, drafts: list[Draft]) -> list[Draft]:
    """Has both answers begin at the same token. Two whole texts have all that they begin with as their prompt."""
    same = len(commonprefix([draft.tokens[:-1].tolist() for draft in drafts]))
    firsts = [int(draft.trained.argmax()) if draft.trained.any() else len(draft.tokens) for draft in drafts]
    start = same if source.kind == "text" else min(same, *firsts)
    if source.kind == "text" and same <= 1:
        source.remarks.add("chosen and rejected have no prompt; if a column holds it, add --columns prompt=COLUMN")
    for draft, first in zip(drafts, firsts):
        draft.trained[start:first], draft.trained[:start] = draft.trained.any(), False
    return drafts
