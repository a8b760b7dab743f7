"""What a record means: text, a conversation, or a prompt and its completion."""

import json
from dataclasses import dataclass
from typing import Any

from hpcddp.errors import name_some

COLUMNS = ("text", "messages", "prompt", "completion", "tools")
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


class BadRecord(Exception):
    """Says what is wrong and how to correct it. Whoever knows the file and line adds them."""


@dataclass
class Text:
    text: str


@dataclass
class Completion:
    prompt: str
    completion: str


@dataclass
class Conversation:
    messages: list[dict[str, Any]]
    trained: list[int]
    """The indices of the messages to learn."""
    tools: list[Any] | None = None


def parse_record(record: Any) -> Text | Completion | Conversation:
    """Where a record has several forms, the one that says most about what to learn wins."""
    if not isinstance(record, dict):
        raise BadRecord(f'the record is {_brief(record)}; write an object, such as {{"text": "..."}}')
    # A table has every column in every row, so null and empty mean absent wherever another form is there.
    filled = {name for name in COLUMNS if record.get(name) not in (None, "")}
    tools = _list(record["tools"], "tools") or None if "tools" in filled else None
    if "messages" in filled:
        return _conversation(_list(record["messages"], "messages"), 0, tools)
    prompt, completion = record.get("prompt"), record.get("completion")
    if isinstance(prompt, list) and isinstance(completion, list):
        return _conversation(prompt + completion, len(prompt), tools)
    if "completion" in filled or ("prompt" in filled and "text" not in filled):
        return Completion(_string(record, "prompt"), _string(record, "completion"))
    if "text" in record:
        return Text(_string(record, "text"))
    held = name_some([f"{key}: {_brief(value)}" for key, value in record.items()]) or "nothing"
    raise BadRecord(f"the record has {held}; give it text, or messages, or prompt and completion")


def _conversation(messages: list[Any], first_trained: int, tools: list[Any] | None) -> Conversation:
    messages = [_message(message, number) for number, message in enumerate(messages, 1)]
    answers = [index for index in range(first_trained, len(messages)) if messages[index]["role"] == "assistant"]
    if not answers:
        raise BadRecord("no message has the role assistant, so there is nothing to learn; add one or remove the record")
    return Conversation(messages, [index for index in answers if messages[index].get("weight") != 0], tools)


def _message(message: Any, number: int) -> dict[str, Any]:
    if not isinstance(message, dict) or "role" not in message:
        raise BadRecord(f'message {number} is {_brief(message)}; write {{"role": "user", "content": "..."}}')
    if message["role"] not in ROLES:
        raise BadRecord(f"message {number} has the role {_brief(message['role'])}; use one of {', '.join(ROLES)}")
    # Templates ask whether a key is present, and Parquet gives each message every key that any has.
    message = {key: value for key, value in message.items() if value is not None and value != []}
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRecord(f"the content of message {number} is {_brief(content)}; give it a string")
    return message | {"content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _string(record: dict[str, Any], name: str) -> str:
    value = record.get(name)
    if not isinstance(value, str):
        raise BadRecord(f"{name} is {_brief(value) if name in record else 'missing'}; give it a string")
    return value


def _list(value: Any, name: str) -> list[Any]:
    """A list, which a CSV cell holds as JSON."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, list):
        raise BadRecord(f"{name} is {_brief(value)}; give it a list, in JSON")
    return parsed


def _brief(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 50 else f"{text[:47]}..."
