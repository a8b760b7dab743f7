"""What a run and `preview` say of the data: what it held, what the check found, and how a record looks as tokens."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from hpcddp.corpus.loading import Loaded
from hpcddp.corpus.records import ObjectiveName
from hpcddp.corpus.scored import UNKNOWN
from hpcddp.corpus.tally import Tally
from hpcddp.data.packing import Rows
from hpcddp.errors import counted, name_some

CLAIM = "every part reaches the tokens, and the assistant's are trained through a token that the model stops at"
_CLAIMS = {
    "sft": CLAIM,
    "dpo": "every part reaches the tokens, and both answers are compared from where the prompt ends",
    "reward": "every part of both sides reaches the tokens that are scored",
    "classify": "every part reaches the tokens that are scored, and there is a label",
}


def contents(loaded: Loaded, objective: ObjectiveName, as_numbers: bool = False) -> Iterator[str]:
    """What the files held. Whole labels are classes, unless the model takes them `as_numbers`."""
    summary, tally = loaded.store.summary, loaded.tally
    kinds = ", ".join(counted(count, kind) for kind, count in tally.kinds.items())
    trained = f", {summary['trained']:,} of them trained on" if summary["trained"] else ""
    yield f"{loaded.names}: {kinds}; {summary['tokens']:,} tokens{trained}; cached in {loaded.store.folder}"
    if objective == "classify":
        classes = None if as_numbers else summary["classes"]
        labels = (
            "numbers, to be fitted by least squares" if classes is None else f"the classes {name_some(classes, 12)}"
        )
        yield f"{loaded.names}: the labels are {labels}"
    if objective == "sft" and summary["sequences"] > len(loaded.store):
        yield (
            f"{loaded.names}: the records make {summary['sequences']:,} sequences, so that each turn follows the "
            "prompt that it has in use"
        )
    if tally.unused_columns:
        columns = [repr(name[:40])[1:-1] for name in tally.unused_columns]
        yield f"{loaded.names}: columns that are not used: {name_some(columns, 12)}"
    for entry, passes in loaded.passes.items():
        yield f"--mix: an epoch goes over {entry} {'once' if passes == 1 else f'{passes:,.2f} times'}"


def warnings(
    names: str, files: Sequence[Path], tally: Tally, context: int, objective: ObjectiveName = "sft"
) -> Iterator[str]:
    """What is not learned as it was written, but may well be meant."""
    longest = f"The longest has about {max(tally.longest, context + 1):,} tokens or more."
    if tally.cut and objective == "reward":
        yield (
            f"{names}: {counted(tally.cut, 'pair')} left out, since a side is longer than --context {context} and its "
            f"score is read at its end. {longest}"
        )
    elif tally.cut:
        left_out = f", and {tally.cut_away:,} of them left out for want of a token to learn" if tally.cut_away else ""
        no_end = " A turn that is cut learns no end." if objective == "sft" else ""
        yield f"{names}: {counted(tally.cut, 'record')} cut to --context {context}{left_out}.{no_end} {longest}"
    if tally.empty:
        yield f"{names}: {counted(tally.empty, 'record')} with nothing to learn left out."
    for remark, (count, file, place) in tally.remarks.items():
        more = f", and {counted(count - 1, 'more record')}" if count > 1 else ""
        yield f"{files[file]}, {place}{more}: {remark}."


def rows_line(label: str, rows: Rows) -> str:
    summary = rows.summary
    share = summary["tokens"] / (len(rows) * rows.context)
    records, samples = counted(summary["records"], "record"), counted(len(rows), "sample")
    return f"{label}: {records} in {samples} of {rows.context:,} tokens, {share:.0%} full"


def verdict(
    tallies: Sequence[Tally], streamed: bool, context: int, objective: ObjectiveName
) -> tuple[str | None, list[str]]:
    """What the `data` check has shown, or None if it had no text to look at; and what it has not compared."""
    kinds = [pair for tally in tallies for pair in tally.kinds.items()]
    records = sum(count for kind, count in kinds if kind not in ("window", "tokenized record"))
    windows, tokenized = (
        sum(count for kind, count in kinds if kind == name) for name in ("window", "tokenized record")
    )
    cut = sum(tally.cut for tally in tallies)
    left_out = [f"the ends of {counted(cut, 'record')}: they lie past --context {context}"] * bool(cut)
    left_out += [f"{counted(tokenized, 'record')} of input_ids: there is no text to compare"] * bool(tokenized)
    left_out += [f"{counted(windows, 'window')}: a stream of tokens has no turns and no ends"] * bool(windows)
    unknown = sum(tally.remarks.get(UNKNOWN, [0])[0] for tally in tallies)
    left_out += [f"parts of {counted(unknown, 'record')}: the tokenizer has no token for them"] * bool(unknown)
    if streamed:
        return f"in each record that the stream has given, {CLAIM}", [
            *left_out,
            "records that the stream has not reached",
        ]
    return f"in {counted(records, 'record')}, {_CLAIMS[objective]}" if records else None, left_out


def marked_tokens(
    tokens: np.ndarray, trained: np.ndarray, decode: Callable[[list[int]], str], most: int = 60, runs: int = 8
) -> str:
    """A record on one line, with its trained tokens between [[ and ]]. A run of more than `most` loses its middle."""
    parts, start = [], 0
    for is_trained, run in itertools.groupby(trained.tolist()):
        stop = start + len(list(run))
        if stop - start <= most:
            text = _decoded(tokens, start, stop, decode)
        else:
            halves = (start, start + most // 2), (stop - most // 2, stop)
            text = " ... ".join(_decoded(tokens, *half, decode) for half in halves)
        text = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
        parts.append(f"[[{text}]]" if is_trained else text)
        start = stop
    return "".join(parts[:runs]) + (" ..." if len(parts) > runs else "")


def _decoded(tokens: np.ndarray, start: int, stop: int, decode: Callable[[list[int]], str]) -> str:
    """Decoded after the token before them, since SentencePiece drops the space that a text begins with."""
    before = decode(tokens[max(0, start - 1) : start].tolist())
    text = decode(tokens[max(0, start - 1) : stop].tolist())
    return text[len(before) :] if text.startswith(before) else decode(tokens[start:stop].tolist())
