"""What a record's columns mean. A column that would change the meaning is used, or the record is refused."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hpcddp.corpus.messages import MEDIA, REASONING, is_wanted, parse_message
from hpcddp.corpus.pairs import SIDES, parse_pair
from hpcddp.corpus.records import (
    CHATS,
    OF_PAIRS,
    BadRecord,
    Completion,
    Conversation,
    Labelled,
    ObjectiveName,
    Pair,
    Record,
    Text,
    Tokens,
    brief,
    from_json,
    is_message_list,
)
from hpcddp.corpus.tools import parse_tools
from hpcddp.errors import UsageError, name_some

FORMS = ("text", *CHATS, "prompt", "completion", "instruction", "input", "output", "input_ids")
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_WEIGHTS = ("weight", "sample_weight", "loss_weight")
# What to say of a column that the record's form has no place for.
_UNPLACED = {
    **dict.fromkeys(FORMS, "which its form has no place for; put it into the record's text"),
    **dict.fromkeys(
        ("system", "system_prompt", "tools", "functions", "chat_template_kwargs", "history"),
        "which this form has no place for; write the record as messages",
    ),
    **dict.fromkeys(("labels", "attention_mask", *_MASKS), "which only goes with input_ids; give those"),
    **dict.fromkeys(("position_ids", "seq_lengths"), "but hpcddp packs records itself; give each on its own"),
    **dict.fromkeys(MEDIA, "but only text is learned; remove such records"),
    **dict.fromkeys(
        REASONING, "which belongs to no single answer of a chat; give it to its message, as reasoning_content"
    ),
    **dict.fromkeys(
        SIDES, "which is half of a pair for --objective dpo or reward; name the answer to learn in --columns"
    ),
    **dict.fromkeys(("documents", "enable_thinking"), "which is a template's; put it into chat_template_kwargs"),
    "context": "without which the answer may make no sense; give it as Alpaca's input, with --columns input=context",
    "text_pair": "which only --objective classify reads, beside text; put it into the record's text",
    "label": "which only --objective classify reads; use that, or keep only the good examples",
}
# What each objective's records have, and how other columns are named so.
_OF_A_PAIR = (
    "chosen and rejected",
    "instruction=question,chosen=better,rejected=worse for a chat, or with prompt=question for bare text",
)
_NEEDS = {
    "sft": (
        "text, messages, or prompt and completion",
        "instruction=question,output=answer for a chat, or prompt=question,completion=answer for bare text",
    ),
    "dpo": _OF_A_PAIR,
    "reward": _OF_A_PAIR,
    "classify": ("text and label", "text=sentence,label=category"),
}
KNOWN = (*_UNPLACED, *_WEIGHTS)
_EMPTY: tuple[object, ...] = (None, "", [], {}, "[]", "{}")  # a table has each column in each row, so these mean absent


class Columns:
    """`--columns`: which of a file's columns stands for which of hpcddp's, and which are to be left alone."""

    def __init__(self, option: str | None, objective: ObjectiveName = "sft") -> None:
        self.objective = objective
        self.sources: dict[str, str] = {}
        for pair in option.split(",") if option is not None else ():
            name, equals, source = (part.strip().lower() for part in pair.partition("="))
            if not equals or name not in KNOWN or name in self.sources:
                raise UsageError(
                    f"--columns {pair.strip()} is not NAME=COLUMN with a NAME of its own; write "
                    f"prompt=question,completion=answer, say. The names are {', '.join(KNOWN)}."
                )
            self.sources[name] = source
        self.needs = "{}, or name the columns, as in --columns {}".format(*_NEEDS[objective])
        self.wanted = {*KNOWN, *self.sources.values()}
        self.forms = [name for name in (self.sources.get(form, form) for form in (*FORMS, *SIDES)) if name]

    def parse(self, raw: Any, remarks: set[str]) -> Record | Pair | Labelled:
        """The record that a file's value is. What its author may not have meant is added to `remarks`."""
        if not isinstance(raw, dict):
            raise BadRecord(f'the record is {brief(raw)}; write an object, such as {{"text": "..."}}')
        given = {key.strip().lower(): value for key, value in raw.items()}
        # In a mixture, a file that lacks the named column keeps its own column of that name.
        renamed = {name: given[source] for name, source in self.sources.items() if source in given}
        dropped = {*self.sources.values(), *(name for name, source in self.sources.items() if not source)}
        named = {name: value for name, value in given.items() if name not in dropped} | renamed
        if self.objective == "sft":
            return self._parse(named, set(renamed), remarks)
        if named.get("label") in _EMPTY and isinstance(named.get("labels"), str | int | float):  # as Trainer names it
            named["label"] = named.pop("labels")
        is_pair = all(named.get(side) is not None for side in SIDES)
        has_label = named.get("label") not in _EMPTY and bool(str(named["label"]).strip())
        if self.objective in OF_PAIRS and is_pair:
            return parse_pair(named, lambda columns: self._parse(columns, set(), remarks), remarks)
        if self.objective == "classify" and has_label:
            label, second = named.pop("label"), named.pop("text_pair", None)
            record = self._parse(named, set(renamed) - {"text_pair"}, remarks)
            if second not in (None, ""):
                if not (isinstance(record, Text) and isinstance(second, str)):
                    raise BadRecord(f"text_pair is {brief(second)}; give it a text, and the first one as text")
                record.text_pair = second if record.text else None
            return Labelled(record, label)
        if self.objective == "classify" and "label" in named and not is_pair:
            raise BadRecord("the label is empty; fill it in, or remove the record")
        held = name_some([name for name, value in named.items() if value not in _EMPTY]) or "nothing"
        if not (is_pair or has_label or named.keys() & set(FORMS)):  # so no other objective would read it either
            raise BadRecord(f"the record has {held}; give it {self.needs}")
        fits = "dpo or reward" if is_pair else "classify" if has_label else "sft"
        needs, naming = ("label", "label=COLUMN")
        if self.objective in OF_PAIRS:
            needs, naming = "chosen and rejected", "chosen=COLUMN,rejected=COLUMN"
        raise BadRecord(
            f"--objective {self.objective} needs {needs}, and the record has {held}; use --objective {fits}, or add "
            f"--columns {naming}"
        )

    def _parse(self, named: dict[str, Any], renamed: set[str], remarks: set[str]) -> Record:
        left = {name: named[name] for name in KNOWN if named.get(name) not in _EMPTY}
        wanted = all([is_wanted(left.pop(name), name) for name in _WEIGHTS if name in left])
        preferred = renamed & left.keys() & set(FORMS)
        record = _take_form(left, named, preferred, self.needs)
        if isinstance(record, Conversation) and not record.answered and self.objective != "classify":
            raise BadRecord(
                "no message has the role assistant, so there is nothing to learn; add one or remove the record"
            )
        # Whoever names one form in --columns has chosen it over the others.
        overruled = FORMS if preferred == {"text"} else ("text", "input_ids", *CHATS) if preferred else ()
        for name, value in left.items():
            if name not in overruled:
                _account_for(name, value, record, remarks, whole_form={"prompt", "completion"} <= left.keys())
        if isinstance(record, Completion) and self.objective == "sft" and not record.completion.strip():
            remarks.add("a completion is empty, which teaches the model to say nothing")
        return record if wanted else Text("")


