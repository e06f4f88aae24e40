"""`DecodeVideo` cuts a clip from each video. Its frames are decoded when it is rendered."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from raydl import media
from raydl.core import arguments, schema, tree
from raydl.core.columns import Row
from raydl.core.randomness import Draws
from raydl.core.schema import Leaf, Schema
from raydl.core.tree import Fields, Path, Sample, Tree
from raydl.errors import ArgumentError, BadMedia
from raydl.imaging import encoded, ops
from raydl.imaging.labels.binding import Binding, MaskFill, Names
from raydl.imaging.labels.bound_field import ImageRef
from raydl.imaging.lazy_image import LazyImage, is_no_images
from raydl.transforms.base import BuiltInTransform, FieldNames, Step, for_each_image, for_each_leaf
from raydl.transforms.internal import files
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.media import Start, content_of, decode_each, require_a_file


class DecodeVideo(BuiltInTransform):
    """Video files to upright RGB clips of shape (T, C, H, W). Needs `raydl[video]`.

    Only the bytes from the keyframe before the clip to its end are read. Later image transforms
    apply one draw to all frames. Boxes, masks, keypoints and cameras are named as in `Decode`,
    in the pixels of the upright video.

    Args:
        frames: The clip's length. A video that ends sooner repeats its last frame.
        stride: The distance between two frames of the clip.
        start: The first frame: "random", "center", its number, or a field that holds its number.
        per_frame: Fields with an entry for each frame of the whole video. The clip's are kept.
        max_pixels: A video with larger frames is a bad sample, and is not decoded.
        max_seconds: So is a longer video.

    Example:
        [T.DecodeVideo(frames=16, stride=4), T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    """

    _random = "clips"
    _needs_the_cpu = True

    def __init__(
        self,
        field: FieldNames = "video",
        frames: int = 16,
        stride: int = 1,
        start: str | int = "random",
        *,
        per_frame: Names = (),
        boxes: str | None = None,
        box_format: str = "xyxy",
        per_box: Names = (),
        masks: Names = None,
        keypoints: Names = None,
        keypoint_format: str = "xy",
        intrinsics: Names = None,
        mask_fill: MaskFill = 0,
        flip_pairs: Sequence[tuple[int, int]] | None = None,
        max_pixels: int = media.MAX_FRAME_PIXELS,
        max_seconds: float = media.MAX_VIDEO_SECONDS,
    ) -> None:
        media.require_pyav("DecodeVideo")
        self.field = Fields(field)
        self.frames = arguments.integer("frames", frames, 1)
        self.stride = arguments.integer("stride", stride, 1)
        self.start = Start(start, in_frames=True)
        self._masks = Fields(masks) if masks else None
        self._per_frame = arguments.names("per_frame", per_frame or ())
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
        self._limits = media.Limits(
            arguments.integer("max_pixels", max_pixels, 1),
            arguments.number("max_seconds", max_seconds, 0),
        )

    def _step(self) -> Step:
        return super()._step()._replace(binds=bool(self._binding))

    def _check(self, fields: Schema) -> Schema | None:
        paths: list[Path] = []

        def decoded(path: Path, leaf: Leaf) -> Tree:
            if is_no_images(leaf):
                return [schema.Image(3, is_clip=True)]
            require_a_file(leaf)
            paths.append(path)
            return schema.Image(3, is_clip=True)

        self.start.check(fields)
        fields = for_each_leaf(self.field, self._unwrapped(fields), decoded)
        if self._per_frame:
            fields = Fields(list(self._per_frame)).replace(fields, lambda *_: schema.UNKNOWN)
        return self._binding.check(fields, paths)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        if self._masks:
            samples = files.read(samples, self._masks)
        decode = partial(self._apply, number=context.number)
        return decode_each(decode, samples, self.field, context)

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        from raydl.media.video import Clip, Video

        image_refs: dict[Path, ImageRef] = {}
        lengths: list[int] = []

        def opened(_: Path, value: object) -> Video:
            video = Video.of(content_of(value), self._limits)
            lengths.append(len(video.index))
            return video

        def cut(path: Path, video: Video) -> LazyImage:
            clip = Clip(video, numbers)
            track = video.index.track
            clip.prefetch()
            image = LazyImage(clip, "RGB", (track.height, track.width), schema.Image(3))
            if track.transposed:
                image = image.then(ops.Transpose())
            if track.horizontal or track.vertical:
                image = image.then(ops.Flip(track.horizontal, track.vertical))
            if self._binding:
                image.image_id = object()
                image_refs[path] = ImageRef(image.image_id, image.size)
            return image

        sample = for_each_image(self.field, self._unwrapped(sample), opened)
        # Several videos of a sample, such as those of its cameras, stay in step.
        numbers = self._numbers(sample, min(lengths, default=1), Draws(key, number, "start"))
        sample = for_each_image(self.field, sample, cut)
        if self._per_frame:
            pick = partial(_entries, numbers, lengths)
            sample = Fields(list(self._per_frame)).replace(sample, pick)
        return self._binding.bind(sample, list(image_refs), image_refs, self._per_frame)

    def _numbers(self, sample: Sample, length: int, draws: Draws) -> list[int]:
        span = (self.frames - 1) * self.stride + 1
        if self.start.needs_length:
            start = self.start.chosen(length - span, draws)
        else:
            start = int(self.start.given(sample))
            if start >= length:
                raise BadMedia(f"the clip starts at frame {start}, but the video has only {length}")
        return [min(n, length - 1) for n in range(start, start + span, self.stride)]

    def _unwrapped(self, sample: Tree) -> Tree:
        return self.field.replace(sample, lambda _, part: encoded.unwrapped(part))


def _entries(numbers: list[int], lengths: list[int], path: Path, values: Any) -> Any:
    is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
    count = len(values) if is_sequence else 0
    if count not in lengths:
        raise ArgumentError(
            f"per_frame field {tree.dotted(path)!r} has {count} entries, but the video has "
            f"{min(lengths)} frames."
        )
    return [values[n] for n in numbers] if isinstance(values, list | tuple) else values[numbers]
