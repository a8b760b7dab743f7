"""A preference's columns as two records, which differ in their answer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hpcddp.corpus.records import CHATS, BadRecord, Conversation, Pair, Record, Tokens, from_json, is_message_list

SIDES = ("chosen", "rejected")


def parse_pair(named: dict[str, Any], parse: Callable[[dict[str, Any]], Record], remarks: set[str]) -> Pair:
    """`parse` reads the columns of one ordinary record. The prompt may have any form, or be a part of both sides."""
    given = {name: value for name, value in named.items() if value not in (None, "", [], "[]")}
    sides = [_as_messages(named[name], name) for name in SIDES]
    if isinstance(sides[0], list) != isinstance(sides[1], list):
        raise BadRecord("one of chosen and rejected is a text and the other is messages; give both the same form")
    rest = {name: value for name, value in given.items() if name not in SIDES}
    chosen, rejected = (parse(columns) for columns in _columns(rest, sides))
    if isinstance(chosen, Tokens) or isinstance(rejected, Tokens):
        raise BadRecord("the pair has input_ids, which belong to neither side; ignore them with --columns input_ids=")
    if chosen == rejected:
        remarks.add("chosen and rejected are the same, so the pair teaches nothing")
    if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
        chosen, rejected = _after_parting(chosen, rejected), _after_parting(rejected, chosen)
    return Pair(chosen, rejected)


def _as_messages(side: Any, name: str) -> Any:
    """LLaMA-Factory gives a side as one message."""
    return [side] if isinstance(side, dict) else from_json(side, list, name) if is_message_list(side) else side


def _columns(rest: dict[str, Any], sides: list[Any]) -> list[dict[str, Any]]:
    """Each side's columns. Many data sets repeat the prompt, or the chosen chat, beside two whole chats."""
    are_chats, rest = isinstance(sides[0], list), dict(rest)
    for name in (name for name in (*CHATS, "prompt") if name in rest and are_chats):
        earlier = _as_messages(rest[name], name)
        if earlier == sides[0] or all(_begins_with(side, earlier) for side in sides):
            del rest[name]
    for name in (name for name in CHATS if name in rest):
        earlier = from_json(rest[name], list, name)
        answers = sides if are_chats else [[{"role": "assistant", "content": side}] for side in sides]
        return [rest | {name: earlier + answer} for answer in answers]
    place = "completion" if "prompt" in rest else "output" if "instruction" in rest else None
    for name in ("question", "query") if place is None and not are_chats else ():
        if isinstance(rest.get(name), str) and rest[name].strip() not in str(sides[0]):
            raise BadRecord(
                f"the pair has no prompt, and its {name} would not be read; add --columns instruction={name} for a "
                f"chat, or prompt={name} for bare text"
            )
    is_bare = place == "completion" and not are_chats and not is_message_list(rest["prompt"])
    for name in ("system", "system_prompt") if is_bare else ():
        if name in rest and str(rest[name]).strip() not in str(rest["prompt"]):
            raise BadRecord(
                f"the pair has {name}, which a prompt of bare text has no place for; make it a chat with --columns "
                f"instruction=COLUMN in place of prompt, or ignore it with --columns {name}="
            )
    place = place or ("messages" if are_chats else "text")
    if place in rest:
        raise BadRecord(f"the pair has {place} beside chosen and rejected; ignore it with --columns {place}=")
    return [rest | {place: side} for side in sides]


def _begins_with(side: list[Any], prompt: Any) -> bool:
    if isinstance(prompt, list):
        return side[: len(prompt)] == prompt and len(side) > len(prompt)
    return any(isinstance(message, dict) and prompt in message.values() for message in side[:-1])


def _after_parting(own: Conversation, other: Conversation) -> Conversation:
    """The answers that both chats begin with are a part of the prompt."""
    same = next((at for at, both in enumerate(zip(own.messages, other.messages)) if both[0] != both[1]), None)
    same = min(len(own.messages), len(other.messages)) - 1 if same is None else same
    return replace(own, trained=[index for index in own.trained if index >= same] or own.trained[-1:])
