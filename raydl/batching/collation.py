"""A loader's `collate=` argument, applied to the tree of each sample."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np

from raydl.batching.arrival import Arrival
from raydl.batching.results import DeviceImages, PaddedBatch, Unscaled, Untouched
from raydl.batching.stacking import Mismatch, require_alike, stack
from raydl.core import arguments, schema, tree
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns, PerSample, Samples, as_rows, join_leaves, rows_of
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.picture import Pixels, for_user

# A batch is collated whole, or in pieces by several readers and then once more when joined.
Stage = Literal["whole", "piece", "joined"]


class Collator(ABC):
    """Collates one field. Called on a list of samples, it is a torch `collate_fn`."""

    _row_by_row: ClassVar[bool] = False  # Whether its results for pieces can simply be joined.

    @abstractmethod
    def _collate(self, column: Any, pool: BufferPool) -> Any:
        """`column` is an array, a `Jagged` or a `PerSample`."""

    def _suits(self, path: Path, value: Any) -> bool:
        """Whether to take this field, when the collator was given whole samples."""
        kind = value.kind if isinstance(value, Pixels) else schema.kind_of(value)
        return isinstance(kind, schema.Image) or (
            isinstance(kind, schema.Array) and bool(kind.shape)
        )

    def __call__(self, samples: Sequence[Any]) -> Any:
        if not len(samples):
            raise ArgumentError(f"{type(self).__name__} got an empty list; a batch needs a sample.")
        pool, items = BufferPool(0), list(samples)
        if isinstance(items[0], dict | tuple):
            return Arrival().tensors(Collation(self)(items, pool))
        return Arrival().tensors(self._collate(PerSample(items), pool))

    def __repr__(self) -> str:
        return arguments.as_call(self)


class Collation:
    def __init__(self, collate: Any) -> None:
        self.function = None
        self._everywhere = collate if isinstance(collate, Collator) else None
        self._by_field: list[tuple[Fields, Collator]] = []
        if isinstance(collate, Mapping):
            self._by_field = [(Fields(field), collator) for field, collator in collate.items()]
            for field, collator in self._by_field:
                if not isinstance(collator, Collator):
                    raise ArgumentTypeError(
                        f"collate[{field}] must be a collator, like Padded(), not {collator!r}."
                    )
        elif callable(collate) and not self._everywhere:
            self.function = collate
        elif collate is not None and not self._everywhere:
            raise ArgumentTypeError(
                f"collate must be a function of samples or a dict of collators, not {collate!r}."
            )

    @property
    def is_default(self) -> bool:
        return not (self.function or self._everywhere or self._by_field)

    @property
    def names_fields(self) -> bool:
        return bool(self._by_field)

    def only_stacks(self, images: Fields) -> bool:
        named = (collator for field, collator in self._by_field if field.may_overlap(images))
        collators = filter(None, (self._everywhere, *named))
        return self.function is None and all(collator._row_by_row for collator in collators)

    def check(self, fields: Tree) -> None:
        for field, _ in self._by_field:
            try:
                field.first(fields)
            except ArgumentError as error:
                raise ArgumentError(f"collate: {error}") from None

    def __call__(self, samples: Samples, pool: BufferPool, stage: Stage = "whole") -> Tree:
        if self.function is None:
            top = samples.fields if isinstance(samples, Columns) else PerSample(samples)
            return self._gather(top, (), _Work(len(samples), pool, stage))
        if stage == "piece":
            return PerSample(as_rows(samples))
        return Untouched(self.function([for_user(row) for row in as_rows(samples)]))

    def join(self, pieces: list[Tree], length: int, pool: BufferPool) -> Samples:
        """The pieces of a batch, ready for the "joined" stage."""
        if self.function:
            return join_leaves(pieces).values
        return Columns(tree.combine(pieces, lambda _, parts: _join(parts, pool)), length)

    def _gather(self, column: Any, path: Path, work: _Work) -> Tree:
        try:
            if collator := self._collator_for(path, column):
                return work.run(collator, column)
            if isinstance(column, PerSample):
                column = _one_level_down(column)
            if not tree.is_branch(column):
                return stack(column, work.pool)
        except Mismatch as error:
            where = f"in field {tree.dotted(path)!r} " if path else ""
            raise Mismatch(error.item, where + error.problem) from None
        parts = [self._gather(child, (*path, name), work) for name, child in tree.children(column)]
        gathered = tree.rebuild(column, parts)
        return _with_masks(gathered) if isinstance(gathered, dict) else gathered

    def _collator_for(self, path: Path, column: Any) -> Collator | None:
        for field, collator in self._by_field if path else ():
            if field.matching(path):
                return collator
        if (
            self._everywhere
            and path
            and not (tree.is_branch(column) or isinstance(column, Unscaled | DeviceImages))
        ):
            (value,) = rows_of(column[:1], 1)
            if not tree.is_branch(value) and self._everywhere._suits(path, value):
                return self._everywhere
        return None


class _Work:
    def __init__(self, length: int, pool: BufferPool, stage: Stage) -> None:
        self.length, self.pool, self.stage = length, pool, stage

    def run(self, collator: Collator, column: Any) -> Any:
        if self.stage == ("joined" if collator._row_by_row else "piece"):
            return column
        if tree.is_branch(column):
            column = PerSample(rows_of(column, self.length))
        return collator._collate(column, self.pool)


def _one_level_down(column: PerSample) -> Any:
    """A list of dicts as a dict of columns, and likewise for tuples and lists."""
    values = column.values
    require_alike(values, _outline, "structure", "Keep such a field whole with collate.List().")
    if not tree.is_branch(values[0]):
        return column
    parts = [PerSample([value[name] for value in values]) for name, _ in tree.children(values[0])]
    return tree.rebuild(values[0], parts)


def _outline(node: Any) -> Any:
    if isinstance(node, dict):
        return set(node)
    return f"a sequence of {len(node)}" if tree.is_branch(node) else "a single value"


def _with_masks(fields: dict[Any, Any]) -> dict[Any, Any]:
    flat = {}
    for name, value in fields.items():
        if not isinstance(value, PaddedBatch):
            flat[name] = value
        elif f"{name}_mask" in fields:
            raise ArgumentError(f"Padded would overwrite the field '{name}_mask'. Set mask=False.")
        else:
            flat[name], flat[f"{name}_mask"] = value
    return flat


def _join(parts: list[Any], pool: BufferPool) -> Any:
    first = parts[0]
    if any(isinstance(part, DeviceImages) for part in parts):
        return _join_on_device(parts, pool)
    if all(
        type(p) is np.ndarray and p.dtype == first.dtype and p.shape[1:] == first.shape[1:]
        for p in parts
    ):
        shape = (sum(map(len, parts)), *first.shape[1:])
        return np.concatenate(parts, out=pool.empty(shape, first.dtype))
    if all(isinstance(part, Unscaled) and part.levels == first.levels for part in parts):
        images = _join([part.images for part in parts], pool)
        return replace(first, images=images) if isinstance(images, np.ndarray) else images
    return join_leaves([part.scale(pool) if isinstance(part, Unscaled) else part for part in parts])


def _join_on_device(parts: list[Any], pool: BufferPool) -> Any:
    import torch

    forms = [isinstance(p, DeviceImages) and (p.levels, p.images.shape[1:]) for p in parts]
    if forms.count(forms[0]) < len(parts):
        return _join([p.on_host() if isinstance(p, DeviceImages) else p for p in parts], pool)
    device = max((part.images.device for part in parts), key=lambda each: each.type != "cpu")
    return replace(parts[0], images=torch.cat([part.images.to(device) for part in parts]))
