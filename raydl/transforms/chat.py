from __future__ import annotations

import datetime
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from raydl.core import arguments
from raydl.core.columns import Jagged
from raydl.core.tree import Tree
from raydl.errors import ArgumentError, ArgumentTypeError, DataError, PathError
from raydl.text import conversation, layouts
from raydl.text.encoder import PythonEncoder, Span, as_column, digest_of
from raydl.text.layouts import PAIR, Layout
from raydl.text.loading import Loaded, load
from raydl.transforms.internal.image_files import Root
from raydl.transforms.internal.tokenizing import TOKENS, TokenizingTransform

if TYPE_CHECKING:
    from raydl.text.chat_format import ChatFormat

_IGNORED = -100
_VARIABLES = "chat_template_kwargs"


class Written(NamedTuple):
    """A chat as text, with the spans to train on. `None` stands for all of it."""

    text: str
    spans: list[Span] | None


class Chat(TokenizingTransform):
    """Replaces a chat with the `input_ids` of the tokenizer's chat template, and with `labels`.

    `labels` are the IDs of the assistant's tokens, up to and with its end-of-turn token, and -100
    elsewhere. They are not shifted. A preference pair becomes `chosen` and `rejected`, each with
    both fields. Other fields stay. A chat with nothing to train on is a bad sample.

    Args:
        tokenizer: As for `Tokenize`. Other than for `train_on="all"`, it must be a fast one. With a
            processor that `ProcessImages` takes, each image's placeholder becomes all its tokens,
            and the row gains `mm_token_type_ids`, and `images` as a list of undecoded files.
        field: By default, the first that a row has of `messages`; `chosen` and `rejected`;
            ShareGPT's `conversations`; and `prompt` with `completion`. Or give the name of the
            messages, `[prompt, completion]`, `[prompt, chosen, rejected]`, or
            `["chosen", "rejected"]`.
        train_on: "assistant" for all answers after the prompt, "last" for the last one, or "all"
            for every token. A message with `"weight": 0` is not an answer to train on.
        chat_template: Jinja text, a `.jinja` file, or the name of one of the tokenizer's
            templates. With False, strings are joined as they are, and get an EOS.
        tools: The field that holds a row's tools, the JSON schemas for all rows, or `None`.
        chat_template_kwargs: Further variables for the template, such as `enable_thinking`. A
            row's field of that name adds to them.
        date: What a template that writes today's date gets for it, such as "2025-01-31".
        images: With a processor, the field of a row's images. By default `images` or `image`, or
            else the messages' own parts hold them.
        image_root: The folder or URI in which their relative paths lie.

    Example:
        chat = T.Chat("my-model", train_on="last")
        sources.Stream("chats/*.jsonl", shuffle_buffer=10_000, preprocess=[chat])
    """

    def __init__(
        self,
        tokenizer: object,
        field: str | Sequence[str] = "messages",
        train_on: str = "assistant",
        *,
        chat_template: str | os.PathLike[str] | Literal[False] | None = None,
        tools: str | Sequence[Mapping[str, Any]] | None = "tools",
        chat_template_kwargs: Mapping[str, object] | None = None,
        date: datetime.date | str | None = None,
        images: str = "images",
        image_root: Root = None,
    ) -> None:
        self._layouts = layouts.layouts_for(field)
        self.field = field
        self.train_on = arguments.choice("train_on", train_on, ("assistant", "last", "all"))
        self._tools_field = tools if isinstance(tools, str) else None
        self._tools = None if isinstance(tools, str) else _as_tools(tools)
        names = [name for layout in layouts.family_of(self._layouts) for name in layout.names]
        self._used_up = frozenset([*names, "system", self._tools_field or "tools", _VARIABLES])
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise ArgumentTypeError(f"{_VARIABLES} must be a dict, not {chat_template_kwargs!r}.")
        day = _as_date(date)

        loaded = load(tokenizer)
        self._encoder = loaded.encoder
        self._take_images(loaded, names, images, image_root)
        if isinstance(loaded.encoder, PythonEncoder) and train_on != "all":
            raise ArgumentError(
                f"{type(loaded.original).__name__} does not tell which characters a token stands "
                "for, so answers cannot be marked. Load the model's fast tokenizer."
            )
        given = {**(loaded.special_tokens or {}), **(chat_template_kwargs or {})}
        variables = conversation.plain(given)
        self._format: ChatFormat | None = None
        sources = {}
        if chat_template is False:
            _require_special_tokens({"eos_token"}, variables)
        else:
            sources = _templates(loaded, chat_template)
            self._format = _chat_format(loaded, sources, variables, day, train_on)
        self._eos = variables.get("eos_token")

        read = {
            name: value
            for name, value in variables.items()
            if not sources or any(name in source for source in sources.values())
        }
        settings = [
            self._layouts,
            train_on,
            sources,
            read,
            self._tools_field,
            self._tools,
            str(day),
        ]
        self._digest = digest_of([self._encoder.fingerprint, *settings, *self._image_settings])

    @property
    def fingerprint(self) -> str:
        return f"Chat#{self._digest}"

    def _new_kinds(self, fields: Mapping[str, Any]) -> dict[str, Tree]:
        kinds: dict[str, Tree] = {"input_ids": TOKENS, "labels": TOKENS}
        if layouts.first_among(self._layouts, fields).is_pair:
            return {name: dict(kinds) for name in PAIR}
        return kinds

    def _new_columns(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tree]:
        written = list(map(self._write, rows))
        if len(set(map(len, written))) > 1:
            raise DataError("some rows are preference pairs, and others are not")
        sides = [self._encode(chats, rows) for chats in zip(*written, strict=True)]
        return dict(zip(PAIR, sides, strict=True)) if len(sides) == 2 else sides[0]

    def _write(self, row: Mapping[str, Any]) -> list[Written]:
        """Returns the row's chat, or the two of a pair."""
        present = [name for name, value in row.items() if not _is_null(value)]
        layout = layouts.first_among(self._layouts, present)
        if self._format is None:
            return [self._joined(row, layout, name) for name in layout.endings]

        prompt = row[layout.prompt] if layout.prompt else None
        if isinstance(prompt, str) and prompt.startswith(self._format.openings):
            raise DataError(
                f"its prompt begins with {prompt!r:.30}, as if a template had written it. Use "
                "chat_template=False for such text"
            )
        tools = self._tools
        if self._tools_field in present:
            is_filled = conversation.is_filled_with_nulls(row[layout.names[0]])
            tools = conversation.tools_of(row[self._tools_field], self._tools_field, is_filled)
        variables = _variables_of(row[_VARIABLES]) if _VARIABLES in present else {}
        chats = layouts.conversations_in(row, layout)
        return [Written(*self._format.write(chat, tools, variables)) for chat in chats]

    def _joined(self, row: Mapping[str, Any], layout: Layout, ending: str) -> Written:
        prompt = row[layout.prompt] if layout.prompt else None
        completion = row[ending]
        if not (isinstance(prompt, str) and isinstance(completion, str)):
            raise DataError(
                "with chat_template=False, it needs a prompt and a completion as strings"
            )
        text = prompt + completion.removesuffix(self._eos) + self._eos
        return Written(text, None if self.train_on == "all" else [Span(len(prompt), len(text))])

    def _encode(
        self, chats: Sequence[Written], rows: Sequence[Mapping[str, Any]]
    ) -> dict[str, Tree]:
        """Returns the columns of one chat from each of the rows."""
        texts = [chat.text for chat in chats]
        if self.train_on == "all":
            documents = self._encoder.encode(texts)
            trained: list[list[Span]] = [[] for _ in chats]
        else:
            spans = [chat.spans or [] for chat in chats]
            documents, trained = self._encoder.encode_with_spans(texts, spans)
        shifts = [0] * len(chats)
        # A template writes its own BOS, but a processor adds one that it has left out.
        if self._format is None or self._images:
            shifts = list(map(self._encoder.enclose, documents))

        ids = as_column(documents)
        if self.train_on == "all":
            return {"input_ids": ids, "labels": Jagged(ids.values.copy(), ids.offsets)}
        labels = np.full_like(ids.values, _IGNORED)
        for first, own in zip((ids.offsets[:-1] + shifts).tolist(), trained, strict=True):
            if not any(start < end for start, end in own):
                raise DataError("the chat template gives its answers no token to train on")
            for start, end in own:
                tokens = slice(first + start, first + end)
                labels[tokens] = ids.values[tokens]
        return {"input_ids": ids, "labels": Jagged(labels, ids.offsets)}


