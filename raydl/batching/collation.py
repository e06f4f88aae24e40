"""A loader's `collate=` argument, applied to the tree of each sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from raydl.batching.results import ImageBatch, PaddedBatch, Untouched
from raydl.batching.stacking import Mismatch, integers_as_floats, nulls_as_nan, require_alike, stack
from raydl.core import returned, tree
from raydl.core.buffers import BufferPool
from raydl.core.columns import Column, Columns, Jagged, PerSample, completed, field_names, rows_of
from raydl.core.own_generators import OwnGenerators
from raydl.core.schema import Array, Image, Leaf, Schema
from raydl.core.tree import Fields, Path, Tree
from raydl.core.variety import Variety
from raydl.errors import ArgumentError
from raydl.imaging.labels import unbound
from raydl.imaging.lazy_image import for_user

# A batch is collated whole, or in pieces by its readers and then once more when they are joined.
Phase = Literal["whole", "piece", "joined"]


class Field(NamedTuple):
    path: Path = ()
    kind: Leaf | None = None  # From the schema, if that is known.


class FieldCollator(NamedTuple):
    """A collator as the engine sees it."""

    collate: Callable[[Column, Field, BufferPool], Tree]
    suits: Callable[[Path, object], bool]  # Whether to take a field, given whole samples.
    row_by_row: bool = False  # Whether its results for pieces can simply be joined.
    keeps_nulls: bool = False
    is_user_code: bool = False
    layout: str | None = None  # If all that it does to images is to stack them.
    mask_name: str | None = None  # In the place of `<field>_mask`.
    user_object: object = None


class Collation:
    def __init__(
        self,
        by_field: Sequence[tuple[Fields, FieldCollator]] = (),
        everywhere: FieldCollator | None = None,
        function: Callable[[list[Any]], object] | None = None,
    ) -> None:
        self._by_field, self._everywhere, self.function = by_field, everywhere, function
        self.collators = [own for _, own in by_field] + ([everywhere] if everywhere else [])
        self.runs_user_code = function is not None or any(c.is_user_code for c in self.collators)
        self.user_objects: list[object] = [function] if function else []
        self.user_objects += [own.user_object for own in self.collators if own.is_user_code]
        self.generators = OwnGenerators(self.user_objects)
        self.as_returned = False  # Whether nothing stands between a dataset and the function.
        self.untyped_values = False  # If so, a null among numbers is NaN.
        self.variety = Variety()  # Of text.
        self.missing_is_null = False  # If so, a field that a sample lacks is a null.
        self.surveyed_fields: Sequence[str] = ()  # Of sparse samples, if they are known.
        self._kinds: dict[Path, Leaf] = {}

    def only_stacks(self, images: Fields) -> bool:
        named = (collator for field, collator in self._by_field if field.may_overlap(images))
        collators = filter(None, (self._everywhere, *named))
        return self.function is None and all(collator.row_by_row for collator in collators)

    def layout_of(self, path: Path) -> str | None:
        """That of the images at `path`, if they are simply stacked."""
        if self.function:
            return None
        above = (path[:length] for length in range(1, len(path) + 1))
        named = (own for at in above for field, own in self._by_field if field.matching(at))
        collator = next(named, self._everywhere)
        return collator.layout if collator else "NCHW"

    def check(self, fields: Schema) -> None:
        """Refuse names that the schema lacks, and keep it for the collators."""
        self._kinds = {_first_items(path): leaf for path, leaf in tree.leaves(fields)}
        for path, leaf in list(self._kinds.items()):
            if isinstance(leaf, Image) and path[1:][-1:] == (0,):  # Such a list may be empty.
                self._kinds[path[:-1]] = leaf
        for field, _ in self._by_field:
            try:
                field.first(fields)
            except ArgumentError as error:
                raise ArgumentError(f"collate: {error}") from None

    def ignores_cuts(self, samples: Columns) -> bool:
        """Whether collating the samples and then cutting them gives the same batches."""
        if self.function or self.collators or not samples.is_flat:
            return False
        lists = (leaf for _, leaf in tree.leaves(samples.fields) if isinstance(leaf, Jagged))
        return all((each.lengths == each.lengths[:1]).all() for each in lists)

    def is_finished(self, joined: Columns) -> bool:
        """Whether the joined pieces of a batch need no more collating."""
        if self.function or self.collators:
            return False
        return not any(isinstance(leaf, PerSample) for _, leaf in tree.leaves(joined.fields))

    def with_same_fields(self, pieces: list[Columns]) -> list[Columns]:
        """Gives sparse samples a null for each field that the survey or their batch has shown."""
        if not self.missing_is_null or self.function:
            return pieces
        names = [*self.surveyed_fields, *(name for own in pieces for name in field_names(own))]
        return [completed(piece, names) for piece in pieces]

    def __call__(self, samples: Columns, pool: BufferPool, phase: Phase = "whole") -> Columns:
        if self.function is None:
            (samples,) = self.with_same_fields([samples])
            lists = (own for _, own in tree.leaves(samples.fields) if isinstance(own, PerSample))
            if phase != "joined" and any(unbound.may_hold_labels(own.values) for own in lists):
                samples = Columns.of_rows(list(map(unbound.with_class_numbers, samples.rows())))
            fields = self._gather(samples.fields, (), _Work(len(samples), pool, phase))
        elif phase == "piece":
            fields = PerSample(samples.rows())
        else:
            given = returned.value_of if self.as_returned else for_user
            fields = Untouched(self.function(list(map(given, samples.rows()))))
        return Columns(fields, len(samples))

    def _gather(self, column: Tree, path: Path, work: _Work) -> Tree:
        try:
            collator = self._collator_for(path, column) if self.collators else None
            if collator is None and self._stays_whole(path):
                return PerSample(rows_of(column, work.length))
            if self.untyped_values and path and not (collator and collator.keeps_nulls):
                column = self._as_numbers(column, path)
                collator = collator or self._collator_for(path, column)
            if collator:
                return work.run(collator, column, Field(path, self._kinds.get(_first_items(path))))
            if isinstance(column, PerSample):
                column = _one_level_down(column, path)
            if not tree.is_branch(column):
                return stack(column, work.pool)
        except Mismatch as error:
            where = f"in field {tree.dotted(path)!r} " if path else ""
            raise Mismatch(error.item, where + error.problem) from None
        parts = [self._gather(child, (*path, name), work) for name, child in tree.children(column)]
        gathered = tree.rebuild(column, parts)
        return self._with_masks(gathered, path) if isinstance(gathered, dict) else gathered

    def _as_numbers(self, column: Tree, path: Path) -> Tree:
        """Makes NaN of nulls among numbers, and floats of integers in a field that has floats."""
        kind = self._kinds.get(_first_items(path))
        is_array = isinstance(kind, Array)
        has_axes = isinstance(kind, Array) and bool(kind.shape)
        has_floats = tree.for_every_item(path) in self.variety.floats
        if isinstance(column, PerSample):
            lacks_lists = has_axes and set(map(type, column.values)) == {type(None)}
            column = nulls_as_nan(column, (is_array or has_floats) and not lacks_lists)
        # NumPy takes an empty list for floats.
        if isinstance(kind, Array) and kind.dtype == "float64" and 0 not in kind.shape:
            has_floats = True
        return integers_as_floats(column) if has_floats else column

    def _stays_whole(self, path: Path) -> bool:
        """Uneven records cannot be split into columns, unless a collator names one of those.

        Nor can a field that the survey has missed, since nothing tells its form in other batches.
        """
        if len(path) == 1 and self.surveyed_fields and path[0] not in self.surveyed_fields:
            return True
        if path not in self.variety.uneven:
            return False
        inner = [own for own in self._kinds if own[: len(path)] == path and own != path]
        places = (own[:length] for own in inner for length in range(len(path) + 1, len(own) + 1))
        return not any(field.matching(place) for place in places for field, _ in self._by_field)

    def _with_masks(self, fields: dict[str, Tree], path: Path) -> dict[str, Tree]:
        flat: dict[str, Tree] = {}
        for name, value in fields.items():
            if not isinstance(value, PaddedBatch):
                flat[name] = value
                continue
            named = (own for field, own in self._by_field if field.matching((*path, name)))
            collator = next(named, self._everywhere)
            mask = (collator and collator.mask_name) or f"{name}_mask"
            if mask in fields:
                raise ArgumentError(f"Padded would overwrite the field {mask!r}. Set mask=False.")
            if mask in flat and not np.array_equal(flat[mask], value.mask):
                raise ArgumentError(f"Fields of different lengths cannot share the mask {mask!r}.")
            flat[name], flat[mask] = value
        return flat

    def _collator_for(self, path: Path, column: Tree) -> FieldCollator | None:
        for field, collator in self._by_field if path else ():
            if field.matching(path):
                return collator
        if not (self._everywhere and path):
            return None
        if self._stays_whole(path):
            is_list = self._everywhere.keeps_nulls and not self._everywhere.is_user_code
            return self._everywhere if is_list else None
        if tree.is_branch(column) or isinstance(column, ImageBatch):
            return None
        if self._everywhere.suits(path, self._telling_value(path, column)):
            return self._everywhere
        return None

    def _telling_value(self, path: Path, column: Column) -> object:
        """Returns the first value that is no null, or else one that is made after the schema."""
        if not isinstance(column, PerSample):
            return rows_of(column[:1], 1)[0]
        for value in column.values:
            if value is not None:
                return value
        kind = self._kinds.get(_first_items(path))
        return [] if isinstance(kind, Array) and kind.shape else None


class _Work(NamedTuple):
    length: int
    pool: BufferPool
    phase: Phase

    def run(self, collator: FieldCollator, column: Tree, field: Field) -> Tree:
        if self.phase == ("joined" if collator.row_by_row else "piece"):
            return column
        if tree.is_branch(column):
            column = PerSample(rows_of(column, self.length))
        return collator.collate(column, field, self.pool)


def _first_items(path: Path) -> Path:
    """A schema may show one item for a list of any length, but not so for a tuple sample."""
    return (*path[:1], *(0 if isinstance(part, int) else part for part in path[1:]))


def _one_level_down(column: PerSample, path: Path) -> Tree:
    """A list of dicts as a dict of columns, and likewise for tuples and lists."""
    values = column.values
    fix = f"Keep such a field whole with collate={{{tree.dotted(path)!r}: collate.List()}}."
    require_alike(
        values, _outline, "structure", fix if path else "Keep the common fields with Select."
    )
    if not tree.is_branch(values[0]):
        return column
    parts = [PerSample([value[name] for value in values]) for name, _ in tree.children(values[0])]
    return tree.rebuild(values[0], parts)


def _outline(node: Tree) -> object:
    if isinstance(node, dict):
        return set(node)
    return f"a sequence of {len(node)}" if tree.is_branch(node) else "a single value"