def _take_form(left: dict[str, Any], named: dict[str, Any], preferred: set[str], needs: str) -> Record:
    """Removes from `left` the columns of the form that --columns names, or else that says most about what to learn."""
    present = preferred or left.keys()
    if "input_ids" in present:
        return _tokens(left)
    for name in CHATS:
        if name in present:
            return _conversation(from_json(left.pop(name), list, name), 0, left)
    if {"chosen", "rejected"} <= left.keys() and "completion" not in left:
        raise BadRecord(
            "the record is a preference, with chosen and rejected; add --objective dpo or --objective reward. To learn "
            "the better answer alone, add --columns completion=chosen,rejected= (or messages=chosen,rejected= if "
            "chosen is the whole chat)"
        )
    if "completion" in present or ("prompt" in present and ("text" not in left or "prompt" in preferred)):
        left.pop("prompt", None), left.pop("completion", None)
        return _completion(named, left)
    if {"instruction", "output"} & present and "text" not in preferred and ("output" in left or "text" not in left):
        return _alpaca(named, left)
    if "text" in named:
        left.pop("text", None)
        return Text(_string(named, "text"))
    if any(name in named for name in FORMS) and not left:
        return Text("")
    held = name_some([f"{key}: {brief(value)}" for key, value in named.items()]) or "nothing"
    raise BadRecord(f"the record has {held}; give it {needs}")


def _account_for(name: str, value: Any, record: Record, remarks: set[str], whole_form: bool) -> None:
    """Refuses or remarks on a column that the record's form did not take, unless it says nothing new."""
    if (name == "label" and str(value).lower() == "true") or (name == "context" and isinstance(record, Text)):
        return
    if name in (*FORMS, *REASONING, "system", "system_prompt", "context") and isinstance(value, str):
        own = [text.strip() for text in _texts(record) if text.strip()]
        if any(value.strip() in text for text in own) or (name == "text" and all(text in value for text in own)):
            return
    if (
        name in ("text", "prompt")
        or (name == "completion" and whole_form)
        or (name in FORMS and isinstance(record, Tokens))
    ):
        remarks.add(f"its {name} is not learned, because it has another form too; choose one with --columns")
        return
    raise BadRecord(f"the record has {name}: {brief(value)}, {_UNPLACED[name]}, or ignore it with --columns {name}=")


