"""Finds the characters that the assistant writes in a rendered chat.

An answer begins where the prompt for it ends, and it ends with its end-of-turn token. Three
things can tell where that is, in this order:

1. The template's own `{% generation %}` marks.
2. What the template's loop has written for the message, less the header that prompts an answer.
3. The chat rendered up to the message and with it, if the whole text begins with both.

None of them searches for a message's content, which may be trimmed, rewritten or repeated.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

from raydl.errors import ArgumentError, DataError
from raydl.text.conversation import ASSISTANT, Message
from raydl.text.dialect import Dialect
from raydl.text.encoder import Span
from raydl.text.template import Rendered, Template, Turn

_WORDS = ("Qzxa", "Qzxb", "Qzxc", "Qzxd")  # The contents of a trial chat of two rounds.
_MOVABLE_ROLES = ("system", "developer")  # Templates write these elsewhere, or in another turn.
_HALF_A_TAG = re.compile(r"<[^<>]*$")
_WAY_OUT = (
    "Give a chat_template= with {% generation %} and {% endgeneration %} around what the assistant "
    'writes, or use train_on="all"'
)


class Answers:
    """Locates answers in the texts of one template. It learns the template's ways from a trial."""

    def __init__(self, template: Template, dialect: Dialect, added_tokens: Sequence[str]) -> None:
        self._template = template
        longest_first = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        self._added_tokens = tuple(longest_first)
        self._follows_loops = False
        self._prompt = ""  # What the template appends to ask for an answer.
        self._header = ""  # The part of that which earlier answers begin with too.
        self._closes_turns = True  # If not, the token that begins the next turn ends an answer.
        if template.has_marks:
            return

        roles = ("user", ASSISTANT) * 2
        trial = list(map(dialect.message, roles, _WORDS))
        try:
            self._learn(trial)
            if self._follows_loops and not self._is_right_about(trial):
                self._follows_loops = False
            is_right = self._is_right_about(trial)
        except DataError as error:
            raise ArgumentError(f"Given two questions and answers, {error}. {_WAY_OUT}.") from None
        if not is_right:
            raise ArgumentError(f"The chat template's turns cannot be located. {_WAY_OUT}.")

    def locate(
        self, whole: Rendered, messages: list[Message], tools: list[Any] | None, places: list[int]
    ) -> list[Span]:
        """Returns the spans of the assistant's messages at these places."""
        answers = [place for place, each in enumerate(messages) if each["role"] == ASSISTANT]
        if self._template.has_marks:
            return self._marked(whole, messages, tools, places, answers)

        turns = dict(zip(answers, self._turns_of_answers(whole, messages), strict=False))
        spans = []
        for place in places:
            span = self._within(turns[place], whole.text) if turns else None
            span = span or self._between_prefixes(whole.text, messages, tools, place)
            if span is None:
                raise DataError(
                    f"message {place} cannot be located in the chat template's text. {_WAY_OUT}"
                )
            spans.append(self._to_end_of_turn(span, whole.text))
        return spans

    def _learn(self, trial: list[Message]) -> None:
        whole = self._template.render(trial)
        asked = self._template.render(trial[:1], prompts=True)
        turns = [turn for turn in whole.turns if turn.role == ASSISTANT]
        self._follows_loops = (
            len(turns) == 2 and _WORDS[1] in whole.text[turns[0].start : turns[0].end]
        )
        if not self._follows_loops:
            unasked = self._template.render(trial[:1]).text
            self._prompt = asked.text[len(_shared_start(asked.text, unasked)) :]
            after_question = whole.text[len(asked.text) - len(self._prompt) :]
            self._header = _shared_start(self._prompt, after_question)
            return

        lead, _, tail = whole.text[turns[0].start : turns[0].end].partition(_WORDS[1])
        self._closes_turns = bool(tail.strip())
        self._prompt = asked.text[asked.turns[-1].end :] if asked.turns else ""
        shared = _shared_start(self._prompt, lead)
        # A space before the first word belongs to that word's token.
        self._header = shared if shared.strip() else lead.rstrip(" ")

    def _is_right_about(self, trial: list[Message]) -> bool:
        whole = self._template.render(trial)
        try:
            spans = self.locate(whole, trial, None, [1, 3])
        except DataError:
            return False
        found = [[word for word in _WORDS if word in whole.text[start:end]] for start, end in spans]
        return found == [[_WORDS[1]], [_WORDS[3]]]

    def _marked(
        self,
        whole: Rendered,
        messages: list[Message],
        tools: list[Any] | None,
        places: list[int],
        answers: list[int],
    ) -> list[Span]:
        if places == answers:
            return whole.blocks
        if len(whole.blocks) == len(answers):
            return [whole.blocks[answers.index(place)] for place in places]

        def blocks_before(place: int) -> int:
            return len(self._template.render(messages[:place], tools).blocks) if place else 0

        own = (whole.blocks[blocks_before(place) : blocks_before(place + 1)] for place in places)
        return [block for blocks in own for block in blocks]

    def _turns_of_answers(self, whole: Rendered, messages: list[Message]) -> list[Turn]:
        """Returns none if some message has no turn, since an answer's turn may then hold it."""
        if not self._follows_loops:
            return []
        written = _from_first_answer([turn.role for turn in whole.turns])
        if written != _from_first_answer([message["role"] for message in messages]):
            return []
        return [turn for turn in whole.turns if turn.role == ASSISTANT]

    def _within(self, turn: Turn, text: str) -> Span | None:
        for header in filter(None, (self._prompt, self._header)):
            if text.startswith(header, turn.start, turn.end):
                return Span(turn.start + len(header), turn.end)
        if not self._header:
            return Span(turn.start, turn.end)
        # Reasoning changes how a turn goes on after the speaker's name.
        shared = _shared_start(self._header, text[turn.start : turn.end])
        return Span(turn.start + len(shared), turn.end) if ASSISTANT in shared else None

    def _between_prefixes(
        self, text: str, messages: list[Message], tools: list[Any] | None, place: int
    ) -> Span | None:
        try:
            asked = self._template.render(messages[:place], tools, prompts=True).text
            answered = self._template.render(messages[: place + 1], tools).text.rstrip()
        except DataError:
            return None
        if not text.startswith(asked) and asked.endswith(self._prompt):
            asked = asked.removesuffix(self._prompt) + self._header
        if text.startswith(answered) and answered.startswith(asked):
            return Span(len(asked), len(answered))
        return None

    def _to_end_of_turn(self, span: Span, text: str) -> Span:
        """Leaves out the white space after an end-of-turn token. The model stops before it."""
        if self._closes_turns:
            return Span(span.start, span.start + len(text[span.start : span.end].rstrip()))
        following = len(text) - len(text[span.end :].lstrip())
        if not text.startswith(self._added_tokens, following):
            return span
        token = next(each for each in self._added_tokens if text.startswith(each, following))
        return Span(span.start, following + len(token))


def _from_first_answer(roles: list[str]) -> list[str]:
    first = roles.index(ASSISTANT) if ASSISTANT in roles else len(roles)
    return [role for role in roles[first:] if role not in _MOVABLE_ROLES]


def _shared_start(one: str, other: str) -> str:
    """Returns what both begin with. It does not end within a tag such as `<think>`."""
    return _HALF_A_TAG.sub("", os.path.commonprefix([one, other]))  # noqa: RUF071