def _is_null(value: object) -> bool:
    """A table gives an empty list for a null list."""
    return value is None or (isinstance(value, list) and not value)


def _variables_of(stored: object) -> dict[str, object]:
    if isinstance(stored, str):
        stored = conversation.parsed(stored, _VARIABLES)
    if not isinstance(stored, Mapping):
        raise DataError(f"{_VARIABLES!r} must hold a record, not {stored!r:.60}")
    variables = conversation.without_nulls(conversation.plain(stored))
    # In a table, a null among bools or numbers is NaN, and the others are then floats.
    present = {name: value for name, value in variables.items() if value == value}
    if any(isinstance(value, float) and value in (0, 1) for value in present.values()):
        raise DataError(
            f"{_VARIABLES!r} holds {present}, where nulls may have made numbers of bools. Store it "
            "as JSON text, or give fill_null= a value for it"
        )
    return present


def _as_tools(tools: object) -> list[Any] | None:
    try:
        return conversation.tools_of(tools, "tools")
    except DataError as error:
        raise ArgumentTypeError(
            f"{error}. transformers.utils.get_json_schema makes one of a function."
        ) from None


def _as_date(date: object) -> datetime.date | None:
    if date is None or isinstance(date, datetime.date):
        return date
    try:
        return datetime.datetime.fromisoformat(str(date))
    except ValueError:
        raise ArgumentError(f'date must be like "2025-01-31", not {date!r}.') from None


