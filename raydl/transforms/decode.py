"""The step that opens image files, and binds labels to the images."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raydl.core import arguments, schema, tree
from raydl.core.columns import Columns, PerSample, Row, rows_of
from raydl.core.schema import Leaf, Schema
from raydl.core.tree import Fields, Path, Sample, Tree
from raydl.errors import ArgumentError, BadImage
from raydl.imaging import encoded, ops, options
from raydl.imaging.labels import unbound
from raydl.imaging.labels.auto_binding import auto_bind_to
from raydl.imaging.labels.binding import Binding, MaskFill, Names
from raydl.imaging.labels.bound_field import ImageRef, ReturnedImage
from raydl.imaging.labels.moving import Moves, id_of_returned, move_labels
from raydl.imaging.lazy_image import LazyImage, image_kind, is_no_images
from raydl.imaging.stacked import with_images_unstacked
from raydl.transforms.base import BuiltInTransform, FieldNames, Step, for_each_image, for_each_leaf
from raydl.transforms.internal import files, image_files
from raydl.transforms.internal.context import TransformContext

_TO_UPRIGHT: dict[int, tuple[ops.Geometric, ...]] = {
    2: (ops.Flip(True, False),),
    3: (ops.Flip(True, True),),
    4: (ops.Flip(False, True),),
    5: (ops.Transpose(),),
    6: (ops.Transpose(), ops.Flip(True, False)),
    7: (ops.Transpose(), ops.Flip(True, True)),
    8: (ops.Transpose(), ops.Flip(False, True)),
}
_GREY = ("grey", "gray")
_HOLDS_A_STRING = "it holds a string. For a path, use Decode(root=...) or sources.File."


class _Decoded(NamedTuple):
    image: LazyImage
    label_size: ops.Size  # The size of the image that its labels refer to.
    label_moves: list[ops.Geometric]  # What takes the labels from there to `image`.


class Decode(BuiltInTransform):
    """Decode image files to uint8 pixels. Only the region that later steps keep is really decoded.

    It also takes Pillow images and arrays, and lists of any depth. The fields named below lie
    beside each image, in its stored pixels (`Coco` says so if they are not), and from here on
    follow it through every geometric step.

    Args:
        mode: "RGB", "BGR", "RGBA" or "L" (grey).
        exif: Whether to turn photos upright as their EXIF orientation says.
        max_side: A larger image is halved until its longer side is at most this. A JPEG is then
            never decoded at its full size, which is several times faster.
        boxes: Shape (N, 4), in `box_format`.
        box_format: "xyxy", "xywh", "cxcywh" or "yxyx", in pixels. With "normalized_" in front, as
            in YOLO's "normalized_cxcywh", they are shares of the image's width and height.
        per_box: Fields with an entry for each box, which `SanitizeBoundingBoxes` drops with it.
        masks: Shape (H, W) or (N, H, W), or a PNG of labels.
        keypoints: Shape (..., 2), or more columns that stay as they are.
        keypoint_format: "xy", in pixels, or "normalized_xy".
        intrinsics: Camera or projection matrices: 3x3, 3x4 or 4x4.
        mask_fill: The label of the pixels that a step adds to a mask, such as 255 for "ignore".
            A dict gives each mask its own, as in `{"segments": 255, "depth": math.nan}`.
        flip_pairs: Numbers of keypoints that swap in a mirror, such as the left and right eye.
        dtype: "uint16" keeps the 16 bits of a file, and scales 8 up to them.
        max_pixels: A file whose header claims more is a bad sample, and is not decoded.
        root: With it, a string is an image's path or URI. Relative ones lie in this folder or URI.
        background: The colour that shows through transparent pixels, such as 255 for white. By
            default the alpha channel is dropped, as in Pillow's `convert`.

    Example:
        T.Decode(boxes="boxes", per_box=["labels"], intrinsics="K")
    """

    def __init__(
        self,
        field: FieldNames = "image",
        mode: str = "RGB",
        exif: bool = True,
        max_side: int | None = None,
        *,
        boxes: str | None = None,
        box_format: str = "xyxy",
        per_box: Names = (),
        masks: Names = None,
        keypoints: Names = None,
        keypoint_format: str = "xy",
        intrinsics: Names = None,
        mask_fill: MaskFill = 0,
        flip_pairs: Sequence[tuple[int, int]] | None = None,
        dtype: object = "uint8",
        max_pixels: int = encoded.MAX_PIXELS,
        root: image_files.Root = None,
        background: int | Sequence[int] | None = None,
    ) -> None:
        self.field = Fields(field)
        self._files = Fields([*self.field.names, *arguments.names("masks", masks or ())])
        if str(mode).lower() in _GREY:
            mode = "L"
        self.mode = arguments.choice("mode", mode, encoded.CHANNELS)
        self.exif = arguments.flag("exif", exif)
        self.max_side = arguments.optional_integer("max_side", max_side, 1)
        self._max_pixels = arguments.integer("max_pixels", max_pixels, 1)
        self._binding = Binding.named(
            boxes,
            box_format,
            per_box,
            masks,
            keypoints,
            intrinsics,
            mask_fill,
            flip_pairs,
            keypoint_format,
        )
        dtype = arguments.choice("dtype", schema.dtype_name(dtype), ("uint8", "uint16"))
        if dtype == "uint16" and (self.max_side or self.mode == "RGBA"):
            raise ArgumentError('dtype="uint16" works with neither max_side nor mode="RGBA".')
        self._kind = schema.Image(encoded.CHANNELS[self.mode], dtype)
        self._root = image_files.as_root("root", root)
        self._background = None if background is None else _colour(background)

    @property
    def _keeps_clips(self) -> bool:
        """Whether it has nothing to do to a source's lazy clip, whose frames are uint8 RGB."""
        return self._kind == schema.Image(3) and not (self.max_side or self._binding)

    def _step(self) -> Step:
        step = super()._step()
        if self._binding:  # Labels are bound sample by sample.
            step = step._replace(record_on_columns=None)
        return step._replace(binds=bool(self._binding), needs_the_cpu=self._kind.dtype != "uint8")

    def _check(self, fields: Schema) -> Schema:
        def decoded(_: Path, leaf: Leaf) -> Tree:
            if is_no_images(leaf):
                return [self._kind]
            if leaf in (schema.BYTES, schema.UNKNOWN):
                return replace(self._kind, may_be_several=leaf == schema.UNKNOWN)
            if leaf == schema.TEXT:
                if self._root is None:
                    raise ArgumentError(_HOLDS_A_STRING)
                return self._kind
            return schema.Image(self._kind.channels, image_kind(leaf).dtype)

        fields = with_images_unstacked(self.field, self._unwrapped(fields))
        fields = for_each_leaf(self.field, fields, decoded)
        return self._binding.check(fields, self._paths(fields))

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        if self._root is not None:
            samples = [context.attempt(self._with_files, sample) for sample in samples]
        results = super()._run(files.read(samples, self._files), context)
        return files.naming_files(samples, results)

    def _with_files(self, sample: Sample) -> Sample:
        return self.field.replace(sample, lambda _, part: image_files.with_files(part, self._root))

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        moves: Moves = {}
        images: dict[Path, ImageRef] = {}

        def decode(path: Path, value: object) -> LazyImage:
            image_id: Hashable
            if isinstance(value, ReturnedImage):  # A Map has encoded it again, and it has labels.
                image, label_size, label_moves = self._decode(value.value)
                image_id = id_of_returned(value, label_size)
            else:
                image, label_size, label_moves = self._decode(value)
                image_id = object()
            if self._binding or isinstance(value, ReturnedImage):
                image.image_id = image_id
            to_upright = tuple(op for op in label_moves if not isinstance(op, ops.Shrink))
            images[path] = ImageRef(image_id, label_size, to_upright)
            moves[image_id] = label_moves
            return image

        sample = for_each_image(self.field, self._unwrapped(sample), decode)
        sample = self._binding.bind(sample, self._paths(sample), images)
        if not any(moves.values()):
            return sample
        if unbound.may_hold_labels([sample]):
            sample = auto_bind_to(sample, images)
        return move_labels(sample, moves)

    def _record_on_columns(self, columns: Columns, context: TransformContext) -> Columns:
        def decoded(_: Path, column: Tree) -> PerSample:
            values = rows_of(column, len(columns))
            if self._root is not None:
                values = image_files.with_files(values, self._root)
            values = files.read_all(values)
            return PerSample([self._decode(value).image for value in values])

        return Columns(
            for_each_leaf(self.field, self._unwrapped(columns.fields), decoded), len(columns)
        )

    def _decode(self, value: object) -> _Decoded:
        image, orientation = self._open(value)
        size = image.size
        to_upright = _TO_UPRIGHT.get(orientation, ())
        moves: list[ops.Geometric] = []
        shrink = self._shrink(size)
        if shrink:
            image = image.shrunk(shrink)
            moves.append(shrink)
        if self.exif:
            for op in to_upright:
                image = image.then(op)
                moves.append(op)
        if not isinstance(value, encoded.LabelledUpright):
            return _Decoded(image, size, moves)

        for op in to_upright:
            size = op.output_size(size)
        if self.exif and not shrink:
            return _Decoded(image, size, [])
        to_stored = reversed(to_upright)  # Each of these operations undoes itself.
        return _Decoded(image, size, [*to_stored, *moves])

    def _shrink(self, size: ops.Size) -> ops.Shrink | None:
        if self.max_side is None or max(size) <= self.max_side:
            return None
        return ops.Shrink(size, 1 << ((max(size) - 1) // self.max_side).bit_length())

    def _open(self, value: Tree) -> tuple[LazyImage, int]:
        """Returns the image as it is stored, and its EXIF orientation."""
        if isinstance(value, bytes | bytearray | memoryview):
            file = encoded.read_header(bytes(value))
            if self._kind.dtype != file.dtype:
                file = file._replace(dtype=self._kind.dtype)
            encoded.check_pixel_count(file.size, self._max_pixels)
            if not self._shows_background(file):
                return LazyImage(file, self.mode, file.size, self._kind), file.orientation
            whole = ops.Crop(0, 0, *file.size)
            rgba = encoded.decode_with_pillow(file._replace(dtype="uint8"), "RGBA", whole)
            return self._on_background(rgba), file.orientation
        if value is None or isinstance(value, str | list):  # Such a list is one value of a tree.
            items = [None] if value is None else image_files.flattened(value)
            if any(isinstance(item, str) for item in items):
                raise ArgumentError(_HOLDS_A_STRING)
            if any(item is None for item in items):
                raise BadImage("the image is missing (null)")
        if isinstance(value, LazyImage):
            if value.is_clip and self._keeps_clips and not value.image_id:
                return value, 1
            raise ArgumentError("it is decoded already.")
        orientation = 1
        if schema.is_pillow_image(value):
            encoded.check_pixel_count((value.height, value.width), self._max_pixels)
            orientation = encoded.orientation_of(value)
        else:
            image = LazyImage.of(value)
            if image.origin_mode == self.mode:
                return image, orientation
            if image.kind.dtype != "uint8" or not image.origin_mode:
                raise ArgumentError(f"it holds {image.kind}, which cannot become {self.mode}.")
            value = encoded.as_pillow_image(np.asarray(image.origin))
        if self._background and value.has_transparency_data:
            return self._on_background(encoded.pillow_pixels(value, "RGBA")), orientation
        return self._converted(value), orientation

    def _shows_background(self, file: encoded.Encoded) -> bool:
        if self._background is None or file.height_at:  # A JPEG is opaque.
            return False
        return encoded.open_image(file.data).has_transparency_data

    def _on_background(self, rgba: np.ndarray) -> LazyImage:
        assert self._background
        return self._converted(encoded.on_background(rgba, self._background))

    def _converted(self, pillow_image: Tree) -> LazyImage:
        pixels = encoded.pillow_pixels(pillow_image, self.mode, self._kind.dtype)
        size = (pixels.shape[0], pixels.shape[1])
        return LazyImage(pixels, self.mode, size, self._kind)

    def _unwrapped(self, sample: Tree) -> Tree:
        return self.field.replace(sample, lambda _, part: _unwrapped(part))

    def _paths(self, sample: Tree) -> list[Path]:
        """Returns the paths of the fields that labels are to be bound to."""
        paths: list[Path] = []
        if self._binding:
            self.field.replace(sample, lambda path, _: paths.append(path))
        return paths


def _colour(background: object) -> tuple[int, ...]:
    values = [arguments.integer("background", each) for each in options.several(background)]
    if len(values) not in (1, 3) or max(values) > 255:
        raise ArgumentError(f"background must be one or three numbers up to 255, not {values}.")
    return tuple(values * (3 // len(values)))


def _unwrapped(part: Tree) -> Tree:
    """Hugging Face's undecoded images may also stand in a list."""
    part = encoded.unwrapped(part)
    if not tree.is_branch(part):
        return part
    return tree.rebuild(part, [_unwrapped(child) for _, child in tree.children(part)])
