"""Says which fields of a row hold its chat, and reads the one or two conversations in them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from raydl.core import arguments
from raydl.errors import ArgumentError, DataError
from raydl.text.conversation import ASSISTANT, Conversation, Message, messages_of

PAIR = ("chosen", "rejected")


class Layout(NamedTuple):
    """Names the field of the prompt, and those that go on from it: one, or two for a pair."""

    prompt: str | None
    endings: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return (self.prompt, *self.endings) if self.prompt else self.endings

    @property
    def is_pair(self) -> bool:
        return len(self.endings) == 2


# The first that fits a row is used.
_USUAL = (
    Layout(None, ("messages",)),
    Layout("prompt", PAIR),
    Layout("conversations", PAIR),
    Layout(None, PAIR),
    Layout(None, ("conversations",)),
    Layout("prompt", ("completion",)),
)


def layouts_for(field: object) -> tuple[Layout, ...]:
    """Returns those that a `field=` argument allows."""
    names = arguments.names("field", field)
    if names == ("messages",):
        return _USUAL
    if names == PAIR:
        return tuple(layout for layout in _USUAL if layout.is_pair)
    if len(names) == 1:
        return (Layout(None, names),)
    if len(names) in (2, 3):
        return (Layout(names[0], names[1:]),)
    raise ArgumentError(
        "field names the messages, or [prompt, completion], or [prompt, chosen, rejected], not "
        f"{field!r}."
    )


def family_of(layouts: tuple[Layout, ...]) -> tuple[Layout, ...]:
    """Returns those whose fields are used up. A row may store its chat in several usual ways."""
    return _USUAL if layouts[0] in _USUAL else layouts


def first_among(layouts: tuple[Layout, ...], names: Collection[str]) -> Layout:
    """Returns the first layout all of whose fields are among the names."""
    for layout in layouts:
        if all(name in names for name in layout.names):
            return layout
    wanted = ", or ".join(" and ".join(map(repr, layout.names)) for layout in layouts)
    raise ArgumentError(
        f"a chat is read from {wanted}, but there are only values for {arguments.listed(names)}. "
        "Name its fields with field=."
    )


def conversations_in(row: Mapping[str, Any], layout: Layout) -> list[Conversation]:
    """Returns the row's conversation, or its chosen and its rejected one."""
    if layout.prompt is None and not layout.is_pair:
        (name,) = layout.endings
        chats = [Conversation(messages_of(row[name], name))]
    else:
        prompt = _turns(row, layout.prompt, "user") if layout.prompt else []
        endings = [_turns(row, name, ASSISTANT) for name in layout.endings]
        chats = _continued(prompt, endings)
    if not all(chat.messages for chat in chats):
        raise DataError("it has no messages")

    system = row.get("system")
    if system and isinstance(system, str):
        return [_with_system(chat, system) for chat in chats]
    return chats


def _turns(row: Mapping[str, Any], name: str, role: str) -> list[Message]:
    if isinstance(row[name], str):
        return [{"role": role, "content": row[name]}]
    return messages_of(row[name], name)


def _continued(prompt: list[Message], endings: list[list[Message]]) -> list[Conversation]:
    are_whole = all(ending and ending[0]["role"] in ("system", "user") for ending in endings)
    if len(endings) == 2 and are_whole:  # Each repeats the prompt, which is all that they share.
        chosen, rejected = endings
        last = min(len(chosen), len(rejected)) - 1
        shared = next((place for place in range(last) if chosen[place] != rejected[place]), last)
        return [Conversation(ending, shared) for ending in endings]
    if not prompt:
        raise DataError("it has no prompt. Name it, as in field=['question', 'chosen', 'rejected']")
    if are_whole and endings[0][: len(prompt)] == prompt:
        return [Conversation(endings[0], len(prompt))]
    if prompt[-1]["role"] == ASSISTANT and any(
        ending[0]["role"] == ASSISTANT for ending in endings if ending
    ):
        raise DataError("its prompt already ends with an answer of the assistant")
    return [Conversation(prompt + ending, len(prompt)) for ending in endings]


def _with_system(chat: Conversation, system: str) -> Conversation:
    if chat.messages[0]["role"] == "system":
        return chat
    return Conversation([{"role": "system", "content": system}, *chat.messages], chat.context + 1)
