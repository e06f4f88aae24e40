"""Writes a conversation as the text that a model trains on, with the spans that the loss covers."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raydl.errors import ArgumentError, DataError
from raydl.text.answers import Answers
from raydl.text.conversation import ASSISTANT, Conversation
from raydl.text.dialect import Dialect
from raydl.text.encoder import Span
from raydl.text.template import Template

_MOST_VARIANTS = 64


class _Variant(NamedTuple):
    """One template with one set of variables, and what trials have shown about it."""

    template: Template
    dialect: Dialect
    answers: Answers | None  # None if all tokens are trained on.


class ChatFormat:
    """A tokenizer's templates. The one named "tool_use", if any, writes the chats with tools."""

    def __init__(
        self,
        sources: Mapping[str, str],
        variables: Mapping[str, object],
        date: datetime.date | None,
        train_on: str,
        added_tokens: Sequence[str],
    ) -> None:
        self._sources = sources
        self._variables = variables
        self._date = date
        self._train_on = train_on
        self._added_tokens = added_tokens
        self._variants: dict[tuple[str, str], _Variant] = {}
        template, dialect, _ = self._variant("default", {})
        # The special tokens with which the template begins a chat or a turn.
        text = template.render([dialect.message("user", "Hello")]).text
        self.openings = tuple(token for token in added_tokens if token.strip() and token in text)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_variants": {}}  # Compiled templates cannot be pickled.

    def write(
        self, chat: Conversation, tools: list[Any] | None, variables: Mapping[str, object]
    ) -> tuple[str, list[Span] | None]:
        """Returns the text, and the spans to train on or `None` for all of it."""
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        template, dialect, answers = self._variant(name, variables)
        if tools and "tools" not in template.variable_names:
            raise DataError(
                "it has tools, which the chat template leaves out. Give a chat_template= that "
                "writes them, or tools=None if the messages describe them"
            )
        messages = list(map(dialect.adapted, chat.messages))
        whole = template.render(messages, tools)
        if answers is None:
            return whole.text, None

        places = chat.answers()
        if not places:
            roles = ", ".join(message["role"] for message in messages[chat.context :])
            raise DataError(f"it has no message of the assistant to train on, among [{roles:.80}]")
        if self._train_on == "last":
            places = places[-1:]
        return whole.text, answers.locate(whole, messages, tools, places)

    def check_against(self, tokenizer: Any) -> None:
        """Refuses a Transformers tokenizer whose class writes chats in a way of its own."""
        template, dialect, _ = self._variant("default", {})
        if "strftime_now" in template.source:
            return
        chat = [dialect.message("user", "Hello"), dialect.message(ASSISTANT, "Hi")]
        ours = template.render(chat).text
        theirs = tokenizer.apply_chat_template(
            chat, chat_template=template.source, tokenize=False, **self._variables
        )
        if ours != theirs:
            raise ArgumentError(
                f"{type(tokenizer).__name__}.apply_chat_template writes {theirs!r:.200}, but its "
                f"template alone gives {ours!r:.200}. Call it in a preprocess function of your own."
            )

    def _variant(self, name: str, variables: Mapping[str, object]) -> _Variant:
        key = (name, json.dumps(variables) if variables else "")
        if key not in self._variants:
            if len(self._variants) == _MOST_VARIANTS:
                self._variants.clear()
            template = Template(self._sources[name], {**self._variables, **variables}, self._date)
            dialect = Dialect(template)
            answers = None
            if self._train_on != "all":
                answers = Answers(template, dialect, self._added_tokens)
            self._variants[key] = _Variant(template, dialect, answers)
        return self._variants[key]
