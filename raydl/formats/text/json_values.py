"""Parses JSON within limits, since a short text can fill the memory or the stack."""

import json

from raydl.errors import DataError
from raydl.formats.text.lines import has_more_outside_quotes

MAX_JSON_DEPTH = 100
# Python takes 30 to 200 bytes for each, so a short text could fill the memory.
MAX_JSON_CONTAINERS = 4_000_000
MAX_JSON_VALUES = 16_000_000


def parse_json(text: str | bytes) -> object:
    if len(text) > MAX_JSON_CONTAINERS:
        _check_counts(text if isinstance(text, str) else text.decode("latin-1"))
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"it is not JSON: {error.msg} at character {error.pos + 1}") from None
    except RecursionError:
        raise _too_deep() from None
    openers = ("[", "{") if isinstance(text, str) else (b"[", b"{")
    if sum(map(text.count, openers)) > MAX_JSON_DEPTH:  # type: ignore[arg-type]
        _check_depth(value)
    return value


def _check_depth(value: object) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        parts = (node.values() if isinstance(node, dict) else node for node in level)
        level = [each for part in parts for each in part if isinstance(each, dict | list)]
        if not level:
            return
    raise _too_deep()


def _check_counts(text: str) -> None:
    bare = text.replace("\\\\", "").replace('\\"', "")
    if has_more_outside_quotes(bare, "[{", MAX_JSON_CONTAINERS):
        raise DataError(f"its JSON is past the limit of {MAX_JSON_CONTAINERS:,} lists and objects")
    if has_more_outside_quotes(bare, ",", MAX_JSON_VALUES):
        raise DataError(f"its JSON is past the limit of {MAX_JSON_VALUES:,} values")


def _too_deep() -> DataError:
    return DataError(f"its JSON is nested more than {MAX_JSON_DEPTH} levels deep")
