"""`DecodeVideo` cuts a clip from each video. Its frames are decoded when it is rendered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raydl import media
from raydl.core import arguments, schema, tree
from raydl.core.columns import Row
from raydl.core.randomness import Draws
from raydl.core.schema import Leaf, Schema
from raydl.core.tree import Fields, Path, Sample, Tree
from raydl.errors import ArgumentError, BadMedia
from raydl.imaging import clips, encoded
from raydl.imaging.cache.decoded_frames import FrameCache
from raydl.imaging.labels.binding import Binding, MaskFill, Names
from raydl.imaging.labels.bound_field import ImageRef
from raydl.imaging.lazy_image import LazyImage, is_no_images
from raydl.transforms.base import BuiltInTransform, FieldNames, Step, for_each_image, for_each_leaf
from raydl.transforms.internal import files
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.media import Start, content_of, decode_each, require_a_file

# A time so little before a frame's means that frame, since containers round to milliseconds.
_ROUNDING_SECONDS = 0.002


class _Cut(NamedTuple):
    """The frames that a clip takes from one video."""

    numbers: list[int]
    is_pad: np.ndarray
    video_length: int


class DecodeVideo(BuiltInTransform):
    """Video files to upright RGB clips of shape (T, C, H, W). Needs `raydl[video]`.

    Only the bytes from the keyframe before the clip to its end are read. Later image transforms
    apply one draw to all frames. Boxes, masks, keypoints and cameras are named as in `Decode`,
    in the pixels of the upright video.

    Args:
        frames: The clip's length. A video that ends sooner repeats its last frame.
        stride: The distance between two frames of the clip.
        start: The first frame: "random", "center", its number, or a field that holds its number.
            A negative one counts from the end: `start=-16` gives the last 16 frames.
        start_seconds: In the place of `start`, a time or a field that holds one. The clip begins
            with the frame that is shown so long after the first, or if negative, before the end.
        allow_negative: A negative start in a field counts from the end too. Otherwise it makes a
            bad sample, since it more often stands for a start that is unknown.
        is_pad: Add the field `<field>_is_pad` of shape (T,), which is True at the repeats.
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
        start_seconds: str | float | None = None,
        allow_negative: bool = False,
        is_pad: bool = False,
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
        if start_seconds is None:
            self.start = Start("start", start, "frames", allow_negative)
        elif start == "random":
            self.start = Start("start_seconds", start_seconds, "seconds", allow_negative)
        else:
            raise ArgumentError("Give either start, in frames, or start_seconds.")
        self._adds_is_pad = arguments.flag("is_pad", is_pad)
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
        if self._adds_is_pad:
            fields = self._with_is_pad(fields, lambda _: schema.Array("bool", (self.frames,)))
        if self._per_frame:
            fields = Fields(list(self._per_frame)).replace(fields, lambda *_: schema.UNKNOWN)
        return self._binding.check(fields, paths)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        if self._masks:
            samples = files.read(samples, self._masks)
        decode = partial(self._with_clips, number=context.number, cache=FrameCache.current())
        return decode_each(decode, samples, self.field, context)

    def _with_clips(self, sample: Sample, key: int, number: int, cache: FrameCache) -> Sample:
        from raydl.media.video import Clip, Video

        image_refs: dict[Path, ImageRef] = {}
        times: dict[Path, np.ndarray] = {}

        def opened(path: Path, value: object) -> Video:
            content = content_of(value)
            video = Video.of(content, self._limits, cache.of(content, self._limits.pixels))
            times[path] = video.index.times
            return video

        def cut(path: Path, video: Video) -> LazyImage:
            clip = Clip(video, cuts[path].numbers)
            clip.prefetch()
            image = clips.lazy_image(clip)
            if self._binding:
                image.image_id = object()
                image_refs[path] = ImageRef(image.image_id, image.size)
            return image

        sample = for_each_image(self.field, self._unwrapped(sample), opened)
        cuts = self._cuts(sample, times, Draws(key, number, "start"))
        sample = for_each_image(self.field, sample, cut)
        if self._adds_is_pad:
            sample = self._with_is_pad(sample, lambda path: cuts[path].is_pad)
        if self._per_frame:
            pick = partial(_entries, list(cuts.values()))
            sample = Fields(list(self._per_frame)).replace(sample, pick)
        return self._binding.bind(sample, list(image_refs), image_refs, self._per_frame)

    def _cuts(
        self, sample: Sample, times: dict[Path, np.ndarray], draws: Draws
    ) -> dict[Path, _Cut]:
        """Several videos of a sample, such as those of its cameras, stay in step."""
        if not times:
            return {}
        if self.start.unit == "seconds" and not self.start.needs_length:
            seconds = self.start.given(sample)
            if seconds < 0:
                seconds = max(min(map(_duration, times.values())) + seconds, 0)
            return {
                path: self._cut_at(_frame_at(seconds, own), len(own), len(own))
                for path, own in times.items()
            }
        shortest = min(map(len, times.values()))
        first = self._first_frame(sample, shortest, draws)
        return {path: self._cut_at(first, shortest, len(own)) for path, own in times.items()}

    def _first_frame(self, sample: Sample, length: int, draws: Draws) -> int:
        if self.start.needs_length:
            span = (self.frames - 1) * self.stride + 1
            return self.start.chosen(length - span, draws)
        start = int(self.start.given(sample))
        if start >= length:
            raise BadMedia(f"the clip starts at frame {start}, but the video has only {length}")
        return max(length + start, 0) if start < 0 else start

    def _cut_at(self, first: int, end: int, video_length: int) -> _Cut:
        wanted = first + self.stride * np.arange(self.frames)
        return _Cut(np.minimum(wanted, end - 1).tolist(), wanted >= end, video_length)

    def _with_is_pad(self, sample: Tree, is_pad_of: Callable[[Path], object]) -> Tree:
        """Puts a mask beside each named field. A list of videos gets a list of masks."""
        parts: dict[Path, Tree] = {}
        self.field.replace(sample, parts.setdefault)

        def mask(path: Path, clip: object) -> object:
            return [] if is_no_images(clip) else is_pad_of(path)

        for path, part in parts.items():
            parent = tree.get(sample, path[:-1])
            name = f"{path[-1]}_is_pad"
            if not isinstance(parent, dict):
                raise ArgumentError(
                    "is_pad needs a field with a name. Rename gives names to tuples."
                )
            if name in parent:
                raise ArgumentError(f"is_pad would overwrite the field {name!r}.")
            masks = tree.map_leaves(part, mask, path)
            sample = tree.with_value(sample, path[:-1], {**parent, name: masks})
        return sample

    def _unwrapped(self, sample: Tree) -> Tree:
        return self.field.replace(sample, lambda _, part: encoded.unwrapped(part))


