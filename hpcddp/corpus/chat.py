"""A conversation as passages of text, in which each of the assistant's turns follows the prompt that it has in use.

One passage holds as many turns as the chat template allows. Where it rewrites earlier turns, each takes its own.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from hpcddp.corpus.parts import require_message, require_tools, with_markers
from hpcddp.corpus.records import CUT, BadRecord, Conversation, Message
from hpcddp.corpus.template import ChatTemplate
from hpcddp.corpus.turns import find_turn, split_reasoning

# A turn is found by rendering all before it. So that time grows only with its length, a longer chat goes in parts.
SHORT_CHAT = 32  # messages
_EXCHANGES_IN_PART = 4


class Passage(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # where the text to learn starts and stops


class Chats:
    """`overflows` says whether a text fills the context, so that nothing after it needs to be written."""

    def __init__(self, tokenizer: Any, overflows: Callable[[str], bool]) -> None:
        self._overflows = overflows
        self._template = lru_cache(64)(lambda settings: ChatTemplate(tokenizer, json.loads(settings)))
        self._require_shape = lru_cache(1024)(self._write_shape)

    def template(self, settings: dict[str, Any]) -> ChatTemplate:
        return self._template(json.dumps(settings, default=str))

    def passages(self, conversation: Conversation, remarks: set[str]) -> Iterator[Passage]:
        """What its author may not have meant is added to `remarks`."""
        template = self.template(conversation.settings)
        messages = [self._cleaned(template, message, remarks) for message in conversation.messages]
        conversation = replace(conversation, messages=messages)
        if len(messages) > SHORT_CHAT:
            turns = len(conversation.trained)
            conversation = self._beginning(template, conversation)
            remarks.update([CUT] if len(conversation.trained) < turns else [])
        stitched = self._stitched(template, conversation, remarks) if len(conversation.messages) > SHORT_CHAT else None
        last = None
        for passage in [stitched] if stitched else self._checked(template, conversation, remarks):
            if last is not None:
                yield last
            last = passage
        if last is not None:
            # The last passage goes on to the end of the chat's text, as it does when transformers renders the chat.
            whole = ""
            with suppress(BadRecord):
                whole = template.render(conversation.messages, conversation.tools)
            yield last._replace(text=whole) if whole.startswith(last.text) else last

    def whole(self, conversation: Conversation, remarks: set[str]) -> Passage:
        """The chat as a model that scores it is given it."""
        template = self.template(conversation.settings)
        messages = [self._cleaned(template, message, remarks) for message in conversation.messages]
        text = template.render(messages, conversation.tools)
        require_tools(conversation.tools, text)
        for number, given in enumerate(messages, 1):
            message, _ = split_reasoning(template, given)
            message = message | {"content": template.commands.sub(" ", message["content"])}
            require_message(message, number, text, with_reasoning=number == len(messages))
        return Passage(text, [(0, len(text))])

    def _cleaned(self, template: ChatTemplate, message: Message, remarks: set[str]) -> Message:
        """The message without an end token of its own, which the template would double."""
        content, tokenizer = message["content"], template.tokenizer
        ends = {template.ending.stop, tokenizer.eos_token} - {None}
        while message["role"] == "assistant" and (found := [end for end in ends if content.rstrip().endswith(end)]):
            content = content.rstrip().removesuffix(found[0])
        for token in ends | {tokenizer.bos_token} - {None}:
            if token in content:
                remarks.add(f"a message has {token} in its text, which is read as that token and not as characters")
        if message["role"] == "assistant" and not content.strip() and "tool_calls" not in message:
            remarks.add("an answer is empty, which teaches the model to say nothing")
        message = message | {"content": content}
        split, inline = split_reasoning(template, message)
        return message if inline else split

    def _beginning(self, template: ChatTemplate, conversation: Conversation) -> Conversation:
        """The chat without the later exchanges that cannot fit the context."""
        enough = SHORT_CHAT // 2
        for border in _borders(conversation.messages):
            if border >= enough:
                messages, enough = conversation.messages[:border], 2 * border
                if self._overflows(template.render([*messages, conversation.messages[border]], conversation.tools)):
                    trained = [index for index in conversation.trained if index < border]
                    return replace(conversation, messages=conversation.messages[: border + 1], trained=trained)
        return conversation

    def _stitched(self, template: ChatTemplate, conversation: Conversation, remarks: set[str]) -> Passage | None:
        """A long chat as one passage, from parts that overlap by an exchange. None if they do not add up to it."""
        messages = conversation.messages
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        head = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        borders = [head, *(border for border in _borders(messages) if border < answers[-1]), answers[-1] + 1]
        pieces, spans, length = [], [], 0
        try:
            for first in range(0, len(borders) - 1, _EXCHANGES_IN_PART):
                start, stop = borders[max(0, first - 1)], borders[min(first + _EXCHANGES_IN_PART, len(borders) - 1)]
                part = messages[:head] + messages[start:stop]
                own = [index for index, message in enumerate(part) if message["role"] == "assistant"]
                (text, found), *more = self._checked(
                    template, replace(conversation, messages=part, trained=own), remarks
                )
                if more:
                    return None
                known = sum(index < head + borders[first] - start for index in own) if first else 0
                cut = found[known - 1][1] if known else 0
                spans += [(start + length - cut, stop + length - cut) for start, stop in found[known:]]
                pieces.append(text[cut:])
                length += len(text) - cut
            last = find_turn(template, messages[: answers[-1]], messages[answers[-1]], conversation.tools)
        except BadRecord:  # which the whole chat raises again, with the message's true number
            return None
        trained = set(conversation.trained)
        passage = Passage("".join(pieces), [span for index, span in zip(answers, spans) if index in trained])
        return passage if passage.text == last.prompt + last.written else None

    def _checked(self, template: ChatTemplate, conversation: Conversation, remarks: set[str]) -> Iterator[Passage]:
        self._require_shape(json.dumps(vars(with_markers(conversation)), default=str))
        return _passages(template, conversation, remarks)

    def _write_shape(self, shape: str) -> None:
        conversation = Conversation(**json.loads(shape))
        for _ in _passages(self.template(conversation.settings), conversation, set()):
            pass


def _passages(template: ChatTemplate, conversation: Conversation, remarks: set[str]) -> Iterator[Passage]:
    """Refuses a conversation of which a part would be in no prompt and in no turn."""
    messages, passage, checked = conversation.messages, Passage("", []), 0
    for index in conversation.trained:
        turn = find_turn(template, messages[:index], messages[index], conversation.tools)
        if not checked:
            require_tools(conversation.tools, turn.prompt)
        for earlier in range(checked, index):
            message, _ = split_reasoning(template, messages[earlier])
            message = message | {"content": template.commands.sub(" ", message["content"])}
            require_message(message, earlier + 1, turn.prompt, with_reasoning=False)
        require_message(turn.message, index + 1, turn.written, with_reasoning=True)
        checked = index + 1
        for name, on in turn.switch.items():
            remarks.add(
                f"an answer {'with' if on else 'without'} reasoning is learned after the prompt that the template "
                f"writes for {name}={on}; ask the tuned model in that way"
            )
        if not turn.prompt.startswith(passage.text):
            yield passage
            passage = Passage("", [])
        text = turn.prompt + turn.written
        passage = Passage(text, [*passage.spans, (len(turn.prompt), len(text))])
    if passage.spans:
        yield passage


def _borders(messages: list[Message]) -> Iterator[int]:
    """Where the user speaks again after an answer."""
    roles = [message["role"] for message in messages]
    return (index for index in range(1, len(roles)) if (roles[index - 1], roles[index]) == ("assistant", "user"))
