"""The step that gives each image the one of several sizes that is nearest to its shape."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from raydl.core import arguments, schema, tree
from raydl.core.randomness import Draws
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Path, Sample, Tree
from raydl.errors import ArgumentError, ArgumentTypeError, BadImage
from raydl.imaging import ops, options
from raydl.imaging.labels.bound_field import LostBinding, is_label
from raydl.imaging.labels.crop_corner import CropCorner
from raydl.imaging.labels.moving import Moves, as_lazy_image, move_labels
from raydl.imaging.lazy_image import LazyImage
from raydl.imaging.ops import Size
from raydl.transforms.base import BuiltInTransform, FieldNames, Step, as_images, for_each_image

_HOW_TO_GROUP = (
    "A batch must hold only one bucket of ResizeToBucket, so give the loader "
    "sampler=samplers.Grouped(resize.assign(source.aspect_ratios)). If it has that, the ratios are "
    "not those of the decoded images. source.aspect_ratios_of(field) reads them from the files, "
    "and Decode must then keep exif=True."
)


class ResizeToBucket(BuiltInTransform):
    """Scale an image to cover the size that is nearest to its aspect ratio, and crop it to that.

    The size follows from the image as it was decoded, so no step in between changes it. Two fields
    are added, as SDXL is conditioned on them: `original_size`, the (height, width) before any
    `max_side`, and `crop_top_left`, the (top, left) of the crop in the scaled image. After a later
    flip, the corner is that in the flipped image. A tuple sample gets them as its last items.

    Args:
        sizes: The (height, width) of each bucket. No two may have the same aspect ratio.
        crop: "random" or "center".
        field: The first image decides. Others, such as a conditioning image, get the same crop.
            They may have another resolution, but not another aspect ratio.

    Example:
        resize = T.ResizeToBucket([(1024, 1024), (832, 1216), (1216, 832)])
        raydl.Loader(
            photos,
            global_batch_size=64,
            sampler=samplers.Grouped(resize.assign(photos.aspect_ratios)),
            transform=[T.Decode(), resize],
        )
    """

    def __init__(
        self,
        sizes: Sequence[Sequence[int]],
        crop: str = "random",
        interpolation: object = "bilinear",
        *,
        field: FieldNames = "image",
    ) -> None:
        self.sizes = _checked_sizes(sizes)
        self.crop = arguments.choice("crop", crop, ("random", "center"))
        self.interpolation = options.interpolation(interpolation)
        self._fields = Fields(field)
        self._first_field = Fields(self._fields.names[0])
        ratios = np.array([width / height for height, width in self.sizes])
        self._tall_to_wide = np.argsort(ratios)
        ascending = ratios[self._tall_to_wide]
        # At the geometric mean of two buckets, either would crop the same share of an image.
        self._borders = np.sqrt(ascending[:-1] * ascending[1:]).astype(np.float32)

    def assign(self, aspect_ratios: ArrayLike) -> np.ndarray:
        """Returns the place in `sizes` of each image's bucket, given its width over its height.

        It is the bucket that crops the least. A tie goes to the wider one.

        Example:
            resize = T.ResizeToBucket([(512, 512), (384, 640)])
            assert resize.assign([1.0, 16 / 9, 0.5]).tolist() == [0, 1, 0]
        """
        ratios = arguments.vector("aspect_ratios", aspect_ratios)
        if ratios.dtype.kind not in "iuf" or ratios.dtype == np.float16:
            raise ArgumentTypeError(
                f"aspect_ratios must be float32 or float64, not {ratios.dtype} values."
            )
        unusable = np.flatnonzero(~np.isfinite(ratios) | (ratios <= 0))
        if unusable.size:
            raise ArgumentError(
                f"Aspect ratio {unusable[0]} is {ratios[unusable[0]]}, and {unusable.size} of "
                f"{len(ratios)} are not above 0 and finite. Leave those out with source.subset()."
            )
        return self._buckets_of(ratios)

    def _buckets_of(self, ratios: np.ndarray | float) -> np.ndarray:
        # In float32, so that ratios that were stored or computed in it give the same buckets.
        places = self._borders.searchsorted(np.asarray(ratios, np.float32), side="right")
        return np.asarray(self._tall_to_wide[places])

    def _step(self) -> Step:
        random = "draws" if self.crop == "random" else None
        return super()._step()._replace(random=random, fields=self._fields, moves=self._fields)

    def _check(self, fields: Schema) -> Schema:
        pair = schema.Array("int64", (2,))
        return _with_conditions(as_images(self._fields, fields), pair, pair)

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        sample = for_each_image(self._fields, sample, _as_image_unless_label)
        first = self._first_image(sample)
        height, width = first.original_size or first.size
        bucket = self.sizes[self._buckets_of(width / height)]
        scaled = _covering(first.size, bucket)
        resize = ops.Resize(*scaled, self.interpolation, antialias=True)
        window = self._window(scaled, bucket, Draws(key, number))
        first_id = first.image_id or object()
        moves: Moves = {}

        def record(path: Path, image: Tree) -> Tree:
            if is_label(image):  # Naming it beside its image does no harm.
                return image
            _require_the_same_shape(path, image.size, first.size)
            moved = image.then(resize).then(window)
            if image is first:
                moved.image_id = first_id
            if image.image_id:
                moves[image.image_id] = [resize, window]
            return moved

        sample = for_each_image(self._fields, sample, record)
        if moves:
            sample = move_labels(sample, moves)
        corner = CropCorner(np.array([window.top, window.left]), first_id, bucket, whole=scaled)
        return _with_conditions(sample, np.array([height, width]), corner)

    def _first_image(self, sample: Sample) -> LazyImage:
        found: list[Tree] = []
        for_each_image(self._first_field, sample, lambda _, image: found.append(image))
        if not found:
            raise BadImage("the sample has no image to choose a bucket by")
        return as_lazy_image(found[0])

    def _window(self, scaled: Size, bucket: Size, draws: Draws) -> ops.Crop:
        spare_rows = scaled[0] - bucket[0]
        spare_columns = scaled[1] - bucket[1]
        if self.crop == "center":
            return ops.Crop(round(spare_rows / 2), round(spare_columns / 2), *bucket)
        return ops.Crop(draws.below(spare_rows + 1), draws.below(spare_columns + 1), *bucket)


def as_mixed_buckets(problem: str) -> str:
    """Rewrites the advice about a batch whose images differ in size. Any other problem stays."""
    if found := re.match(r".*has size \S+, but the first has \S+\.", problem):
        return f"{found[0]} {_HOW_TO_GROUP}"
    if "has shape" in problem:  # It may be a mask, or have nothing to do with the images.
        return f"{problem} {_HOW_TO_GROUP}"
    return problem


def _checked_sizes(sizes: object) -> list[Size]:
    given = options.several(sizes)
    if not (given and all(len(options.several(each)) == 2 for each in given)):
        raise ArgumentTypeError(f"sizes must be a list of (height, width), not {sizes!r:.100}.")
    checked = [options.size("sizes", each) for each in given]
    by_ratio: dict[float, Size] = {}
    for height, width in checked:
        if width / height in by_ratio:
            raise ArgumentError(
                f"The sizes {by_ratio[width / height]} and {(height, width)} have the same aspect "
                "ratio, so no image could choose between them. Keep one."
            )
        by_ratio[width / height] = (height, width)
    return checked


def _as_image_unless_label(_: Path, value: Tree) -> Tree:
    return value if is_label(value) else as_lazy_image(value)


def _covering(size: Size, bucket: Size) -> Size:
    """Returns the least size of this shape that covers the bucket, rounded as in `Resize`."""
    height, width = size
    if width * bucket[0] >= height * bucket[1]:
        return bucket[0], width * bucket[0] // height
    return height * bucket[1] // width, bucket[1]


def _require_the_same_shape(path: Path, size: Size, first: Size) -> None:
    """Allows for a pixel of rounding in each side."""
    if abs(size[0] * first[1] - size[1] * first[0]) > sum(size) + sum(first):
        raise BadImage(
            f"{tree.dotted(path)!r} is {size[0]}x{size[1]}, but the image that chooses the bucket "
            f"is {first[0]}x{first[1]}, so no one crop fits both. Give them one aspect ratio, or "
            "leave that field out of ResizeToBucket"
        )


def _with_conditions(sample: Tree, original_size: Tree, crop_top_left: Tree) -> Tree:
    if not isinstance(sample, dict):
        return (*sample, original_size, crop_top_left)
    added = {"original_size": original_size, "crop_top_left": crop_top_left}
    for name in added:
        if name in sample:
            raise LostBinding(f"it would overwrite the field {name!r}. Rename that one first.")
    return sample | added