def _duration(times: np.ndarray) -> float:
    """The last frame is taken to last as long as the one before it."""
    if len(times) < 2:
        return 0.0
    return float(2 * times[-1] - times[-2])


def _frame_at(seconds: float, times: np.ndarray) -> int:
    """Returns the number of the frame that is shown at this time."""
    duration = _duration(times)
    if seconds >= duration and seconds > 0:
        raise BadMedia(f"the clip starts at {seconds:g} s, but the video ends at {duration:.3f} s")
    earlier_by = np.minimum(np.diff(times) / 2, _ROUNDING_SECONDS)
    return int(np.searchsorted(times[1:] - earlier_by, seconds))


def _entries(cuts: list[_Cut], path: Path, values: Any) -> Any:
    is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
    count = len(values) if is_sequence else 0
    fitting = [cut.numbers for cut in cuts if cut.video_length == count]
    if not fitting:
        shortest = min((cut.video_length for cut in cuts), default=0)
        raise ArgumentError(
            f"per_frame field {tree.dotted(path)!r} has {count} entries, but the video has "
            f"{shortest} frames."
        )
    numbers = fitting[0]
    if any(other != numbers for other in fitting):
        raise ArgumentError(
            f"per_frame field {tree.dotted(path)!r} fits several videos, whose clips start at "
            "different frames. Give each video a DecodeVideo of its own."
        )
    return [values[n] for n in numbers] if isinstance(values, list | tuple) else values[numbers]
