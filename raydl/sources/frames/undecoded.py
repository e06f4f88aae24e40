"""Frames that a source has found but not yet decoded, so that a window of them is one clip."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raydl.batching.image_stacking import copy_image
from raydl.core import schema
from raydl.core.columns import Columns, PerSample, Row
from raydl.core.failure import Failure, attempt
from raydl.errors import BadMedia
from raydl.imaging import clips
from raydl.imaging.cache.decoded_frames import FrameCache
from raydl.imaging.lazy_image import LazyImage
from raydl.media import Limits
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.lazy_file import LazyFile
from raydl.storage.listing import File
from raydl.storage.threads import in_parallel

if TYPE_CHECKING:
    from raydl.media.frame_index import FrameIndex
    from raydl.media.video import Clip, ClipDecoder, Decoder, KeptFrames, ToPixels


@dataclass(frozen=True, eq=False)
class StoredVideo:
    file: File
    index: FrameIndex
    max_pixels: int
    to_pixels: ToPixels | None = None  # If its frames are no colours.
    kept: KeptFrames | None = None

    @classmethod
    def opened(
        cls,
        files: Sequence[File],
        limits: Limits,
        context: ReadContext,
        to_pixels: ToPixels | None = None,
    ) -> list[StoredVideo | Failure]:
        """Finds the index of each file, which the reader then keeps for a while."""
        from raydl.media.frame_index import index_of

        frame_cache = FrameCache.current()

        def open_one(file: File) -> StoredVideo | Failure:
            content = LazyFile(Span(file), context.fetcher)
            index = attempt(context.remembered, (file, limits), lambda: index_of(content, limits))
            if isinstance(index, Failure):
                return Failure(BadMedia(f"{file} cannot be read: {index.error}"))
            # The cache holds only uint8. A file that is gone fails when it is decoded.
            kept = None if to_pixels else attempt(frame_cache.of, content, limits.pixels)
            if isinstance(kept, Failure):
                kept = None
            return cls(file, index, limits.pixels, to_pixels, kept)

        if files and files[0].store.is_remote:
            return in_parallel(open_one, files)
        return list(map(open_one, files))

    def clip(self, numbers: Sequence[int], context: ReadContext) -> Clip:
        """Returns these frames, and starts to fetch their bytes."""
        from raydl.media.video import Clip, Video

        content = LazyFile(Span(self.file), context.fetcher)
        video = Video(content, self.index, self.max_pixels, self.to_pixels, self.kept)
        clip = Clip(video, numbers)
        clip.prefetch()
        return clip


@dataclass(frozen=True, slots=True)
class Frame:
    video: StoredVideo
    number: int


@dataclass(frozen=True, slots=True)
class FrameWindow:
    frames: list[Frame]


def decoded(samples: Columns, names: Sequence[str], context: ReadContext) -> Columns:
    """Turns the frames in these fields into arrays, or a window into a lazy clip if it may."""
    if not names:
        return samples
    if isinstance(samples.fields, PerSample):
        return _decoded_rows(samples.rows(), names, context)
    # All fetches start before any frame is decoded.
    fields = {
        name: _Field(column.values, context)
        for name, column in samples.fields.items()
        if name in names and isinstance(column, PerSample)
    }
    columns = {name: field.column(name in context.lazy_fields) for name, field in fields.items()}
    return with_failures_as_rows(Columns(samples.fields | columns, len(samples)), list(columns))


def with_failures_as_rows(samples: Columns, names: Sequence[str]) -> Columns:
    """Makes a bad sample of each row that has a `Failure` in one of these columns."""
    failures: dict[int, Failure] = {}
    for name in reversed(names):
        failures |= Columns(samples.fields[name], len(samples)).failures()
    if not failures:
        return samples
    return Columns.of_rows([failures.get(n, row) for n, row in enumerate(samples.rows())])


def _decoded_rows(rows: list[Row], names: Sequence[str], context: ReadContext) -> Columns:
    fields = {}
    for name in names:
        values = [row.get(name) if isinstance(row, dict) else None for row in rows]
        fields[name] = PerSample(values)
    pixels = decoded(Columns(fields, len(rows)), names, context).rows()

    def with_pixels(row: Row, own: Row) -> Row:
        if isinstance(own, Failure):
            return own
        if not isinstance(row, dict):
            return row
        return row | {name: value for name, value in dict(own).items() if name in row}

    return Columns.of_rows(list(map(with_pixels, rows, pixels)))


class _Field:
    """One field of a batch. A value that is neither a frame nor a window stays as it is."""

    def __init__(self, values: list[object], context: ReadContext) -> None:
        self._values = values
        self._context = context
        self._clips = [_clips_of(value, context) for value in values]

    def column(self, may_be_lazy: bool) -> np.ndarray | PerSample:
        rows = range(len(self._values))
        if may_be_lazy and all(isinstance(value, FrameWindow | None) for value in self._values):
            return PerSample([attempt(self._lazy_image, row) for row in rows])
        layout, *others = set(map(_layout, self._values, self._clips))
        if others or layout is None:
            return PerSample([attempt(self._pixels, row) for row in rows])

        stack = self._context.buffers_for_reads.empty((len(rows), *layout), np.uint8)
        by_row = stack.reshape(len(rows), -1, *layout[-3:])
        failures = [attempt(_decode_into, by_row[row], self._clips[row][0]) for row in rows]
        if not any(failures):
            return stack
        return PerSample([failures[row] or stack[row] for row in rows])

    def _lazy_image(self, row: int) -> LazyImage | None:
        own = self._clips[row]
        if len(own) < 2:
            return clips.lazy_image(own[0]) if own else None
        frames = _joined(own).transpose(0, 2, 3, 1)
        return LazyImage(frames, "RGB", own[0].video.index.size, schema.Image(3))

    def _pixels(self, row: int) -> object:
        if not self._clips[row]:
            return self._values[row]
        pixels = _joined(self._clips[row])
        return pixels if isinstance(self._values[row], FrameWindow) else pixels[0]


def _joined(own: list[Clip]) -> np.ndarray:
    if len({clip.video.index.size for clip in own}) > 1:
        raise BadMedia("its window has frames of videos that differ in size")
    return np.concatenate(list(map(_as_array, own)))


def _clips_of(value: object, context: ReadContext) -> list[Clip]:
    """There are several only for a window whose episode goes on in another video."""
    if isinstance(value, Frame):
        value = FrameWindow([value])
    if not isinstance(value, FrameWindow):
        return []
    runs: list[tuple[StoredVideo, list[int]]] = []
    for frame in value.frames:
        if not runs or runs[-1][0] is not frame.video:
            runs.append((frame.video, []))
        runs[-1][1].append(frame.number)
    return [video.clip(numbers, context) for video, numbers in runs]


def _layout(value: object, own: list[Clip]) -> tuple[int, ...] | None:
    """Returns the shape of a value that can be decoded straight into its batch."""
    if len(own) != 1 or own[0].video.to_pixels:
        return None
    shape = (3, *own[0].video.index.size)
    return (len(own[0]), *shape) if isinstance(value, FrameWindow) else shape


def _as_array(clip: Clip) -> np.ndarray:
    if clip.video.to_pixels:
        return np.stack([clip.video.upright(frame).transpose(2, 0, 1) for frame in clip])
    pixels = np.empty((len(clip), 3, *clip.video.index.size), np.uint8)
    _decode_into(pixels, clip)
    return pixels


def _decode_into(out: np.ndarray, clip: Clip) -> None:
    with clip.decoder() as decoder:
        for place in np.argsort(clip.numbers).tolist():
            decode_frame(decoder, clip.numbers[place], out[place])


def decode_frame(decoder: Decoder | ClipDecoder, number: int, image: np.ndarray) -> None:
    """Writes the upright frame into a CHW array."""
    video = decoder.video
    out = image.transpose(1, 2, 0) if video.is_upright else None
    pixels = decoder.frame(number, out)
    if pixels is not out:
        copy_image(video.upright(pixels).transpose(2, 0, 1), image)
