"""Applies a loader's `collate=` argument: it walks the samples' tree and joins each field."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from raydl.batching import axes, image_inputs
from raydl.batching.arrays import integers_as_floats, nulls_as_nan
from raydl.batching.mismatch import Mismatch, require_alike
from raydl.batching.results import ImageBatch, PaddedBatch, Untouched
from raydl.batching.stacking import stack
from raydl.batching.uniform_rows import stack_if_uniform
from raydl.core import returned, tree
from raydl.core.buffers import BufferPool
from raydl.core.columns import Column, Columns, Jagged, PerSample, completed, field_names, rows_of
from raydl.core.own_generators import OwnGenerators
from raydl.core.schema import Array, Image, Leaf, Schema, Window
from raydl.core.tree import Axis, Fields, Path, Tree
from raydl.core.variety import Variety
from raydl.errors import ArgumentError
from raydl.imaging.labels import unbound
from raydl.imaging.lazy_image import for_user
from raydl.imaging.stacks import Place

# A batch is collated whole, or in pieces by its readers and then once more when they are joined.
Phase = Literal["whole", "piece", "joined"]


class FieldInfo(NamedTuple):
    """What a collator is told about the field that it joins."""

    path: Path = ()
    kind: Leaf | None = None  # From the schema, if that is known.
    is_named: bool = False  # Whether the collator was given for this field, and not for all.
    samples: Columns | None = None  # With all their fields.
    per_sample: int = 1  # The rows that each sample has, if its lists are axes.


class FieldCollator(NamedTuple):
    """A collator as the engine sees it."""

    collate: Callable[[Column, FieldInfo, BufferPool], Tree]
    suits: Callable[[Path, object], bool]  # Whether to take a field, given whole samples.
    row_by_row: bool = False  # Whether its results for pieces can simply be joined.
    keeps_nulls: bool = False
    pads: bool = False
    is_user_code: bool = False
    layout: str | None = None  # If all that it does to images is to stack them.
    mask_name: str | None = None  # In the place of `<field>_mask`.
    user_object: object = None

    @property
    def takes_lists_whole(self) -> bool:
        return self.keeps_nulls


class Collation:
    """Joins samples into a batch, with a user's function or else field by field.

    Args:
        by_field: Collators for the fields that they name.
        everywhere: A collator for all other fields that it suits. Those left over are stacked.
        function: It takes a list of samples, and replaces all of the above.
        into_one_row: It replaces them too. It takes the samples, and a mask of the real ones.
    """

    def __init__(
        self,
        by_field: Sequence[tuple[Fields, FieldCollator]] = (),
        everywhere: FieldCollator | None = None,
        function: Callable[[list[Any]], object] | None = None,
        into_one_row: Callable[[Columns, np.ndarray], Tree] | None = None,
    ) -> None:
        self._by_field = by_field
        self._named: dict[Path, FieldCollator | None] = {}  # What `by_field` has for each path.
        self._everywhere = everywhere
        self.function = function
        self.into_one_row = into_one_row
        self.takes_whole_samples = bool(function or into_one_row)
        self.collators = [collator for _, collator in by_field]
        if everywhere:
            self.collators.append(everywhere)
        self.is_chosen = bool(self.takes_whole_samples or self.collators)  # By the user.
        self.user_objects: list[object] = [] if function is None else [function]
        self.user_objects += [each.user_object for each in self.collators if each.is_user_code]
        self.runs_user_code = bool(self.user_objects)
        self.generators = OwnGenerators(self.user_objects)

        # The pipeline sets these once it has looked at the source.
        self.as_returned = False  # Whether nothing stands between a dataset and the function.
        self.untyped_values = False  # If so, a null among numbers is NaN.
        self.variety = Variety()  # How the rows of untyped values differ.
        self.missing_is_null = False  # If so, a field that a sample lacks is a null.
        self.surveyed_fields: Sequence[str] = ()  # All fields of such samples, if they are known.
        self.listed_fields: Sequence[str] = ()  # See `Traits`.
        self._kinds: dict[Path, Leaf] = {}
        self._axes = axes.FieldAxes(self._stacker_at)

    def check(self, fields: Schema) -> None:
        """Refuses names that the schema lacks, and keeps the schema for the collators."""
        leaves = tree.leaves(self._axes.learn(fields))
        self._kinds = {axes.with_first_items(path): leaf for path, leaf in leaves}
        for path, leaf in list(self._kinds.items()):
            # A list of images, or of lists of those, may be empty.
            while isinstance(leaf, Image) and len(path) > 1 and path[-1] == 0:
                path = path[:-1]
                self._kinds[path] = leaf
        for field, _ in self._by_field:
            try:
                for name in field.names:  # One may lie within another.
                    Fields(name).first(fields)
            except ArgumentError as error:
                raise ArgumentError(f"collate: {error}") from None

    def only_stacks(self, images: Fields) -> bool:
        """Returns whether these images are collated with no look at their pixels."""
        collators = [collator for field, collator in self._by_field if field.may_overlap(images)]
        if self._everywhere:
            collators.append(self._everywhere)
        return not self.takes_whole_samples and all(collator.row_by_row for collator in collators)

    def place_of(self, sample: Tree, path: Path) -> Place | None:
        """Returns where the image at `path` goes in the batch, if it is simply stacked."""
        if self.takes_whole_samples:
            return None
        fields, item, items = self._axes.position_of(sample, path)
        named = filter(None, map(self._named_collator, fields))
        collator = next(named, self._everywhere)
        layout = collator.layout if collator else "NCHW"
        return Place(fields[-1], layout, item, items) if layout and items else None

    def stacked_if_uniform(self, samples: Columns) -> Columns | None:
        """Returns whole rows as columns, if collating them needs no look at any one of them."""
        has_rules = self.is_chosen or self.untyped_values or self.missing_is_null
        if has_rules or self.listed_fields or not isinstance(samples.fields, PerSample):
            return None
        fields = stack_if_uniform(samples.fields.values)
        return None if fields is None else Columns(fields, len(samples))

    def ignores_cuts(self, samples: Columns) -> bool:
        """Returns whether collating the samples and then cutting them gives the same batches."""
        if self.is_chosen or not samples.is_flat:
            return False
        for _, column in tree.leaves(samples.fields):
            if isinstance(column, Jagged):
                lengths = column.lengths
                if (lengths != lengths[:1]).any():
                    return False
        return True

    def is_finished(self, joined: Columns) -> bool:
        """Returns whether the joined pieces of a batch need no more collating."""
        if self.is_chosen:
            return False
        return not any(isinstance(leaf, PerSample) for _, leaf in tree.leaves(joined.fields))

    def with_same_fields(self, pieces: list[Columns]) -> list[Columns]:
        """Gives each sample a null for the fields that only the survey or its batch has shown."""
        if not self.missing_is_null or self.takes_whole_samples:
            return pieces
        names = list(self.surveyed_fields)
        for piece in pieces:
            names += field_names(piece)
        return [completed(piece, names) for piece in pieces]

    def __call__(
        self,
        samples: Columns,
        pool: BufferPool,
        phase: Phase = "whole",
        valid: np.ndarray | None = None,
    ) -> Columns:
        """Collates the samples. If some may be fillers, `valid` marks the others."""
        if self.into_one_row and phase == "piece":
            fields = samples.fields
        elif self.into_one_row:
            are_real = np.ones(len(samples), bool) if valid is None else valid
            fields = self.into_one_row(samples, are_real)
        elif self.function is None:
            fields = self._collate_fields(samples, _Work(samples, pool, phase, len(samples)))
        elif phase == "piece":  # The function must see the whole slice.
            fields = PerSample(samples.rows())
        else:
            prepare = returned.value_of if self.as_returned else for_user
            fields = Untouched(self.function(list(map(prepare, samples.rows()))))
        return Columns(fields, len(samples))

    def _collate_fields(self, samples: Columns, work: _Work) -> Tree:
        image_inputs.refuse_undecoded(samples)
        (samples,) = self.with_same_fields([samples])
        if work.phase != "joined" and any(map(unbound.may_hold_labels, _lists_in(samples))):
            samples = Columns.of_rows(list(map(unbound.with_class_numbers, samples.rows())))
        return self._collate(samples.fields, (), work)

    def _collate(self, column: Tree, path: Path, work: _Work) -> Tree:
        """Collates the part of all samples that lies at `path`, with everything below it."""
        if stacker := self._stacker_for(column, path, work):
            work = work._replace(stacker=stacker, stacked_path=path)
        try:
            if rows := self._axes_in(column, path, work, is_named=bool(stacker)):
                items = axes.flattened(rows)
        except Mismatch as error:
            raise _in_field(path, error) from None
        if rows:
            return self._collate_items(items, path, work)
        return self._collate_values(column, path, work)

    def _stacker_at(self, path: Path) -> FieldCollator | None:
        """Returns the `Images` that names this field."""
        collator = self._named_collator(path) if path else None
        return collator if collator and collator.layout else None

    def _stacker_for(self, column: Tree, path: Path, work: _Work) -> FieldCollator | None:
        """Returns the `Images` that makes an axis of this field."""
        stacker = None if path == work.stacked_path else self._stacker_at(path)
        if stacker is None or isinstance(column, ImageBatch):
            return None
        first = column if tree.is_branch(column) else rows_of(column[:1], 1)[0]
        return stacker if axes.can_be_axis(first) else None

    def _axes_in(self, column: Tree, path: Path, work: _Work, is_named: bool) -> list[Tree]:
        """Returns the column's rows if each is an axis, or else nothing."""
        first = column.values[0] if isinstance(column, PerSample) and column.values else column
        if work.phase == "joined" and isinstance(first, axes.Waiting):
            return column.values
        if is_named and work.phase != "joined":
            return axes.as_axes(rows_of(column, work.length), self._axes.keys.get(path))
        if self._pads_each_step(path, work):
            return list(map(Axis, rows_of(column, work.length)))
        is_axis = isinstance(first, Axis) and len(first) > 0
        if work.stacker and isinstance(first, list) and tree.is_branch(first):
            is_axis = True
        named = self._named_collator(path) if is_axis else None
        if not is_axis or (named and named.takes_lists_whole) or self._stays_whole(path):
            return []
        return rows_of(column, work.length)

    def _pads_each_step(self, path: Path, work: _Work) -> bool:
        """A window whose steps are alike is one array, but must be padded as an uneven one is."""
        kind = self._kind_at(path)
        if not isinstance(kind, Window) or len(kind.shape) < 2:
            return False
        named = self._named_collator(path)
        return bool(named and named.pads) and path != work.unfolded_path

    def _collate_items(self, items: PerSample, path: Path, work: _Work) -> Tree:
        """Collates the items of each row's axis."""
        count = len(items) // work.length
        # Once stacked, numbers would look like sequences to a collator that is for all fields.
        if work.phase == "piece" and self._everywhere and not self._everywhere.row_by_row:
            return axes.folded(items, work.length, count, axes.Waiting)
        try:
            collated = self._collate(
                items, path, work._replace(length=len(items), unfolded_path=path)
            )
        except Mismatch as error:
            row, item = divmod(error.item, count)
            where = f"at item {item} of {tree.dotted(path)!r} "
            raise Mismatch(row, where + error.problem) from None
        kind = axes.Waiting if work.phase == "piece" else list
        return axes.folded(collated, work.length, count, kind)

    def _collate_values(self, column: Tree, path: Path, work: _Work) -> Tree:
        try:
            collator = self._collator_for(path, column) if self.collators else None
            if work.stacker and collator in (None, work.stacker):
                collator = self._if_images(work.stacker, column, path, work)
            if collator is None and path != work.stacked_path and self._stays_whole(path):
                return PerSample(rows_of(column, work.length))
            if self.untyped_values and path and not (collator and collator.keeps_nulls):
                column = self._as_numbers(column, path)
                if not work.stacker:
                    collator = collator or self._collator_for(path, column)
            if collator:
                is_named = collator is not self._everywhere
                field = FieldInfo(path, self._kind_at(path), is_named, work.samples)
                if work.per_sample > 1:
                    field = field._replace(samples=None, per_sample=work.per_sample)
                return work.run(collator, column, field)
            if isinstance(column, PerSample):
                column = _one_level_down(column, path)
            if not tree.is_branch(column):
                return stack(column, work.pool, work.per_sample)
        except Mismatch as error:
            raise _in_field(path, error) from None

        children = tree.children(column)
        parts = [
            self._collate(child, self._axes.path_of(path, name), work) for name, child in children
        ]
        collated = tree.rebuild(column, parts)
        if isinstance(collated, dict):
            return self._with_masks(collated, path)
        return collated

    def _if_images(
        self, stacker: FieldCollator, column: Tree, path: Path, work: _Work
    ) -> FieldCollator | None:
        """Within a stacked field, matrices and masks are stacked as they are."""
        if not isinstance(column, PerSample):
            return None
        value = self._typical_value(path, column)
        is_an_item = path == work.stacked_path and _looks_like_an_image(value)
        return stacker if is_an_item or stacker.suits(path, value) else None

    def _kind_at(self, path: Path) -> Leaf | None:
        return self._kinds.get(axes.with_first_items(path))

    def _as_numbers(self, column: Tree, path: Path) -> Tree:
        """Makes NaN of nulls among numbers, and floats of integers in a field that has floats."""
        kind = self._kind_at(path)
        array = kind if isinstance(kind, Array) else None
        has_floats = tree.for_every_item(path) in self.variety.floats
        if isinstance(column, PerSample):
            is_numeric = array is not None or has_floats
            if array and array.shape and set(map(type, column.values)) == {type(None)}:
                is_numeric = False  # These nulls stand for whole lists.
            column = PerSample(nulls_as_nan(column.values, is_numeric))
        # NumPy takes an empty list for floats.
        if array and array.dtype == "float64" and 0 not in array.shape:
            has_floats = True
        return integers_as_floats(column) if has_floats else column

    def _stays_whole(self, path: Path) -> bool:
        """Returns whether the values at `path` are delivered as a list, and not split further.

        Uneven records cannot be split into columns, unless a collator names one of those. Nor can
        a field that the survey has missed, since nothing tells its form in other batches.
        """
        if len(path) == 1 and self.surveyed_fields and path[0] not in self.surveyed_fields:
            return True
        is_listed = len(path) == 1 and path[0] in self.listed_fields
        if not is_listed and path not in self.variety.uneven:
            return False
        depth = len(path)
        for leaf_path in self._kinds:
            if leaf_path[:depth] != path:
                continue
            inner_paths = (leaf_path[:end] for end in range(depth + 1, len(leaf_path) + 1))
            if any(map(self._named_collator, inner_paths)):
                return False
        return True

    def _with_masks(self, fields: dict[str, Tree], path: Path) -> dict[str, Tree]:
        """Splits each padded field into its values and a field for its mask."""
        flat: dict[str, Tree] = {}
        for name, value in fields.items():
            if not isinstance(value, PaddedBatch):
                flat[name] = value
                continue
            collator = self._named_collator(self._axes.path_of(path, name)) or self._everywhere
            mask = (collator and collator.mask_name) or f"{name}_mask"
            if mask in fields:
                raise ArgumentError(f"Padded would overwrite the field {mask!r}. Set mask=False.")
            if mask in flat and not np.array_equal(flat[mask], value.mask):
                raise ArgumentError(f"Fields of different lengths cannot share the mask {mask!r}.")
            flat[name] = value.values
            flat[mask] = value.mask
        return flat

    def _named_collator(self, path: Path) -> FieldCollator | None:
        if path not in self._named:
            matching = (collator for field, collator in self._by_field if field.matching(path))
            self._named[path] = next(matching, None)
        return self._named[path]

    def _collator_for(self, path: Path, column: Tree) -> FieldCollator | None:
        if not path:
            return None
        if named := self._named_collator(path):
            return named
        everywhere = self._everywhere
        if everywhere is None:
            return None
        if self._stays_whole(path):
            is_list = everywhere.keeps_nulls and not everywhere.is_user_code
            return everywhere if is_list else None
        if tree.is_branch(column) or isinstance(column, ImageBatch):
            return None
        if everywhere.suits(path, self._typical_value(path, column)):
            return everywhere
        return None

    def _typical_value(self, path: Path, column: Column) -> object:
        """Returns the first value that is no null, or else one that is made after the schema."""
        if not isinstance(column, PerSample):
            return rows_of(column[:1], 1)[0]
        for value in column.values:
            if value is not None:
                return value
        kind = self._kind_at(path)
        return [] if isinstance(kind, Array) and kind.shape else None


