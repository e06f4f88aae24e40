"""Says which fields of the documents a pack carries, so that all its rows have the same ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydl.core import schema, tree
from raydl.core.failure import Failure, attempt
from raydl.core.schema import Schema
from raydl.core.tree import Tree
from raydl.streams.base import StreamData

IGNORED = -100  # The label of a token that counts in no loss.
# Fields in which a 0 leaves a token out of the loss.
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "attention_mask")
OWN_FIELDS = ("input_ids", "position_ids", "segment_ids", "labels")
# A mask of ones would tell Transformers that a row is one document.
_NEVER_CARRIED = {*OWN_FIELDS, "attention_mask"}


@dataclass(frozen=True)
class Fields:
    """The fields that a packed row has besides `OWN_FIELDS`.

    Attributes:
        per_token: The dtype of each field that has a value for every token.
        kept: For each field that is kept whole, a typical value, or `None` if none was seen.
    """

    per_token: dict[str, np.dtype]
    kept: dict[str, object]

    @classmethod
    def of(cls, documents: Sequence[dict[str, object]], field: str, keep: Sequence[str]) -> Fields:
        """Finds the fields in a few documents."""
        vectors = defaultdict(list)
        for document in documents:
            token_count = len(as_vector(value_at(document, field), default=np.empty(0)))
            for name, value in document.items():
                if len(vector := as_vector(value, default=np.empty(0))):
                    vectors[name].append((vector, token_count))
        per_token = {
            name: _wide_dtype([vector for vector, _ in seen])
            for name, seen in vectors.items()
            if name not in {*_NEVER_CARRIED, field, *keep} and _is_per_token(seen)
        }
        return cls(per_token, {name: _typical(documents, name) for name in keep})

    @property
    def may_be_large(self) -> bool:
        """Whether a kept field may hold files."""
        values = self.kept.values()
        return not all(isinstance(value, str | int | float | np.number) for value in values)

    def schema(self, length: int) -> Schema:
        dtypes = dict.fromkeys(OWN_FIELDS, np.dtype(np.int64)) | self.per_token
        fields: dict[str, Tree] = {
            name: schema.Array(dtype, (length,)) for name, dtype in dtypes.items()
        }
        return fields | {name: [schema.infer(value)] for name, value in self.kept.items()}


def example_documents(source: StreamData) -> list[dict[str, object]]:
    """Returns the first rows of a source, or of each source of a mix."""
    if parts := source.mixed_sources():
        return [document for part in parts for document in example_documents(part)]
    return [row for row in source.example_rows() if isinstance(row, dict)]


def value_at(document: dict[str, object], field: str) -> object:
    """Returns the value that a name or a dotted path leads to, or `None`."""
    if field in document:
        return document[field]
    path = tuple(field.split("."))
    return tree.get(document, path) if tree.has(document, path) else None


def as_vector(value: object, default: np.ndarray) -> np.ndarray:
    """Returns a list of numbers as an array, and `default` for any other value."""
    if value is None or isinstance(value, str | bytes | dict):
        return default
    array = attempt(np.asarray, value)
    if isinstance(array, Failure) or array.ndim != 1 or array.dtype.kind not in "biuf":
        return default
    return array


def _is_per_token(seen: list[tuple[np.ndarray, int]]) -> bool:
    """An embedding or a list of tags has the length of its document only by chance."""
    matches = sum(len(vector) == token_count for vector, token_count in seen)
    return 2 * matches > len(seen)


def _wide_dtype(vectors: list[np.ndarray]) -> np.dtype:
    dtype = np.result_type(*{vector.dtype for vector in vectors})
    return np.dtype(np.int64) if dtype.kind in "iu" else dtype


def _typical(documents: Sequence[dict[str, object]], name: str) -> object:
    """Prefers a list that has items, since only those show what it holds."""
    values = [document[name] for document in documents if document.get(name) is not None]
    filled = [value for value in values if not isinstance(value, list) or value]
    return next(iter(filled or values), None)