def _texts(record: Record) -> Iterator[str]:
    if isinstance(record, Conversation):
        yield from (message.get(key, "") for message in record.messages for key in ("content", "reasoning_content"))
    elif not isinstance(record, Tokens):
        yield from filter(None, vars(record).values())


def _completion(named: dict[str, Any], left: dict[str, Any]) -> Record:
    """A prompt and its completion are a chat if either is a list of messages, which a CSV cell holds as JSON."""
    prompt, completion = named.get("prompt"), named.get("completion")
    if not (is_message_list(prompt) or isinstance(completion, list)):
        return Completion(_string(named, "prompt"), _string(named, "completion"))
    earlier, later = (
        from_json(named[name], list, name)
        if is_message_list(named.get(name))
        else [{"role": role, "content": _string(named, name)}]
        for name, role in (("prompt", "user"), ("completion", "assistant"))
    )
    return _conversation(earlier + later, len(earlier), left)


def _alpaca(named: dict[str, Any], left: dict[str, Any]) -> Conversation:
    question = "\n\n".join(_string(named, name) for name in ("instruction", "input") if name in left)
    if not question:
        raise BadRecord("the record has an output, but no instruction; give it one")
    for name in ("instruction", "input", "output"):
        left.pop(name, None)
    messages = []
    for pair in [*from_json(left.pop("history", []), list, "history"), [question, _string(named, "output")]]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord(f"history has {brief(pair)}; give it pairs of an instruction and an output")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return _conversation(messages, 0, left)


def _conversation(given: list[Any], first_trained: int, left: dict[str, Any]) -> Conversation:
    tools = parse_tools(left.pop("tools", None) or left.pop("functions", []))
    settings = from_json(left.pop("chat_template_kwargs", {}), dict, "chat_template_kwargs")
    parsed = [parse_message(message, number, tools) for number, message in enumerate(given, 1)]
    answered = any(message["role"] == "assistant" for message, _ in parsed[first_trained:])
    messages = [message for message, _ in parsed]
    trained = [index for index, (_, wanted) in enumerate(parsed) if wanted and index >= first_trained]
    answers = [message for message in messages if message["role"] == "assistant"]
    for name in REASONING:
        if name in left and len(answers) == 1 and "reasoning_content" not in answers[0]:
            if _string(left, name).strip() not in answers[0]["content"]:
                answers[0]["reasoning_content"] = left[name]
            del left[name]
    for name in ("system", "system_prompt"):
        if name in left:
            system = {"role": "system", "content": _string(left, name)}
            del left[name]
            if not messages or messages[0]["role"] != "system":
                messages, trained = [system, *messages], [index + 1 for index in trained]
            elif messages[0]["content"].strip() != system["content"].strip():
                raise BadRecord(f"the record has {name}, and another system message too; keep one")
    return Conversation(messages, trained, tools or None, dict(settings), answered)


def _tokens(left: dict[str, Any]) -> Tokens:
    columns = {}
    for name in ("input_ids", "labels", "attention_mask", *_MASKS):
        if name in left:
            values = from_json(left.pop(name), list, name)
            if not all(isinstance(value, int) and abs(value) < 2**62 for value in values):
                raise BadRecord(f"{name} is {brief(values)}; give it a list of whole numbers")
            columns[name] = np.array(values, np.int64)
            if len(values) != len(columns["input_ids"]):
                raise BadRecord(
                    f"{name} has {len(values)} values for {len(columns['input_ids'])} tokens; give one each"
                )
    tokens = columns.pop("input_ids")
    labels, real = columns.pop("labels", tokens), columns.pop("attention_mask", np.ones_like(tokens)) != 0
    for place in np.flatnonzero((labels != tokens) & (labels != -100) & real)[:1]:
        raise BadRecord(
            f"labels has {labels[place]} at position {place}, where input_ids has {tokens[place]}; give that token or "
            "-100, without shifting them"
        )
    trained = np.all([labels != -100, *columns.values()], axis=0)
    return Tokens(tokens[real], trained[real])


def _string(record: dict[str, Any], name: str) -> str:
    value = record.get(name)
    if not isinstance(value, str):
        if name not in record:
            raise BadRecord(
                f"{name} is missing, among {name_some(list(record))}; give it a string, or add --columns {name}=COLUMN"
            )
        raise BadRecord(f"{name} is {brief(value)}; give it a string")
    return value
