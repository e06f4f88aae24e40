"""The transform that runs a user's function. It needs real pixels, so it ends a fused run."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from raydl.batching.column_map import ColumnMap
from raydl.core import arguments, tree, tv_tensors
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.core.own_generators import OwnGenerators
from raydl.core.randomness import key as hashed
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Path, Sample, Tree
from raydl.core.user_code import seed_globals
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.labels import unbound
from raydl.imaging.labels.bound_field import BoundField
from raydl.imaging.labels.labelled_image import LabelledImage, map_labelled_images
from raydl.imaging.labels.rebinding import Renames, check_renames, rebind
from raydl.imaging.lazy_image import LazyImage, for_user
from raydl.imaging.materializing import Rendered, materialize
from raydl.storage.lazy_file import LazyFile
from raydl.transforms.base import (
    BuiltInTransform,
    FieldNames,
    Step,
    step_of,
)
from raydl.transforms.internal import files, read_on_lookup
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.sharing import Shared, Sharing
from raydl.transforms.internal.torchvision_bridge import argument_for, moves_pixels


class Map(BuiltInTransform):
    """Run a Python function on each sample, or on each field that `field` names.

    Images arrive as CHW tensors, so torchvision's transforms work. `random`, NumPy, torch and the
    Albumentations pipelines that the function holds are seeded for the call, alike for all fields
    of a sample unless `shared` says otherwise. Bound boxes, masks and keypoints reach
    torchvision's v2 transforms as its typed tensors.

    Args:
        batched: The function takes a dict of columns and returns one, row for row. A column is a
            NumPy array, or a list where its rows differ in shape. It sees any part of a batch, or
            several batches, so it must treat rows independently. For random numbers, give it a
            second parameter, `rng`, which is a `RowGenerator`.
        columns: With `batched`, the function gets only these columns. Those that it returns are
            replaced or added, and all others stay as they are.
        renames: Says where the function puts the image or a bound label that it also changes, as
            in `{"boxes": "target.boxes", "masks": None}`. `None` means that it drops the label.

    Example:
        T.Map(torchvision.transforms.v2.RandAugment(), field="image")
    """

    _random = "map"

    def __init__(
        self,
        fn: Callable[..., Any],
        field: FieldNames | None = None,
        *,
        shared: Shared = True,
        batched: bool = False,
        columns: str | Sequence[str] | None = None,
        renames: Mapping[str, str | None] | None = None,
    ) -> None:
        self.fn = require_function(fn)
        self._generators = OwnGenerators(fn)
        self._column_map: ColumnMap | None = None
        if arguments.flag("batched", batched):
            if field is not None:
                raise ArgumentError("A batched Map takes columns=, not field=.")
            names = None if columns is None else arguments.names("columns", columns)
            self._column_map = ColumnMap(fn, names)
        elif columns is not None:
            raise ArgumentError("columns= needs batched=True. For single samples, use field=.")
        self.field = None if field is None else Fields(field)
        self._sharing = Sharing(shared)
        if self._sharing.names_lists and field is None:
            raise ArgumentError(f"shared={shared!r} needs field=, or the function is called once.")
        self._renames = check_renames(renames)

    def _may_touch(self, fields: Fields) -> bool:
        """Returns whether the function may be given any of these fields."""
        if self._column_map and self._column_map.names is not None:
            return any(fields.may_overlap(Fields(name)) for name in self._column_map.names)
        return self.field is None or fields.may_overlap(self.field)

    def _check(self, fields: Schema) -> None:
        if self.field:
            self.field.first(fields)
            self._sharing.check([self.field], fields)
        if self._column_map:
            self._column_map.chosen(fields)

    def _takes_columns(self, columns: Columns) -> bool:
        return self._column_map is not None and self._column_map.takes(columns)

    def _run_on_columns(self, columns: Columns, keys: np.ndarray, number: int) -> Columns:
        assert self._column_map
        return self._column_map.apply(columns, keys, number)

    def _step(self) -> Step:
        moves = self.field if moves_pixels(self.fn) else None
        step = super()._step()._replace(fields=self.field, moves=moves)
        return step._replace(is_shared=self._sharing.is_total)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        results = self._run_once(samples, context)
        # A function may have failed only because its copy of the sample had a file for bytes.
        failed = [row for row, result in enumerate(results) if isinstance(result, Failure)]
        if rows := [row for row in failed if tree.holds([samples[row]], LazyFile)]:
            with_bytes = files.read([samples[row] for row in rows], kind=LazyFile)
            for row, result in zip(rows, self._run_once(with_bytes, context.of(rows)), strict=True):
                results[row] = result
        return results

    def _run_once(self, samples: list[Row], context: TransformContext) -> list[Row]:
        if self.field and moves_pixels(self.fn) and any(map(_has_bound_fields, samples)):
            return map_labelled_images(samples, self.field, partial(self._run_with_labels, context))
        if self._column_map:
            return _run_batched(self._column_map, self._renames, samples, context)
        rendered = materialize(samples, context.render, self.field, Rendered)
        with self._generators.borrowed():
            return super()._run(rendered, context)

    def _apply(self, sample: Tree, key: int, number: int) -> Sample:
        def call(path: Path, part: Rendered) -> Tree:
            own = hashed(str(self._random), key, number, self._sharing.view(path))
            seed_globals(own)
            self._generators.seed(own)
            labels_outside = bool(path) and _leaves_labels(sample, path, part)
            with argument_for(self.fn, part.before, for_user(part.after), labels_outside) as given:
                result = read_on_lookup.call(partial(self._call, key=own), given)
            if result is None:
                raise ArgumentError(f"{self.fn!r} returned None. It must return the new value.")
            result = result if path else tree.as_sample(result)
            return rebind(part.before, part.after, result, whole=not path, renames=self._renames)

        if self.field is None:
            return call((), sample)
        return self.field.replace(sample, call)

    def _call(self, value: Tree, key: int) -> Tree:
        return self.fn(value)

    def _run_with_labels(
        self, context: TransformContext, images: list[LabelledImage], rows: list[int]
    ) -> list[Row]:
        """Runs a v2 transform on each image together with its labels, so that it moves those."""
        context = context.of(rows)
        context = context._replace(keys=self._sharing.keys_of(images, context.keys))
        return step_of(Map(self.fn)).run([image.values for image in images], context)


class UserTransform(Map):
    """Runs a user's `Transform`. It is numbered apart, so adding one changes no `Map`'s draws."""

    _random = "transform"

    def __repr__(self) -> str:
        return repr(self.fn)

    def _step(self) -> Step:
        return super()._step()._replace(name=type(self.fn).__name__)

    def _call(self, value: Tree, key: int) -> Tree:
        return self.fn(value, np.random.Generator(np.random.Philox(key)))


def _run_batched(
    function: ColumnMap, renames: Renames, samples: list[Row], context: TransformContext
) -> list[Row]:
    """Runs a function of columns on samples that are rows."""
    chosen = [context.attempt(function.chosen, sample) for sample in samples]
    chosen = files.read(chosen, kind=LazyFile)
    parts = materialize(chosen, context.render, None, Rendered)
    good_rows = [row for row, part in enumerate(parts) if not isinstance(part, Failure)]
    given = [for_user(parts[row].after) for row in good_rows]
    keys = np.array(context.of(good_rows).keys, np.uint64)
    results = function.apply_to_rows(given, keys, context.number)

    def finished(result: Sample, row: int) -> Sample:
        part = parts[row]
        result = _retyped(part.after, result)
        before = part.before
        whole = function.names is None
        if not whole:  # A column that the function does not return stays, and is not missing.
            renamed = {name.partition(".")[0] for name in renames}
            before = {name: before[name] for name in before if name in result or name in renamed}
        result = rebind(before, part.after, result, whole, renames)
        return function.merged(samples[row], result)

    for row, result in zip(good_rows, results, strict=True):
        parts[row] = context.attempt(finished, result, row)
    return parts


def _has_bound_fields(sample: Row) -> bool:
    return any(isinstance(leaf, BoundField) for _, leaf in tree.leaves(sample))


def _leaves_labels(sample: Tree, path: Path, part: Rendered) -> bool:
    """Returns whether an image in this part of the sample has labels outside of it."""
    if not unbound.may_hold_labels([sample], BoundField):
        return False
    if unbound.MAIN_IMAGE.matching(path):
        whole = tree.map_leaves(sample, lambda _, leaf: getattr(leaf, "before", leaf))
        if any(at[: len(path)] != path for at in unbound.labels_in(dict(tree.leaves(whole)))):
            return True
    images = (leaf for _, leaf in tree.leaves(part.before) if isinstance(leaf, LazyImage))
    image_ids = {image.image_id for image in images if image.image_id}
    return any(
        isinstance(leaf, BoundField) and leaf.image_id in image_ids
        for _, leaf in tree.leaves(sample)
    )


def _retyped(given: Tree, result: Tree) -> Tree:
    """Typed labels lose their type in a column, and get it back in their row."""

    def retyped(path: Path, leaf: Tree) -> Tree:
        model = tree.get(given, path) if tree.has(given, path) else None
        is_label = tv_tensors.kind_of(model) in tv_tensors.LABELS
        return tv_tensors.like(model, leaf) if is_label and isinstance(leaf, np.ndarray) else leaf

    return tree.map_leaves(result, retyped) if unbound.may_hold_labels([given]) else result


def require_function(fn: object) -> Callable[..., Any]:
    if not callable(fn):
        raise ArgumentTypeError(f"fn must be a function, not {fn!r}.")
    return fn
