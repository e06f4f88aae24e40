"""Reads the ways in which data sets store a chat, and gives messages as templates take them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from raydl.errors import DataError

Message = dict[str, Any]
ASSISTANT = "assistant"

_SHAREGPT_ROLES = {
    "system": "system",
    "function_call": ASSISTANT,
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "assistant", "chatgpt", "model", "bing", "bard"], ASSISTANT),
    **dict.fromkeys(["tool", "observation", "function_response"], "tool"),
}
_NAMES_OF_REASONING = ("reasoning_content", "thinking", "reasoning")
_MAY_BE_NULL_IN_A_SCHEMA = ("default", "const")
_SCALARS = (str, int, float, bool, type(None))


class Conversation(NamedTuple):
    """A chat to train on. The first `context` messages are only its prompt."""

    messages: list[Message]
    context: int = 0

    def answers(self) -> list[int]:
        """Returns the places of the assistant's messages to train on."""
        return [
            place
            for place, message in enumerate(self.messages)
            if message["role"] == ASSISTANT and place >= self.context and message.get("weight") != 0
        ]


def messages_of(stored: object, field: str) -> list[Message]:
    """Returns new messages of plain values, given a list of messages, one alone, or JSON text."""
    listed = _as_list(stored, field)
    is_filled = is_filled_with_nulls(listed)
    return [_message(each, field, is_filled) for each in listed]


def is_filled_with_nulls(stored: object) -> bool:
    """Tells whether the messages have been in a table, which gives all records the same keys.

    Then a null among a call's arguments is only another call's key. Otherwise it was meant.
    """
    if not isinstance(stored, list | tuple | np.ndarray):
        return False
    return all(isinstance(each, Mapping) and "tool_calls" in each for each in stored) and any(
        each["tool_calls"] is None or not len(each["tool_calls"]) for each in stored
    )


def tools_of(stored: object, field: str, is_filled: bool = False) -> list[Any] | None:
    """Returns the tools' schemas, given as a list or as JSON text."""
    if stored is None or (isinstance(stored, str) and not stored.strip()):
        return None
    if isinstance(stored, str):
        tools = _as_list(stored, field)
    else:
        kept = () if is_filled else _MAY_BE_NULL_IN_A_SCHEMA
        tools = without_nulls(plain(_as_list(stored, field)), kept)
    tools = [parsed(each, field) if isinstance(each, str) else each for each in tools]
    if not all(isinstance(each, dict) for each in tools):
        raise DataError(f"{field!r} must hold the JSON schemas of tools, not {stored!r:.80}")
    return tools or None


def plain(value: Any) -> Any:
    """Copies a value as JSON's types. A template is foreign code, and gets no other object."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {plain(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim < 3):
        return plain(value.tolist())
    if isinstance(value, str):
        return "".join(value)
    return f"<{type(value).__name__}>"


def without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """Drops the keys whose value is null, at any depth, unless they are `kept`."""
    if isinstance(value, list):
        return [without_nulls(item, kept) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: without_nulls(item, kept)
        for name, item in value.items()
        if item is not None or name in kept
    }


def parsed(text: str, field: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise DataError(f"{field!r} holds {text!r:.60}, which is not JSON") from None


def has_parts(content: object) -> bool:
    """Tells a list of parts, such as text and images, from a tool's result that is a list."""
    return isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    )


def _as_list(stored: object, field: str) -> list[Any]:
    if isinstance(stored, str) and stored.lstrip().startswith(("[", "{")):
        stored = parsed(stored, field)
    if isinstance(stored, Mapping):
        return [stored]
    if isinstance(stored, list | tuple | np.ndarray):
        return list(stored)
    raise DataError(f"{field!r} must hold a list of records, not {stored!r:.60}")


def _message(stored: Any, field: str, is_filled: bool) -> Message:
    if type(stored) is dict and len(stored) == 2:  # Nearly all are like this.
        role = stored.get("role")
        content = stored.get("content")
        if type(role) is str and type(content) is str:
            return {"role": role, "content": content}

    if not isinstance(stored, Mapping):
        raise DataError(f"{field!r} must hold messages, not {stored!r:.60}")
    message = {name: plain(value) for name, value in stored.items() if value is not None}
    if is_filled:
        message = without_nulls(message)
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message, field)
    if not isinstance(message.get("role"), str):
        raise DataError(f"a message in {field!r} has no 'role' or 'from': {stored!r:.80}")

    content = message.get("content", "")
    if has_parts(content):
        message["content"] = without_nulls(content)
    elif not isinstance(content, str) and message["role"] in ("system", "user", ASSISTANT):
        raise DataError(f"a message's content is {content!r:.60}, not a string or a list of parts")
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    for name in _NAMES_OF_REASONING:
        if name in message:  # Templates differ in the name that they read.
            message["reasoning_content"] = message[name]
            message.setdefault("thinking", message[name])
            break
    if not message.keys() & {"content", "tool_calls", "tool_responses", "thinking", "tools"}:
        raise DataError(f"a message in {field!r} has no content: {stored!r:.80}")
    return message


def _from_sharegpt(message: Message, field: str) -> Message:
    speaker = message.pop("from")
    role = _SHAREGPT_ROLES.get(str(speaker).lower())
    if role is None:
        raise DataError(
            f"a message in {field!r} is from {speaker!r}, not from one of "
            f"{', '.join(_SHAREGPT_ROLES)}"
        )
    if "value" in message:
        message["content"] = message.pop("value")
    if speaker == "function_call":
        calls = _as_list(message.get("content"), field)
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        message["content"] = ""
    return {"role": role, **message}
