import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raydl.core.columns import Row
from raydl.core.failure import Failure
from raydl.core.randomness import Draws
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Sample
from raydl.errors import ArgumentError
from raydl.imaging import clips, ops, options
from raydl.imaging.labels.auto_binding import require_per_box_fields
from raydl.imaging.labels.bound_field import (
    BoundField,
    Boxes,
    Intrinsics,
    Keypoints,
    LostBinding,
    Masks,
)
from raydl.imaging.labels.labelled_image import IMAGE, LabelledImage, labelled_images_in
from raydl.imaging.lazy_image import LazyImage, Pixels, Render
from raydl.imaging.materializing import render_in_place
from raydl.transforms.base import BuiltInTransform, Field, Step, as_images, for_each_leaf
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.pad import fill_for


class _Tile(NamedTuple):
    scene: LabelledImage
    moves: tuple[ops.Resize] | tuple[ops.Resize, ops.Crop]  # To the part of it that shows.
    window: ops.Crop  # Where that lies in the mosaic.


class Mosaic(BuiltInTransform):
    """Join four images around a random point, with all their boxes, masks and keypoints.

    The four are neighbours in the global batch, and each is first fitted into half of `size`.
    Other fields stay the sample's own. A sample without three real, good neighbours is fitted
    into `size` alone. Follow it with `SanitizeBoundingBoxes`.

    Example:
        [T.Decode(boxes="boxes", per_box=["labels"]), T.Mosaic(640), T.SanitizeBoundingBoxes()]
    """

    _random = "draws"

    def __init__(
        self,
        size: int | Sequence[int],
        fill: float | Sequence[float] = 0,
        *,
        field: Field = "image",
    ) -> None:
        self.size, self.fill = options.size("size", size), options.per_channel("fill", fill)
        self._fields = Fields(field)

    def _step(self) -> Step:
        step = super()._step()
        return step._replace(group=4, needs_places=True, needs_the_cpu=True, moves=self._fields)

    def _check(self, fields: Schema) -> Schema:
        for_each_leaf(self._fields, fields, lambda _, leaf: clips.refuse(leaf))
        return as_images(self._fields, fields)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        ready = [context.attempt(self._prepared, sample) for sample in samples]
        ready = render_in_place(ready, context.render, self._fields)
        good = {row: each for row, each in enumerate(ready) if not isinstance(each, Failure)}
        scenes = {row: labelled_images_in(each, self._fields)[0] for row, each in good.items()}
        groups = {row: group for group in context.groups(4, ready) for row in group}

        def joined(sample: Sample, row: int) -> Sample:
            own = [scenes[each] for each in groups.get(row, [row])]
            tiles = self._lay_out(own, Draws(context.keys[row], context.number))
            return scenes[row].put_back(sample, self._join(scenes[row], tiles, context.render))

        return [context.attempt(joined, sample, row) for row, sample in enumerate(ready)]

    def _prepared(self, sample: Sample) -> Sample:
        scenes = labelled_images_in(sample, self._fields)
        if len(scenes) != 1:
            raise ArgumentError(f"it takes one image a sample, but field= names {len(scenes)}.")
        bound = scenes[0].values.values()
        if any(isinstance(each, Intrinsics) for each in bound):
            raise LostBinding("four images have no one camera matrix.")
        if boxes := next((each for each in bound if isinstance(each, Boxes)), None):
            require_per_box_fields(sample, boxes)
        return scenes[0].put_back(sample, scenes[0].values)

    def _lay_out(self, scenes: list[LabelledImage], draws: Draws) -> list[_Tile]:
        if len(scenes) == 1:
            resize = _fitted(scenes[0], self.size)
            return [_Tile(scenes[0], (resize,), ops.Crop(0, 0, resize.height, resize.width))]
        centre = [min(max(round(draws.uniform(0.25, 0.75) * n), 1), n - 1) for n in self.size]
        tiles = []
        for corner in np.ndindex(2, 2):
            scene = scenes.pop(draws.below(len(scenes)))
            resize = _fitted(scene, (self.size[0] / 2, self.size[1] / 2))
            sides = (resize.height, resize.width)
            (top, y, height), (left, x, width) = map(_span, corner, centre, sides, self.size)
            moves = (resize, ops.Crop(top, left, height, width))
            tiles.append(_Tile(scene, moves, ops.Crop(y, x, height, width)))
        return tiles

    def _join(self, own: LabelledImage, tiles: list[_Tile], render: Render) -> dict[str, Any]:
        image: LazyImage = own.values[IMAGE]
        if any(tile.scene.values[IMAGE].kind != image.kind for tile in tiles):
            raise ArgumentError("its neighbours' images differ in channels or dtype.")
        images = [tile.scene.values[IMAGE] for tile in tiles]
        canvas = self._pasted(
            images, [t.moves for t in tiles], tiles, fill_for(image.kind, self.fill), render
        )
        joined: dict[str, Any] = {IMAGE: replace(image, origin=canvas, size=self.size, recorded=())}
        for name, field in own.values.items():
            if name != IMAGE:
                parts = [tile.scene.values[name] for tile in tiles]
                value = self._join_bound(parts, tiles, render)
                joined[name] = replace(field, value=value, size=self.size)
        return joined

    def _join_bound(self, parts: list[BoundField], tiles: list[_Tile], render: Render) -> Any:
        first = parts[0]
        if isinstance(first, Masks):
            moves = [
                [replace(resize, filter="nearest-exact"), *rest] for _, (resize, *rest), _ in tiles
            ]
            masks, fill = [part.value for part in parts], (first.mask_fill,)
            if first.per_box:
                each = zip(masks, moves, tiles, strict=True)
                planes = [
                    self._pasted([m], [own], [t], fill, render).transpose(2, 0, 1)
                    for m, own, t in each
                ]
                canvas = np.concatenate(planes).transpose(1, 2, 0)
            elif len({mask.origin.shape[2] for mask in masks}) > 1:
                raise LostBinding(
                    "masks differ in number. If each is an object's, add them to per_box."
                )
            else:
                canvas = self._pasted(masks, moves, tiles, fill, render)
            return replace(first.value, origin=canvas, size=self.size, recorded=())

        values = [
            functools.reduce(
                BoundField.after, [*tile.moves, self._placing(tile.window)], part
            ).value
            for part, tile in zip(parts, tiles, strict=True)
        ]
        if all(isinstance(value, list | tuple) for value in values):
            return [entry for value in values for entry in value]
        filled = [np.asarray(value) for value in values if len(value)]
        is_single = isinstance(first, Keypoints) and first.flip_pairs and first.value.ndim == 2
        return (np.stack if is_single else np.concatenate)(filled) if filled else values[0]

    def _placing(self, window: ops.Crop) -> ops.Pad:
        right, bottom = (
            self.size[1] - window.left - window.width,
            self.size[0] - window.top - window.height,
        )
        return ops.Pad(window.left, window.top, right, bottom, "constant", (0,))

    def _pasted(
        self,
        images: list[LazyImage],
        moves: Sequence[Sequence[ops.Geometric]],
        tiles: list[_Tile],
        fill: tuple[float, ...],
        render: Render,
    ) -> np.ndarray:
        moved = [
            functools.reduce(LazyImage.then, own, each)
            for each, own in zip(images, moves, strict=True)
        ]
        canvas = None
        for pixels, tile in zip(render(moved), tiles, strict=True):
            if not isinstance(pixels, Pixels):
                raise pixels.error
            if canvas is None:
                canvas = ops.empty_planes((*self.size, pixels.shape[2]), pixels.dtype.type)
                canvas[:] = np.array(fill).astype(canvas.dtype)
            tile.window.cut(canvas)[:] = (
                pixels.chw().transpose(1, 2, 0) if pixels.levels else pixels.array
            )
        assert canvas is not None
        return canvas


def _fitted(scene: LabelledImage, room: tuple[float, float]) -> ops.Resize:
    size = scene.values[IMAGE].size
    scale = min(room[0] / size[0], room[1] / size[1])
    height, width = (max(round(side * scale), 1) for side in size)
    return ops.Resize(height, width, "bilinear", True)


def _span(is_after: int, centre: int, side: int, limit: int) -> tuple[int, int, int]:
    """Along one axis: where what shows starts in the tile and in the mosaic, and its length."""
    length = min(side, limit - centre if is_after else centre)
    return (0, centre, length) if is_after else (side - length, centre - length, length)
