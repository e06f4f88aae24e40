"""What `Select` and `Rename` share."""

from abc import abstractmethod

import numpy as np

from raydl.core.columns import Columns
from raydl.core.schema import Schema
from raydl.core.tree import Sample
from raydl.transforms.base import BuiltInTransform
from raydl.transforms.internal.context import TransformContext


class Rearrangement(BuiltInTransform):
    """Moves fields and looks at no value, so `_check` serves schemas, samples and columns alike."""

    _makes_images = False

    @abstractmethod
    def _check(self, fields: Schema) -> Schema: ...

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        return self._check(sample)

    def _takes_columns(self, columns: Columns) -> bool:
        return columns.is_flat

    def _run_on_columns(self, columns: Columns, keys: np.ndarray, number: int) -> Columns:
        return Columns(self._check(columns.fields), len(columns))

    def _record_on_columns(self, columns: Columns, context: TransformContext) -> Columns:
        return Columns(self._check(columns.fields), len(columns))
