"""What `Tokenize` and `Chat` share: each replaces some fields with tokens, many rows at a time."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raydl.core import schema
from raydl.core.columns import Columns, Row, rows_of
from raydl.core.failure import SAMPLE_ERRORS
from raydl.core.schema import Schema
from raydl.core.tree import Sample, Tree
from raydl.errors import ArgumentError
from raydl.text.loading import Loaded
from raydl.transforms.base import BuiltInTransform
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.image_files import Root
from raydl.transforms.internal.image_tokens import ImageTokens

TOKENS = schema.Array("int64", (None,))


class TokenizingTransform(BuiltInTransform):
    _makes_images = False
    _used_up: frozenset[str]  # The fields that the tokens replace.
    _images: ImageTokens | None = None  # If the tokenizer is a processor.

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of all that decides the tokens. A stream's state holds it."""

    @abstractmethod
    def _new_kinds(self, fields: Mapping[str, Any]) -> dict[str, Tree]:
        """Returns the schema of the new fields. Raises `ArgumentError` if the step does not fit."""

    @abstractmethod
    def _new_columns(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tree]:
        """Returns the new fields of all rows. For a bad row, it raises one of `SAMPLE_ERRORS`."""

    def _take_images(
        self, loaded: Loaded, text_fields: Sequence[str], field: str, root: Root
    ) -> None:
        """Makes room for images among the tokens, if the tokenizer has come as a processor."""
        if loaded.processor is not None:
            self._images = ImageTokens(loaded.processor, text_fields, field, root)
            self._used_up |= set(self._images.fields)
        elif field != "images" or root is not None:
            raise ArgumentError("images= and image_root= need a processor, not a tokenizer.")

    @property
    def _image_settings(self) -> list[object]:
        return self._images.settings if self._images else []

    def _all_new_columns(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tree]:
        if self._images:
            return self._images.columns(rows, self._new_columns)
        return self._new_columns(rows)

    def _check(self, fields: Schema) -> Schema:
        named = _with_names(fields)
        kinds = self._new_kinds(named)
        return self._others(named) | (self._images.kinds(kinds) if self._images else kinds)

    def _takes_columns(self, columns: Columns) -> bool:
        return len(columns) > 0 and not columns.failures()

    def _run_on_columns(self, columns: Columns, keys: np.ndarray, number: int) -> Columns:
        if not isinstance(columns.fields, dict):
            return Columns.of_rows(self._tokenized(columns.rows()))
        rows: list[Any] = columns.rows()
        new = self._all_new_columns(rows)
        return Columns(self._others(columns.fields) | new, len(columns))

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        if samples and all(isinstance(sample, dict) for sample in samples):
            try:
                return self._tokenized(samples)
            except SAMPLE_ERRORS:  # Going row by row finds the bad sample.
                pass
        return super()._run(samples, context)

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        return self._tokenized([sample])[0]

    def _tokenized(self, samples: Sequence[Row]) -> list[Any]:
        rows = list(map(_with_names, samples))
        new = rows_of(self._all_new_columns(rows), len(rows))
        return [self._others(row) | tokens for row, tokens in zip(rows, new, strict=True)]

    def _others(self, fields: Mapping[str, Tree]) -> dict[str, Tree]:
        return {name: value for name, value in fields.items() if name not in self._used_up}


def _with_names(sample: object) -> dict[str, Any]:
    if not isinstance(sample, dict):
        raise ArgumentError("it takes named fields, but the samples are tuples. Use Rename first.")
    return sample