def _templates(loaded: Loaded, given: object) -> dict[str, str]:
    """Returns the template to use as "default", and the tokenizer's "tool_use" if it applies."""
    own = loaded.templates
    if given is None and "default" in own:
        return {name: own[name] for name in ("default", "tool_use") if name in own}
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given.endswith(".jinja")):
        try:
            return {"default": Path(given).read_text(encoding="utf-8")}
        except OSError as error:
            raise PathError(f"Cannot read chat_template: {error}") from None
    if isinstance(given, str) and (given in own or "{" in given):
        return {"default": own.get(given, given)}
    problem = "The tokenizer has no chat template"
    if given is not None:
        problem += f" named {given!r}"
    if own:
        problem += f", only {arguments.listed(own)}"
    raise ArgumentError(
        f"{problem}. Give chat_template= a name, Jinja text or a .jinja file, or False to join a "
        "prompt and a completion as plain text."
    )


def _chat_format(
    loaded: Loaded,
    sources: dict[str, str],
    variables: dict[str, object],
    date: datetime.date | None,
    train_on: str,
) -> ChatFormat:
    # Imported here, so that only those who use a template wait for Jinja.
    from raydl.text.chat_format import ChatFormat
    from raydl.text.template import Template

    if loaded.special_tokens is None:
        names = Template(sources["default"], variables, date).variable_names
        _require_special_tokens(names & {"bos_token", "eos_token"}, variables)
    chat_format = ChatFormat(sources, variables, date, train_on, loaded.encoder.added_tokens)
    if loaded.special_tokens is not None:
        chat_format.check_against(loaded.original)
    return chat_format


def _require_special_tokens(names: set[str], variables: Mapping[str, object]) -> None:
    for name in sorted(names - variables.keys()):
        raise ArgumentError(
            f"The tokenizer does not say which is its {name}. Give the model's folder or name, or "
            f'chat_template_kwargs={{"{name}": "..."}}.'
        )
