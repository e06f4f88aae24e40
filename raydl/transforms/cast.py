from dataclasses import replace

import numpy as np

from raydl.core import schema, tree
from raydl.core.columns import Columns, Jagged, PerSample, Row
from raydl.core.schema import Leaf, Schema
from raydl.core.tree import Fields, Path, Sample, Tree
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.labels import unbound
from raydl.imaging.labels.bound_field import BoundField, is_label
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import BuiltInTransform, FieldNames, for_each_leaf
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.mask_values import with_mask_values


class Cast(BuiltInTransform):
    """Change the dtype of numbers and arrays, without scaling. Floats are cut towards zero.

    A value that an integer type cannot hold makes the sample a bad one.

    Example:
        T.Cast(torch.float32, field=["points", "price"])
    """

    def __init__(self, dtype: object, field: FieldNames = "image") -> None:
        self.dtype = schema.dtype_name(dtype)
        if self.dtype == "bfloat16":
            raise ArgumentError("NumPy has no bfloat16. Use iter_torch_batches(dtypes=...).")
        self.field = Fields(field)

    def _check(self, fields: Schema) -> Schema:
        def after(_: Path, leaf: Leaf) -> Leaf:
            if leaf in (schema.TEXT, schema.BYTES):
                raise ArgumentError(f"it holds {leaf}. Lookup() or Decode() makes numbers of it.")
            if isinstance(leaf, schema.Image):
                return self._image_kind(leaf)
            if isinstance(leaf, schema.Array):
                return replace(leaf, dtype=self.dtype)
            return leaf

        return for_each_leaf(self.field, fields, after)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        return super()._run(with_mask_values(samples, self.field, context), context)

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        return for_each_leaf(self.field, sample, lambda _, value: self._cast(value))

    def _takes_columns(self, columns: Columns) -> bool:
        leaves = tree.leaves(columns.fields)
        lists = [path for path, leaf in leaves if isinstance(leaf, PerSample)]
        return columns.is_flat and not any(map(self.field.covers, lists))

    def _run_on_columns(self, columns: Columns, keys: np.ndarray, number: int) -> Columns:
        def cast(_: Path, column: np.ndarray | Jagged) -> np.ndarray | Jagged:
            if isinstance(column, Jagged):
                return Jagged(self._cast(column.values), column.offsets)
            return self._cast(column)

        return Columns(for_each_leaf(self.field, columns.fields, cast), len(columns))

    def _cast(self, value: Tree) -> Tree:
        if is_label(value):
            return value.map_value(self._cast)
        if isinstance(value, BoundField):
            return value.copy_with(value=self._cast(value.value))
        if isinstance(value, LazyImage) or schema.is_pillow_image(value):
            image = LazyImage.of(value)
            kind = self._image_kind(image.kind)
            if kind == image.kind:
                return image
            unscaled = ops.Levels(gain=(1.0,) * kind.channels, bias=(0.0,) * kind.channels)
            return image.then(unscaled, kind)
        is_bfloat16 = schema.is_tensor(value) and "bfloat16" in str(value.dtype)
        numbers = schema.cast(value.float() if is_bfloat16 else value, self.dtype, is_exact=False)
        return unbound.labelled_like(value, numbers)

    def _image_kind(self, before: schema.Image) -> schema.Image:
        if self.dtype not in (before.dtype, "float32"):
            raise ArgumentError(
                f"an image can only become float32. For {self.dtype}, use "
                "iter_torch_batches(dtypes=...)."
            )
        return replace(before, dtype=self.dtype)
