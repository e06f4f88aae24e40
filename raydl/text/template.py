"""Renders a chat template, and notes where in the text each turn and each marked block lies.

Chat templates are Jinja, with the few additions that Transformers documents. Before one is
compiled, its loops and `{% generation %}` blocks get an extra output, which is cut out of the
result. So one pass tells which characters a message has produced, whatever the message holds.
"""

from __future__ import annotations

import datetime
import json
import secrets
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from raydl.errors import ArgumentError, DataError, MissingExtraError, describe
from raydl.text.conversation import Message
from raydl.text.encoder import Span

_FENCE = f"\0{secrets.token_hex(6)}\0"  # It surrounds each note. No data can hold it.
_BLOCK_STARTS = "("
_BLOCK_ENDS = ")"
_LOOP_ENDS = "."
_TURN_OF = "="  # The role follows.
_OLDEST_SOUND_SANDBOX = (3, 1, 6)


class Turn(NamedTuple):
    """The characters that one pass of a loop over the messages has written."""

    role: str
    start: int
    end: int


class Rendered(NamedTuple):
    text: str
    blocks: list[Span]  # What stands in `{% generation %}` blocks.
    turns: list[Turn]  # Only those that have written something.


class Template:
    """A compiled template with its variables. With no `date`, it has no `strftime_now`."""

    def __init__(
        self, source: str, variables: Mapping[str, object], date: datetime.date | None
    ) -> None:
        self.source = source
        self._compiled, self.has_marks, self.variable_names = _compile(source)
        self._variables = {**self._compiled.globals, "documents": None, **variables}
        if date:
            self._variables["strftime_now"] = lambda pattern: date.strftime(pattern)

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, *, prompts: bool = False
    ) -> Rendered:
        """With `prompts`, the text ends as it does when the model is asked for an answer."""
        chat = {"messages": messages, "tools": tools, "add_generation_prompt": prompts}
        context = self._compiled.new_context(self._variables | chat, shared=True)
        try:
            output = "".join(self._compiled.root_render_func(context))
        except MemoryError:
            raise
        except Exception as error:
            if "'strftime_now' is undefined" in str(error):
                raise ArgumentError(
                    "The chat template writes today's date, so a batch would depend on the day "
                    'when it is made. Give the date to write, as in Chat(..., date="2025-01-31").'
                ) from None
            raise DataError(f"the chat template refuses it: {describe(error)}") from None
        return _without_notes(output)


def _without_notes(output: str) -> Rendered:
    pieces = output.split(_FENCE)
    texts = pieces[::2]
    blocks = []
    turns = []
    position = 0
    start = 0
    role = None
    for text, note in zip(texts, pieces[1::2], strict=False):
        position += len(text)
        if note == _BLOCK_ENDS:
            blocks.append(Span(start, position))
        elif role is not None and position > start:
            turns.append(Turn(role, start, position))
        role = note[1:] if note[0] == _TURN_OF else None
        start = position
    return Rendered("".join(texts), blocks, turns)


class _Compiled(NamedTuple):
    template: jinja2.Template
    has_marks: bool
    variable_names: set[str]  # Those that it reads, and does not set itself.


@lru_cache(maxsize=16)
def _compile(source: str) -> _Compiled:
    if tuple(map(int, jinja2.__version__.split(".")[:3])) < _OLDEST_SOUND_SANDBOX:
        raise MissingExtraError('Chat templates need a sound sandbox: pip install "jinja2>=3.1.6"')
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Marks])
    sandbox.filters.update(tojson=_to_json, note_of_turn=_note_of_turn)
    sandbox.globals.update(raise_exception=_refuse, namespace=_namespace)
    try:
        tree = sandbox.parse(source)
        if any(each.attr.startswith("_") for each in tree.find_all(nodes.NSRef)):
            raise ArgumentError("The chat template sets a private attribute of a namespace.")
        names = meta.find_undeclared_variables(tree)
        has_marks = any(each.value == _note(_BLOCK_STARTS) for each in tree.find_all(nodes.Const))
        if not has_marks:
            tree.body = _with_notes_on_loops(tree.body)
        tree.set_environment(sandbox)
        tree.set_lineno(1)
        return _Compiled(sandbox.from_string(tree), has_marks, names)
    except jinja2.TemplateSyntaxError as error:
        raise ArgumentError(f"Line {error.lineno} of the chat template: {error.message}") from None


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja finds `message.role` only after an exception, which doubles a template's time.
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        return super().getattr(obj, attribute)


class _Marks(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [_output(_BLOCK_STARTS), nodes.Scope(body), _output(_BLOCK_ENDS)]


def _with_notes_on_loops(body: list[nodes.Node]) -> list[nodes.Node]:
    """Changes only the outermost loops. The template cannot read what those write."""
    changed: list[nodes.Node] = []
    for node in body:
        changed.append(node)
        if isinstance(node, nodes.If):
            for branch in (node, *node.elif_):
                branch.body = _with_notes_on_loops(branch.body)
            node.else_ = _with_notes_on_loops(node.else_)
        elif isinstance(node, nodes.For) and isinstance(node.target, nodes.Name):
            item = nodes.Name(node.target.name, "load")
            note = nodes.Filter(item, "note_of_turn", [], [], None, None)
            node.body.insert(0, nodes.Output([note]))
            changed.append(_output(_LOOP_ENDS))
    return changed


def _note(content: str) -> str:
    return f"{_FENCE}{content}{_FENCE}"


def _output(content: str) -> nodes.Output:
    return nodes.Output([nodes.Const(_note(content))])


def _note_of_turn(item: object) -> str:
    if isinstance(item, dict) and "role" in item:
        return _note(f"{_TURN_OF}{item['role']}")
    return ""


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Unlike Jinja's own filter, it keeps the order of keys and escapes no HTML."""
    layout = {name: options[name] for name in ("separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    """Python looks up special names on an object, so a template may not choose them."""
    values = dict(*args, **kwargs)
    if any(str(name).startswith("_") for name in values):
        raise SecurityError("a namespace cannot have a private attribute")
    return Namespace(values)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
