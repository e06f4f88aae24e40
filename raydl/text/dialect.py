"""Brings messages into the forms that a template understands, as trial runs show them.

Given another form, many templates raise nothing. They write an empty turn, Python's `repr` of a
list, or a call's arguments in two layers of quotes.
"""

from __future__ import annotations

import json
from typing import Any

from raydl.errors import ArgumentError, DataError
from raydl.text.conversation import ASSISTANT, Message, has_parts, parsed
from raydl.text.template import Template

_WORD = "Qzxj"  # No template has it.
_ROLES = ("system", "user", ASSISTANT, "tool")
_CALL_ID = "call00001"  # Mistral's templates ask for nine characters.


class Dialect:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._prefers_parts = False
        self._check_that_it_renders()
        text = {role for role in _ROLES if self._shows(role, _WORD)}
        parts = {role for role in _ROLES if self._shows(role, _as_parts(_WORD))}
        self._only_text = text - parts
        self._only_parts = parts - text
        self._knows_calls = "tool_calls" in template.source
        as_text = self._shows_arguments(json.dumps({"key": _WORD}))
        as_record = self._shows_arguments({"key": _WORD})
        self._parses_arguments = as_record and not as_text
        self._writes_arguments = as_text and not as_record

    def message(self, role: str, text: str) -> Message:
        """Makes a message for a trial."""
        return {"role": role, "content": _as_parts(text) if self._prefers_parts else text}

    def adapted(self, message: Message) -> Message:
        role = message["role"]
        content = message.get("content")
        if isinstance(content, str):
            if role in self._only_parts:
                message = message | {"content": _as_parts(content)}
        elif has_parts(content) and (role if role in _ROLES else "user") in self._only_text:
            message = message | {"content": _as_text(message["content"], role)}
        if "tool_calls" not in message:
            return message
        if not self._knows_calls:
            raise DataError(
                "it has tool calls, which the chat template leaves out. Give a chat_template= "
                "that writes them"
            )
        return message | {"tool_calls": list(map(self._adapted_call, message["tool_calls"]))}

    def _adapted_call(self, call: Any) -> Any:
        if isinstance(call, str):
            call = parsed(call, "tool_calls")
        if not isinstance(call, dict):
            raise DataError(f"'tool_calls' must hold records, not {call!r:.60}")
        if "function" in call:
            return call | {"function": self._adapted_call(call["function"])}
        arguments = call.get("arguments")
        if self._parses_arguments and isinstance(arguments, str):
            return call | {"arguments": parsed(arguments or "{}", "arguments")}
        if self._writes_arguments and isinstance(arguments, dict):
            return call | {"arguments": json.dumps(arguments, ensure_ascii=False)}
        return call

    def _check_that_it_renders(self) -> None:
        if self._shows("user", _WORD):
            return
        chat = [self.message("user", "a"), self.message(ASSISTANT, "b")]
        self._prefers_parts = True
        if self._shows("user", _as_parts(_WORD)):
            return
        try:
            self._template.render(chat)
        except DataError as error:
            raise ArgumentError(f"Given a question and an answer, {error}") from None
        raise ArgumentError("The chat template does not write the content of `messages`.")

    def _shows(self, role: str, content: object) -> bool:
        """Tells whether the text of such content comes out, and nothing of its structure."""
        chat = [self.message("user", "a"), self.message(ASSISTANT, "b")]
        tried = {"role": role, "content": content}
        if role == "tool":
            results = [tried | {"name": "f", "tool_call_id": _CALL_ID}]
            chats = [[chat[0], call, *results] for call in (self._calling({}), self._calling("{}"))]
        elif role == "system":
            chats = [[tried, chat[0]]]
        else:
            chats = [[tried if each["role"] == role else each for each in chat]]
        texts = map(self._text_of, chats)
        return any(
            _WORD in text and "'text'" not in text and '"text"' not in text for text in texts
        )

    def _shows_arguments(self, arguments: object) -> bool:
        text = self._text_of([self.message("user", "a"), self._calling(arguments)])
        return _WORD in text and '\\"key' not in text and "{'key'" not in text

    def _calling(self, arguments: object) -> Message:
        function = {"name": "f", "arguments": arguments}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        return self.message(ASSISTANT, "") | {"tool_calls": [call]}

    def _text_of(self, messages: list[Message]) -> str:
        try:
            return self._template.render(messages).text
        except DataError:
            return ""


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _as_text(parts: list[dict[str, Any]], role: str) -> str:
    for part in parts:
        if not isinstance(part.get("text"), str):
            raise DataError(
                f"a message has a part of type {part['type']!r}, but the chat template takes only "
                f"text from the {role}"
            )
    return "".join(part["text"] for part in parts)
