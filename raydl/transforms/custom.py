"""Transforms that run a user's code. They need real pixels, so they end a fused run of steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydl.batching import column_map
from raydl.core import arguments, schema, tree
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure, attempt
from raydl.core.randomness import Draws
from raydl.core.randomness import key as hashed
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Path, Sample, Tree
from raydl.core.user_code import borrowed_globals, seed_globals
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging import ops
from raydl.imaging.followers import Follower
from raydl.imaging.picture import Picture, for_user
from raydl.imaging.settling import settle
from raydl.transforms.base import BuiltInTransform, Field, ImageTransform, Step, Turn, for_each_leaf


@dataclass(frozen=True)
class _Settled:
    """A part of a sample before and after rendering, so that its bindings can be put back."""

    before: Tree
    after: Tree


class Map(BuiltInTransform):
    """Run a Python function on each sample, or on each field that `field` names.

    Images arrive as CHW tensors, so torchvision's transforms work. `random`, NumPy and torch are
    seeded for the call, alike for all views of a sample unless `shared` is False.

    With `batched`, it takes a dict of columns and returns one, row for row. A column is a NumPy
    array, or a list where its rows differ in shape. It sees any part of a batch, or several
    batches, so it must treat rows independently and draw no random numbers.

    Example:
        T.Map(torchvision.transforms.v2.RandAugment(), field="image")
    """

    _random = "map"

    def __init__(
        self,
        fn: Callable[..., Any],
        field: Field | None = None,
        *,
        shared: bool = True,
        batched: bool = False,
    ) -> None:
        self.fn = _function(fn)
        self._batched = arguments.flag("batched", batched)
        if batched and field is not None:
            raise ArgumentError("A batched Map takes all columns. Leave out field.")
        self.field = None if field is None else Fields(field)
        self._shared = arguments.flag("shared", shared)

    def _check(self, fields: Schema) -> None:
        if self.field:
            self.field.first(fields)

    def _apply_to_columns(self, columns: Columns) -> Columns | None:
        result = attempt(column_map.apply, self.fn, columns) if self._batched else None
        return result if isinstance(result, Columns) else None  # Row by row, a bad one is found.

    def _run(self, samples: list[Row], turn: Turn) -> list[Row]:
        settled = settle(samples, turn.render, self.field, _Settled)
        if self._batched:
            return self._run_batched(settled)
        with borrowed_globals():
            return super()._run(settled, turn)

    def _apply(self, sample: Tree, key: int, number: int) -> Sample:
        def call(path: Path, part: _Settled) -> Any:
            own = hashed(str(self._random), key, number, "" if self._shared else tree.dotted(path))
            seed_globals(own)
            result = self._call(for_user(part.after), own)
            if result is None:
                raise ArgumentError(f"{self.fn!r} returned None. It must return the new value.")
            return _rebind(part.before, result if path else tree.as_sample(result), whole=not path)

        if self.field is None:
            return call((), sample)
        return self.field.replace(sample, call)

    def _call(self, value: Tree, key: int) -> Tree:
        return self.fn(value)

    def _run_batched(self, settled: list[Any]) -> list[Row]:
        good = [part for part in settled if not isinstance(part, Failure)]
        results = iter(column_map.apply_to_rows(self.fn, [for_user(part.after) for part in good]))

        def finished(part: _Settled | Failure) -> Row:
            if isinstance(part, Failure) or isinstance(row := next(results), Failure):
                return part if isinstance(part, Failure) else row
            return attempt(_rebind, part.before, row, True)

        return list(map(finished, settled))


class UserTransform(Map):
    """Runs a user's `Transform`. It is numbered apart, so adding one changes no `Map`'s draws."""

    _random = "transform"

    def __repr__(self) -> str:
        return repr(self.fn)

    def _step(self) -> Step:
        return super()._step()._replace(name=type(self.fn).__name__)

    def _call(self, value: Tree, key: int) -> Tree:
        return self.fn(value, np.random.Generator(np.random.Philox(key)))


class Dali(ImageTransform):
    """Splice in DALI operators: `fn` takes the node of an HWC image and returns another.

    DALI's own random operators depend on a sample's slot in a batch, so they break the rule that
    every world size sees the same batches.

    Example:
        T.Dali(lambda image: nvidia.dali.fn.jpeg_compression_distortion(image, quality=30))
    """

    def __init__(self, fn: Callable[[Any], Any], field: Field = "image") -> None:
        super().__init__(field)
        self.fn = _function(fn)

    def _check(self, fields: Schema) -> Schema:
        return for_each_leaf(self._fields, super()._check(fields), lambda *_: schema.UNKNOWN)

    def _ops(self, picture: Picture, draws: Draws) -> list[ops.Op]:
        return [ops.Custom(self.fn)]

    def _run(self, samples: list[Row], turn: Turn) -> list[Row]:
        def as_pictures(before: Tree, after: Tree) -> Tree:
            return tree.combine(
                [before, after], lambda _, pair: _continued(pair[0], pair[1].array, False)
            )

        return settle(super()._run(samples, turn), turn.render, self._fields, as_pictures)

    def _record_on_columns(self, columns: Columns, turn: Turn) -> None:
        """It renders, which may fail for single samples."""


def _function(fn: object) -> Callable[..., Any]:
    if not callable(fn):
        raise ArgumentTypeError(f"fn must be a function, not {fn!r}.")
    return fn


def _rebind(before: Tree, result: Tree, whole: bool) -> Tree:
    """Images and bound fields that are still in their places go on as they were."""
    marked = {
        path: leaf for path, leaf in tree.leaves(before) if isinstance(leaf, Picture | Follower)
    }
    sizes: dict[Any, ops.Size] = {}

    def continued(path: Path, value: Any) -> Any:
        old = marked.get(path)
        if not isinstance(old, Picture) or not _is_image(value):
            return value
        is_chw = schema.is_tensor(value) and value.ndim == 3
        pixels = value.numpy(force=True).transpose(1, 2, 0) if is_chw else Picture.of(value).origin
        picture = _continued(old, np.asarray(pixels), may_resize=whole)
        sizes[old.leader] = picture.size
        return picture

    result = tree.map_leaves(result, continued)
    for path, old in marked.items():
        if isinstance(old, Follower) and tree.has(result, path):
            resized = replace(old, size=sizes.get(old.leader, old.size))
            result = tree.update(result, path, resized.holding)
    return result


def _is_image(value: Any) -> bool:
    kind = schema.kind_of(value)
    if isinstance(kind, schema.Array) and len(kind.shape) == 3:
        channels = kind.shape[0] if schema.is_tensor(value) else min(value.shape[::2])
        return kind.dtype in ("uint8", "float32") and channels in (1, 3, 4)
    return isinstance(kind, schema.Image)


def _continued(old: Picture, pixels: np.ndarray, may_resize: bool) -> Picture:
    if pixels.ndim != 3:
        raise ArgumentError(f"expected an HWC image, but got shape {pixels.shape}.")
    size = (pixels.shape[0], pixels.shape[1])
    if old.leader and size != old.size and not may_resize:
        raise ArgumentError(
            "it changed the size of an image whose boxes or masks cannot follow. Use raydl's "
            "geometric transforms, or a Map over the whole sample that moves them too."
        )
    kind = schema.Image(pixels.shape[2], pixels.dtype.name)
    return Picture(pixels, old.origin_mode, size, kind, leader=old.leader)
