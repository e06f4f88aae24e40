"""The step that joins four neighbouring samples into one image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raydl.core.columns import Row
from raydl.core.failure import Failure
from raydl.core.randomness import Draws
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Sample, Tree
from raydl.errors import ArgumentError
from raydl.imaging import clips, ops, options
from raydl.imaging.labels.bound_field import BoundField, LostBinding
from raydl.imaging.labels.crop_corner import CropCorner
from raydl.imaging.labels.intrinsics import Intrinsics
from raydl.imaging.labels.keypoints import Keypoints
from raydl.imaging.labels.labelled_image import IMAGE, LabelledImage, labelled_images_in
from raydl.imaging.labels.masks import Masks
from raydl.imaging.labels.per_box import require_per_box_fields
from raydl.imaging.lazy_image import LazyImage, Pixels, Render
from raydl.imaging.materializing import render_in_place
from raydl.transforms.base import BuiltInTransform, FieldNames, Step, as_images, for_each_leaf
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.padding import fill_for

_ROUNDING = 1e-3  # A point on the edge of its image stays.


class _Tile(NamedTuple):
    labelled: LabelledImage
    resize: ops.Resize
    visible: ops.Crop | None  # The part of the resized image that shows, or `None` for all.
    window: ops.Crop  # Where that lies in the mosaic.

    def moves(self, for_masks: bool = False) -> list[ops.Geometric]:
        """Returns the operations that take the image to the part of it that shows."""
        resize = replace(self.resize, filter="nearest-exact") if for_masks else self.resize
        if self.visible is None:
            return [resize]
        return [resize, self.visible]


class _Span(NamedTuple):
    """Describes the visible part of a tile along one axis."""

    start_in_tile: int
    start_in_mosaic: int
    length: int


class Mosaic(BuiltInTransform):
    """Join four images around a random point, with all their boxes, masks and keypoints.

    The four are neighbours in the global batch, and each is first fitted into half of `size`.
    Other fields stay the sample's own. A sample without three real, good neighbours is fitted
    into `size` alone. A keypoint that an earlier crop has cut off stays outside the mosaic. Follow
    it with `SanitizeBoundingBoxes`.

    Example:
        [T.Decode(boxes="boxes", per_box=["labels"]), T.Mosaic(640), T.SanitizeBoundingBoxes()]
    """

    _random = "draws"

    def __init__(
        self,
        size: int | Sequence[int],
        fill: float | Sequence[float] = 0,
        *,
        field: FieldNames = "image",
    ) -> None:
        self.size = options.size("size", size)
        self.fill = options.per_channel("fill", fill)
        self._fields = Fields(field)

    def _step(self) -> Step:
        step = super()._step()
        return step._replace(group=4, needs_places=True, needs_the_cpu=True, moves=self._fields)

    def _check(self, fields: Schema) -> Schema:
        for_each_leaf(self._fields, fields, lambda _, leaf: clips.refuse(leaf))
        return as_images(self._fields, fields)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        samples = [context.attempt(self._prepare, sample) for sample in samples]
        samples = render_in_place(samples, context.render, self._fields)
        images = {
            row: labelled_images_in(sample, self._fields)[0]
            for row, sample in enumerate(samples)
            if not isinstance(sample, Failure)
        }
        groups = {row: group for group in context.groups(4, samples) for row in group}

        def join(sample: Sample, row: int) -> Sample:
            members = [images[member] for member in groups.get(row, [row])]
            tiles = self._lay_out(members, Draws(context.keys[row], context.number))
            return images[row].put_back(sample, self._join(images[row], tiles, context.render))

        return [context.attempt(join, sample, row) for row, sample in enumerate(samples)]

    def _prepare(self, sample: Sample) -> Sample:
        """Refuses a sample that cannot be joined, and makes its image a lazy one."""
        images = labelled_images_in(sample, self._fields)
        if len(images) != 1:
            raise ArgumentError(f"it takes one image a sample, but field= names {len(images)}.")
        labelled = images[0]
        if any(isinstance(label, Intrinsics) for label in labelled.labels.values()):
            raise LostBinding("four images have no one camera matrix.")
        if boxes := labelled.boxes:
            require_per_box_fields(sample, boxes)
        return labelled.put_back(sample, labelled.values)

    def _lay_out(self, images: list[LabelledImage], draws: Draws) -> list[_Tile]:
        height, width = self.size
        if len(images) == 1:
            resize = _fit(images[0].image.size, self.size)
            window = ops.Crop(0, 0, resize.height, resize.width)
            return [_Tile(images[0], resize, visible=None, window=window)]

        centre_y = _draw_centre(height, draws)
        centre_x = _draw_centre(width, draws)
        tiles = []
        for is_below, is_right in np.ndindex(2, 2):
            labelled = images.pop(draws.below(len(images)))
            resize = _fit(labelled.image.size, (height / 2, width / 2))
            rows = _span(bool(is_below), centre_y, resize.height, height)
            columns = _span(bool(is_right), centre_x, resize.width, width)
            size = (rows.length, columns.length)
            visible = ops.Crop(rows.start_in_tile, columns.start_in_tile, *size)
            window = ops.Crop(rows.start_in_mosaic, columns.start_in_mosaic, *size)
            tiles.append(_Tile(labelled, resize, visible, window))
        return tiles

    def _join(self, own: LabelledImage, tiles: list[_Tile], render: Render) -> dict[str, Tree]:
        images = [tile.labelled.image for tile in tiles]
        if any(image.kind != own.image.kind for image in images):
            raise ArgumentError("its neighbours' images differ in channels or dtype.")
        canvas = self._paste(images, tiles, fill_for(own.image.kind, self.fill), render)
        joined: dict[str, Tree] = {IMAGE: self._with_canvas(own.image, canvas)}
        for name, label in own.labels.items():
            if isinstance(label, CropCorner):  # It stays the sample's own, as other fields do.
                joined[name] = label.user_value()
                continue
            parts = [tile.labelled.values[name] for tile in tiles]
            if isinstance(parts[0], Masks):
                value = self._join_masks(parts, tiles, render)
            else:
                value = self._join_values(parts, tiles)
            joined[name] = label.copy_with(value=value, size=self.size)
        return joined

    def _join_masks(self, parts: list[Masks], tiles: list[_Tile], render: Render) -> LazyImage:
        masks = [part.value for part in parts]
        fill = (parts[0].mask_fill,)
        if parts[0].per_box:  # Each object keeps a plane of its own.
            canvases = [
                self._paste([mask], [tile], fill, render, are_masks=True)
                for mask, tile in zip(masks, tiles, strict=True)
            ]
            planes = np.concatenate([canvas.transpose(2, 0, 1) for canvas in canvases])
            return self._with_canvas(masks[0], planes.transpose(1, 2, 0))
        if len({len(part.planes) for part in parts}) > 1:
            raise LostBinding(
                "masks differ in number. If each is an object's, add them to per_box."
            )
        return self._with_canvas(masks[0], self._paste(masks, tiles, fill, render, are_masks=True))

    def _join_values(self, parts: list[BoundField], tiles: list[_Tile]) -> Tree:
        """Joins boxes, keypoints or the values of a `per_box` field."""
        values = []
        for part, tile in zip(parts, tiles, strict=True):
            for op in (*tile.moves(), self._padding_around(tile.window)):
                part = part.moved_by(op)
            if isinstance(part, Keypoints):
                values.append(self._off_other_tiles(part.value, tile.window))
            else:
                values.append(part.value)
        if all(isinstance(value, list | tuple) for value in values):
            return [entry for value in values for entry in value]
        arrays = [np.asarray(value) for value in values if len(value)]
        if not arrays:
            return values[0]
        first = parts[0]
        is_one_skeleton = (
            isinstance(first, Keypoints) and first.flip_pairs and first.value.ndim == 2
        )
        if is_one_skeleton:
            return np.stack(arrays)
        return np.concatenate(arrays)

    def _off_other_tiles(self, points: np.ndarray, window: ops.Crop) -> np.ndarray:
        """Puts at (-1, -1) the points that had left their image, and would now lie on another."""
        whole = ops.Crop(0, 0, *self.size)
        points = points.copy()
        points[_lie_in(whole, points) & ~_lie_in(window, points), :2] = -1
        return points

    def _padding_around(self, window: ops.Crop) -> ops.Pad:
        height, width = self.size
        right = width - window.left - window.width
        bottom = height - window.top - window.height
        return ops.Pad(window.left, window.top, right, bottom, "constant", (0,))

    def _with_canvas(self, image: LazyImage, canvas: np.ndarray) -> LazyImage:
        return replace(image, origin=canvas, size=self.size, recorded=())

    def _paste(
        self,
        images: list[LazyImage],
        tiles: list[_Tile],
        fill: tuple[float, ...],
        render: Render,
        are_masks: bool = False,
    ) -> np.ndarray:
        """Renders each image into its tile's window of a new HWC canvas."""
        moved = []
        for image, tile in zip(images, tiles, strict=True):
            for op in tile.moves(for_masks=are_masks):
                image = image.then(op)
            moved.append(image)

        canvas = None
        for pixels, tile in zip(render(moved), tiles, strict=True):
            if not isinstance(pixels, Pixels):
                raise pixels.error
            if canvas is None:
                canvas = ops.empty_planes((*self.size, pixels.shape[2]), pixels.dtype.type)
                canvas[:] = np.array(fill).astype(canvas.dtype)
            finished = pixels.chw().transpose(1, 2, 0) if pixels.levels else pixels.array
            tile.window.cut(canvas)[:] = finished
        assert canvas is not None
        return canvas


def _lie_in(window: ops.Crop, points: np.ndarray) -> np.ndarray:
    x = points[..., 0] - window.left
    y = points[..., 1] - window.top
    return (
        (x > -_ROUNDING)
        & (x < window.width + _ROUNDING)
        & ((y > -_ROUNDING) & (y < window.height + _ROUNDING))
    )


def _draw_centre(side: int, draws: Draws) -> int:
    centre = round(draws.uniform(0.25, 0.75) * side)
    return min(max(centre, 1), side - 1)


def _fit(size: ops.Size, room: tuple[float, float]) -> ops.Resize:
    """Returns the resize that makes an image as large as fits, in its own proportions."""
    scale = min(room[0] / size[0], room[1] / size[1])
    height, width = (max(round(side * scale), 1) for side in size)
    return ops.Resize(height, width, "bilinear", antialias=True)


def _span(is_after_centre: bool, centre: int, tile_side: int, mosaic_side: int) -> _Span:
    if is_after_centre:
        length = min(tile_side, mosaic_side - centre)
        return _Span(start_in_tile=0, start_in_mosaic=centre, length=length)
    length = min(tile_side, centre)
    return _Span(start_in_tile=tile_side - length, start_in_mosaic=centre - length, length=length)
