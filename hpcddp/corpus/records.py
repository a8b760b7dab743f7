"""The kinds of record that every form of data becomes."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Message = dict[str, Any]
Label = str | float  # a class's name, or a number
ObjectiveName = Literal["sft", "dpo", "reward", "classify"]
OF_PAIRS = ("dpo", "reward")
SCORED = ("reward", "classify")  # the objectives whose model gives a text numbers, in place of next tokens
CHATS = ("messages", "conversations", "conversation")
_MESSAGE_LIST = re.compile(r'\s*\[\s*\{.*"(role|from)"\s*:.*\}\s*\]\s*', re.DOTALL)
CUT = "cut"  # the remark on a record of which something to learn lies past the context


class BadRecord(Exception):
    """Says what is wrong and how to correct it. Whoever knows the file and line adds them."""


class ClassName(str):
    """A value of a column that has a list of classes, as a ClassLabel of `datasets` has."""

    classes: tuple[str, ...]


@dataclass
class Text:
    text: str
    text_pair: str | None = None
    """A second text, which a classifier reads beside the first."""


@dataclass
class Completion:
    prompt: str
    completion: str


@dataclass
class Conversation:
    messages: list[Message]
    """Each has a string as `content`, and may have `reasoning_content` and `tool_calls` with parsed arguments."""
    trained: list[int]
    """The indices of the messages to learn."""
    tools: list[Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template."""
    answered: bool = True
    """Whether the assistant speaks after the prompt."""


@dataclass
class Tokens:
    tokens: np.ndarray
    trained: np.ndarray


Record = Text | Completion | Conversation | Tokens


@dataclass
class Pair:
    chosen: Record
    rejected: Record


@dataclass
class Labelled:
    record: Record
    label: Any


def is_message_list(value: Any) -> bool:
    """Whether the value is a list, or a CSV cell that holds messages as JSON."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_MESSAGE_LIST.fullmatch(value)))


def brief(value: Any) -> str:
    """The start of a value, for a message."""
    text = json.dumps(value[:60] if isinstance(value, str | list) else value, default=repr)
    return text if len(text) <= 50 else f"{text[:47]}..."


def from_json(value: Any, kind: type, name: str) -> Any:
    """A list or an object, which a CSV cell and OpenAI's tool calls hold as JSON text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        raise BadRecord(f"{name} is {brief(value)}; give it {'a list' if kind is list else 'an object'}, in JSON")
    return parsed
