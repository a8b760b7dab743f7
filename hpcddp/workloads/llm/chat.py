"""A conversation as the model's chat template writes it, and where in that text the assistant speaks.

Few templates mark the assistant's turns, and many write a turn differently once another follows it. So a turn is found
by writing the whole conversation again with a marker for that turn's content, and seeing what changed.
"""

import logging
import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import Any

from hpcddp.workloads.llm.records import BadRecord, Conversation

log = logging.getLogger(__name__)

_MARKER = "Zq7marker7qZ"
# Llama's templates otherwise write today's date, and nodes or a resumed run would get different tokens.
_DATE = "26 Jul 2024"


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._special = _any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        messages = [{"role": role, "content": _MARKER} for role in ("user", "assistant") * 2]
        parts = self._render(messages).split(_MARKER)
        if len(parts) != len(messages) + 1:
            raise BadRecord("the chat template does not write each message once; give another with --chat-template")
        opening, between, closing = parts[0], parts[2], parts[4]
        self._has_header = self._render(messages[:1], header=True) != self._render(messages[:1])
        self._endings = [self._through_token(closing) or closing.strip()]
        # Between turns there may be another end token, or only the one that begins the user's turn.
        tokens = self._special.findall(between)
        if len(tokens) > 1 or (tokens and tokens[0] not in opening):
            self._endings.append(self._through_token(between))
        end = tokenizer.eos_token
        if end and end in closing and end in between:  # it follows a token that closes the content
            self._endings.append(closing[: closing.index(end) + len(end)].strip())
        if not self._endings[0]:
            log.warning("the chat template puts no end token after the assistant's turn, so none is learned there.")
        self._ending = re.compile(rf"\s*(?:{_any_of(self._endings).pattern})")

    def spans(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the start and stop of each turn to learn, from after its header through its end token."""
        text = self._render(conversation.messages, conversation.tools)
        return text, [self._span(conversation, index, text) for index in conversation.trained]

    def _span(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        messages, tools = conversation.messages, conversation.tools
        message, earlier = messages[index], messages[:index]
        marked = self._render([*earlier, message | {"content": _MARKER}, *messages[index + 1 :]], tools)
        before, found, after = marked.partition(_MARKER)
        prompt = self._render(earlier, tools, header=True) if earlier and self._has_header else None
        if prompt is not None and text.startswith(prompt):
            start = len(prompt)  # all that the model itself would have to write, such as its reasoning
        else:
            if not found:  # beside tool calls, some templates leave out the content
                plain = {"role": "assistant", "content": _MARKER}
                before = self._render([*earlier, plain, *messages[index + 1 :]], tools).partition(_MARKER)[0]
            start = len(commonprefix([before, text]))
        stop = max(start, len(text) - len(commonprefix([after[::-1], text[::-1]]))) if found else start
        if "tool_calls" in message:
            return start, self._end_of_calls(conversation, index, text, start, stop)
        if not found:
            raise _unclear(index)
        ending = self._ending.match(text, stop)
        return start, ending.end() if ending else stop

    def _end_of_calls(self, conversation: Conversation, index: int, text: str, start: int, content_stop: int) -> int:
        """Refuses a turn that would leave out its calls, or take in the tool's reply."""
        messages, tools = conversation.messages, conversation.tools

        def place_of(number: int, change: dict[str, Any]) -> int:
            changed = [*messages[:number], messages[number] | change, *messages[number + 1 :]]
            return len(commonprefix([self._render(changed, tools), text]))

        # A call may have an end token of its own, which is the last thing written if the conversation stops there.
        so_far = self._render(messages[: index + 1], tools).rstrip()
        if text.startswith(so_far):
            stop = len(so_far)
        else:
            endings = _any_of([*self._endings, *self._special.findall(so_far)[-1:]])
            ending = endings.search(text, content_stop)
            stop = ending.end() if ending else start
        call = place_of(index, {"tool_calls": _renamed(messages[index]["tool_calls"])})
        reply = place_of(index + 1, {"content": _MARKER}) if index + 1 < len(messages) else len(text)
        if not start <= call < stop <= reply:
            raise _unclear(index)
        return stop

    def _through_token(self, text: str) -> str:
        token = self._special.search(text)
        return text[: token.end()].strip() if token else ""

    def _render(self, messages: list[dict[str, Any]], tools: list[Any] | None = None, header: bool = False) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tools=tools, add_generation_prompt=header, tokenize=False, date_string=_DATE
                )
            )
        except Exception as error:  # a template is a small program, and fails in any way
            raise BadRecord(
                f"the chat template fails on it ({error}); correct the record, or give another --chat-template"
            ) from None


def _renamed(value: Any) -> Any:
    """Tool calls with the marker for their names."""
    if isinstance(value, dict):
        return {key: _MARKER if key == "name" else _renamed(item) for key, item in value.items()}
    return list(map(_renamed, value)) if isinstance(value, list) else value


def _unclear(index: int) -> BadRecord:
    return BadRecord(
        f"the chat template does not write all of message {index + 1} as a turn of its own, so it cannot be learned; "
        "give another template with --chat-template, or remove the record"
    )


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the strings, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(filter(None, strings), key=len, reverse=True))) or "(?!)")
