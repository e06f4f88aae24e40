"""The collator protocol."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from raydl.batching.arrays import numeric
from raydl.batching.collation import Collation, FieldCollator, FieldInfo
from raydl.batching.results import Untouched
from raydl.batching.targets import ToTorch
from raydl.core import arguments, schema, tree
from raydl.core.buffers import BufferPool
from raydl.core.columns import Column, Columns, PerSample, rows_of
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.lazy_image import Pixels, for_user


class Collator(ABC):
    """Joins the values of one field. Subclass it with `__call__(values)`.

    `values` has an item for each row of a rank's slice, with images as CHW tensors. Arrays and
    tensors in the result become the batch's tensors, and anything else arrives as it is.

    Example:
        class Lengths(collate.Collator):
            def __call__(self, values):
                return numpy.array([len(value) for value in values])

        raydl.Loader(clicks, global_batch_size=64, collate={"features": Lengths()})
    """

    @abstractmethod
    def __call__(self, values: Sequence[object]) -> Any: ...

    def __repr__(self) -> str:
        return arguments.as_call(self)


class BuiltInCollator(Collator):
    """It works on whole columns. Called on a list of samples, it is a torch `collate_fn`."""

    _row_by_row: ClassVar[bool] = False
    _keeps_nulls: ClassVar[bool] = False

    @abstractmethod
    def _collate(self, column: Column, field: FieldInfo, pool: BufferPool) -> Tree: ...

    def _suits(self, path: Path, value: object) -> bool:
        return _has_axes(path, value)

    def _for_engine(self) -> FieldCollator:
        return FieldCollator(self._collate, self._suits, self._row_by_row, self._keeps_nulls)

    def __call__(self, samples: Sequence[Any]) -> Any:
        if not len(samples):
            raise ArgumentError(f"{type(self).__name__} got an empty list; a batch needs a sample.")
        pool, items = BufferPool(0), list(samples)
        if isinstance(items[0], dict | tuple):
            fields = Collation(everywhere=self._for_engine())(Columns.of_rows(items), pool).fields
        else:
            fields = self._collate(PerSample(items), FieldInfo(), pool)
        return ToTorch().to_tensors(fields, pool).value


class SampleCollator(ABC):
    """It makes one row of whole samples. Called on a list of them, it is a torch `collate_fn`."""

    @abstractmethod
    def _join(self, samples: Columns, valid: np.ndarray) -> dict[str, Tree]:
        """Returns the batch's fields. `valid` is False for each filler."""

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        if not len(samples):
            raise ArgumentError(f"{type(self).__name__} got an empty list; a batch needs a sample.")
        rows = Columns.of_rows(list(map(tree.as_sample, samples)))
        pool = BufferPool(0)
        batch = Collation(into_one_row=self._join)(rows, pool)
        return ToTorch().to_tensors(batch.fields, pool).value

    def __repr__(self) -> str:
        return arguments.as_call(self)


def collation_of(collate: object) -> Collation:
    """A loader's `collate=` argument as the engine sees it."""
    if isinstance(collate, SampleCollator) and type(collate).__call__ is SampleCollator.__call__:
        return Collation(into_one_row=collate._join)  # noqa: SLF001
    if isinstance(collate, Collator):
        return Collation(everywhere=_for_engine(collate))
    if isinstance(collate, Mapping):
        for field, collator in collate.items():
            if isinstance(collator, SampleCollator):
                raise ArgumentTypeError(f"{collator!r} joins all fields. Pass it as collate=.")
            if not isinstance(collator, Collator):
                raise ArgumentTypeError(
                    f"collate[{field!r}] must be a collator, like Padded(), not {collator!r}."
                )
        return Collation([(Fields(field), _for_engine(own)) for field, own in collate.items()])
    if collate is None or callable(collate):
        return Collation(function=collate)
    raise ArgumentTypeError(
        f"collate must be a function of samples or a dict of collators, not {collate!r}."
    )


def _for_engine(collator: Collator) -> FieldCollator:
    is_inherited = type(collator).__call__ is BuiltInCollator.__call__
    if isinstance(collator, BuiltInCollator) and is_inherited:
        return collator._for_engine()  # noqa: SLF001
    return FieldCollator(
        partial(_call_user_code, collator),
        _has_axes,
        keeps_nulls=True,
        is_user_code=True,
        user_object=collator,
    )


def _call_user_code(collator: Collator, column: Column, field: FieldInfo, pool: BufferPool) -> Tree:
    def packed(_: Path, leaf: object) -> object:
        is_array = isinstance(leaf, np.ndarray) or schema.is_tensor(leaf)
        array = numeric(leaf) if is_array else None
        # A copy, since the collator may use its memory again.
        return np.array(array) if isinstance(array, np.ndarray) else Untouched(leaf)

    return tree.map_leaves(collator(list(map(for_user, rows_of(column, len(column))))), packed)


def _has_axes(_: Path, value: object) -> bool:
    if tree.is_branch(value):
        return False
    kind = value.kind if isinstance(value, Pixels) else schema.kind_of(value)
    return isinstance(kind, schema.Image) or (isinstance(kind, schema.Array) and bool(kind.shape))