class _Work(NamedTuple):
    """What the fields of one batch, or of one part of its samples, have in common."""

    samples: Columns
    pool: BufferPool
    phase: Phase
    length: int  # The rows of a column. Within an axis, each of its items is one.
    stacker: FieldCollator | None = None  # The `Images` for the field that this part lies in.
    stacked_path: Path | None = None
    unfolded_path: Path | None = None  # Of the field whose items have become the rows.

    @property
    def per_sample(self) -> int:
        return self.length // max(len(self.samples), 1)

    def run(self, collator: FieldCollator, column: Tree, field: FieldInfo) -> Tree:
        """Runs a collator once: on each piece if it can go row by row, or else after joining."""
        other_phase = "joined" if collator.row_by_row else "piece"
        if self.phase == other_phase:
            return column
        if tree.is_branch(column):
            column = PerSample(rows_of(column, self.length))
        return collator.collate(column, field, self.pool)


def _in_field(path: Path, error: Mismatch) -> Mismatch:
    where = f"in field {tree.dotted(path)!r} " if path else ""
    return Mismatch(error.item, where + error.problem)


def _looks_like_an_image(value: Tree) -> bool:
    """A few small matrices have three axes too."""
    return getattr(value, "ndim", 0) == 3 and unbound.is_image(value) and sorted(value.shape)[1] > 4


def _lists_in(samples: Columns) -> Iterator[list[Any]]:
    leaves = tree.leaves(samples.fields)
    return (column.values for _, column in leaves if isinstance(column, PerSample))


def _one_level_down(column: PerSample, path: Path) -> Tree:
    """Turns a list of dicts into a dict of columns, and likewise for tuples and lists."""
    values = column.values
    if path:
        fix = f"Keep such a field whole with collate={{{tree.dotted(path)!r}: collate.List()}}."
    else:
        fix = "Keep the common fields with Select."
    require_alike(values, _outline, "structure", fix)
    first = values[0]
    if not tree.is_branch(first):
        return column
    parts = [PerSample([value[name] for value in values]) for name, _ in tree.children(first)]
    return tree.rebuild(first, parts)


def _outline(node: Tree) -> object:
    if isinstance(node, dict):
        return set(node)
    if tree.is_branch(node):
        return f"a sequence of {len(node)}"
    return "a single value"
