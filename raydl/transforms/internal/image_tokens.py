"""Lets a processor serve as a tokenizer: each image's placeholder becomes all of its tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raydl.batching.filler_labels import IGNORED
from raydl.batching.image_inputs import TOKEN_TYPES
from raydl.core import schema
from raydl.core.columns import Jagged, PerSample
from raydl.core.tree import Tree
from raydl.errors import ArgumentError, ArgumentTypeError, DataError
from raydl.transforms.internal import image_files, processors

IMAGES = "images"
_MARK = "<image>"  # ShareGPT's data sets write this, whatever the model.
_SOURCE_KEYS = ("image", "url", "path", "image_url")  # Where a part may hold its image.

Rows = Sequence[Mapping[str, Any]]


class ImageTokens:
    """Finds a row's images, and makes room for them among its tokens.

    Args:
        text_fields: The fields that may hold messages or text, in the order in which they are read.
    """

    def __init__(
        self, processor: Any, text_fields: Sequence[str], field: str, root: image_files.Root
    ) -> None:
        if not isinstance(field, str):
            raise ArgumentTypeError(f"images must be the name of one field, not {field!r}.")
        self.fields = (IMAGES, "image") if field == IMAGES else (field,)
        self._text_fields = tuple(dict.fromkeys(text_fields))
        self._root = image_files.as_root("image_root", root)
        self._recipe = processors.recipe_of(processor)
        self._placeholder = processor.image_token
        if isinstance(self._recipe, processors.PatchedImages):
            self._placeholder = f"<|vision_start|>{processor.image_token}<|vision_end|>"
        self.settings = [self.fields, *self._recipe.token_settings]  # For a fingerprint.

    def kinds(self, of_text: dict[str, Tree]) -> dict[str, Tree]:
        """Returns the schema of the new fields, given that of the tokens alone."""
        _refuse_pairs(of_text)
        per_token = dict.fromkeys(["input_ids", "labels", TOKEN_TYPES], of_text["input_ids"])
        return per_token | {IMAGES: [schema.BYTES]}

    def columns(self, rows: Rows, tokenize: Callable[[Rows], dict[str, Tree]]) -> dict[str, Tree]:
        """Returns the columns that `tokenize` makes, with the images' tokens, and the images."""
        texts, images = zip(*map(self._separated, rows), strict=True)
        columns = tokenize(texts)
        _refuse_pairs(columns)
        ids: Jagged = columns["input_ids"]
        is_placeholder = ids.values == self._recipe.token_id
        found = np.diff(np.flatnonzero(is_placeholder).searchsorted(ids.offsets))
        for count, own in zip(found.tolist(), images, strict=True):
            if count != len(own):
                raise DataError(
                    f"it has {len(own)} images, but {count} placeholders. Each image in "
                    f'{self.fields[0]!r} needs one {{"type": "image"}} part, or one {_MARK} in the '
                    "text"
                )

        sizes = image_files.upright_sizes([image for own in images for image in own])
        repeats = np.ones(len(ids.values), np.int64)
        repeats[is_placeholder] = list(map(self._recipe.count_tokens, sizes))
        offsets = np.append(0, np.cumsum(repeats))[ids.offsets]
        per_token = {
            "input_ids": ids.values,
            "labels": np.where(is_placeholder, IGNORED, columns.get("labels", ids).values),
            TOKEN_TYPES: is_placeholder.astype(np.int64),
        }
        expanded = {name: Jagged(each.repeat(repeats), offsets) for name, each in per_token.items()}
        return expanded | {IMAGES: PerSample(list(images))}

    def _separated(self, row: Mapping[str, Any]) -> tuple[dict[str, Any], list[Tree]]:
        """Returns the row with only placeholders in its messages, and its images."""
        in_parts: list[Tree] = []
        texts = {
            name: _with_bare_parts(row[name], in_parts) for name in self._text_fields if name in row
        }
        stored = (image_files.flattened(row.get(name)) for name in self.fields)
        images = next(filter(None, stored), [each for each in in_parts if each is not None])
        if images and not in_parts:
            texts = _with_placeholders(texts, self._placeholder)
        return {**row, **texts}, image_files.with_files(images, self._root)


def _with_bare_parts(value: Any, images: list[Tree]) -> Any:
    """Makes `{"type": "image"}` of each image's part, and appends what it held to `images`."""
    if isinstance(value, list | tuple):
        return [_with_bare_parts(each, images) for each in value]
    if not isinstance(value, Mapping):
        return value
    kind = value.get("type")
    if kind is None:  # It is a message. Other records, such as a call's arguments, hold no parts.
        parts = [name for name in ("content", "value") if name in value]
        return {**value, **{name: _with_bare_parts(value[name], images) for name in parts}}
    if kind in ("video", "video_url", "audio", "input_audio"):
        raise DataError(f"a message has a part of type {kind!r}, but only images can join the text")
    if kind not in ("image", "image_url"):
        return value
    source = next((value[key] for key in _SOURCE_KEYS if value.get(key) is not None), None)
    if isinstance(source, Mapping) and "url" in source:  # As OpenAI's API has it.
        source = source["url"]
    images.append(source)
    return {"type": "image"}


def _with_placeholders(value: Any, placeholder: str) -> Any:
    if isinstance(value, str):
        return value.replace(_MARK, placeholder)
    if isinstance(value, list):
        return [_with_placeholders(each, placeholder) for each in value]
    if isinstance(value, dict):
        return {name: _with_placeholders(each, placeholder) for name, each in value.items()}
    return value


def _refuse_pairs(fields: Mapping[str, Tree]) -> None:
    if "input_ids" not in fields:
        raise ArgumentError(
            "preference pairs cannot have images. For text alone, pass the processor's tokenizer."
        )
