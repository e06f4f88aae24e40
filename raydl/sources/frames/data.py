"""Every frame of some videos, read by decoders that stay open from one step to the next."""

import contextlib
import copy
import uuid
from collections.abc import Collection
from functools import partial

import numpy as np

from raydl.core import fingerprint, schema
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns, PerSample, Row
from raydl.core.failure import Failure, attempt
from raydl.core.schema import Leaf
from raydl.data.base import IndexedData, no_such_column
from raydl.data.chunks import Chunks
from raydl.data.traits import Traits
from raydl.errors import DataError, describe
from raydl.media import Limits
from raydl.media.video import Decoder, Video
from raydl.sources.frames.undecoded import Frame, StoredVideo, decode_frame, with_failures_as_rows
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.lazy_file import LazyFile
from raydl.storage.listing import Listing
from raydl.storage.threads import in_parallel


class FramesData(IndexedData):
    traits = Traits(is_sequential=True, video_fields=("image",), clip_fields=("image",))
    _unwanted: Collection[str | int] | None = None  # It is set in a view for windows.

    def __init__(self, files: Listing, limits: Limits, max_bad_videos: int) -> None:
        files.require_ranges()
        self.files, self._limits, self._token = files, limits, uuid.uuid4().hex
        with contextlib.closing(Fetcher()) as fetcher:
            count = partial(attempt, lambda number: len(self._video(number, fetcher).index))
            counts = in_parallel(count, range(len(files)), "Indexing videos")
        if bad := [number for number, own in enumerate(counts) if isinstance(own, Failure)]:
            first = f"{files[bad[0]]}: {describe(counts[bad[0]].error)}"
            if len(bad) == len(files):
                raise DataError(f"No video can be read. {first}.")
            if len(bad) > max_bad_videos:
                # A loader's max_error_rate would take all frames of a video for one sample.
                raise DataError(
                    f"{len(bad):,} of {len(files):,} videos cannot be read. {first}. `raydl check` "
                    f"lists them. To go on without their frames, pass max_bad_videos={len(bad)}, "
                    'and give the loader on_error="replace".'
                )
        self.lengths = np.array([1 if isinstance(own, Failure) else own for own in counts])
        self._starts = np.cumsum([0, *self.lengths])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"Frames({self.files}, {len(self):,} frames)"

    def fingerprint(self) -> str:
        return f"Frames({self.files.fingerprint()}, lengths #{fingerprint.digest(self.lengths)})"

    def schema(self) -> dict[str, Leaf]:
        number = schema.Array("int64")
        return {"image": schema.Array("uint8", (3, None, None)), "video": number, "frame": number}

    def stored_column(self, name: str) -> np.ndarray | None:
        if name not in self.schema():
            raise no_such_column(name, list(self.schema()))
        videos, frames = self._places(np.arange(len(self)))
        return {"video": videos, "frame": frames}.get(name)

    def chunks(self) -> Chunks:
        return Chunks(self.lengths)

    def listings(self) -> list[Listing]:
        return [self.files]

    def file_starts(self) -> np.ndarray:
        return self._starts

    def file_of(self, index: int) -> str:
        return str(self.files[int(self._places(np.array([index]))[0][0])])

    def for_windows(self, unwanted: Collection[str | int]) -> IndexedData:
        view = copy.copy(self)
        vars(view).update(_unwanted=unwanted)
        return view

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        if self._unwanted is not None:
            return self._undecoded(indices, "image" not in self._unwanted, context)
        pool = context.remembered(self._token, _Decoders)
        stack = _Stack(len(indices), context.buffers_for_reads)
        videos, frames = (numbers.tolist() for numbers in self._places(indices))

        def sample(row: int) -> Row:
            video = videos[row]
            frame = frames[row]
            decoder = pool.nearest(video, frame)
            if decoder is None:
                decoder = pool.add(video, Decoder(self._video(video, context.fetcher)))
            return {"image": stack.decode(decoder, frame, row), "video": video, "frame": frame}

        # In this order, each decoder goes straight on.
        samples = {row: attempt(sample, row) for row in np.argsort(indices).tolist()}
        pool.end_call()
        if stack.is_full:
            numbers = {"video": PerSample(videos), "frame": PerSample(frames)}
            return Columns({"image": stack.array, **numbers}, len(indices))
        return Columns.of_rows([samples[row] for row in range(len(indices))])

    def _undecoded(self, indices: np.ndarray, has_image: bool, context: ReadContext) -> Columns:
        videos, frames = self._places(indices)
        numbers = {"video": videos, "frame": frames}
        if not has_image:
            return Columns(numbers, len(indices))
        needed = np.unique(videos).tolist()
        opened = StoredVideo.opened([self.files[n] for n in needed], self._limits, context)
        by_number = dict(zip(needed, opened, strict=True))
        images: list[Frame | Failure] = []
        for number, frame in zip(videos.tolist(), frames.tolist(), strict=True):
            video = by_number[number]
            images.append(video if isinstance(video, Failure) else Frame(video, frame))
        samples = Columns({"image": PerSample(images), **numbers}, len(indices))
        return with_failures_as_rows(samples, ["image"])

    def _video(self, number: int, fetcher: Fetcher) -> Video:
        return Video.of(LazyFile(Span(self.files[number]), fetcher), self._limits)

    def _places(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        videos = np.searchsorted(self._starts, indices, "right") - 1
        return videos, indices - self._starts[videos]


class _Stack:
    """Lets frames be decoded straight into the batch, if they have the size of the first."""

    def __init__(self, length: int, buffers: BufferPool) -> None:
        self.array: np.ndarray | None = None
        self._length = length
        self._filled = 0
        self._buffers = buffers

    @property
    def is_full(self) -> bool:
        return self.array is not None and self._filled == self._length

    def decode(self, decoder: Decoder, frame: int, row: int) -> np.ndarray:
        """Returns the upright frame as CHW."""
        video = decoder.video
        if self.array is None:
            self.array = self._buffers.empty((self._length, 3, *video.index.size), np.uint8)
        if self.array.shape[2:] != video.index.size:
            return video.upright(decoder.frame(frame)).transpose(2, 0, 1)
        image = self.array[row]
        decode_frame(decoder, frame, image)
        self._filled += 1
        return image


class _Decoders:
    """As many stay open as any one call has used. Several may play parts of one video."""

    def __init__(self) -> None:
        self._by_video: dict[int, list[Decoder]] = {}
        self._by_age: dict[Decoder, int] = {}  # Their videos. The latest comes last.
        self._used: set[Decoder] = set()
        self._most = 1

    def nearest(self, video: int, frame: int) -> Decoder | None:
        """The closest before the frame. One that this call has used only goes straight on."""
        own = self._by_video.get(video, ())
        behind = [each for each in own if each.position <= frame]
        decoder = max(behind, key=lambda each: each.position, default=None)
        if decoder is None or (decoder in self._used and frame - decoder.position > 1):
            return None
        self._used.add(decoder)
        self._by_age[decoder] = self._by_age.pop(decoder)
        return decoder

    def add(self, video: int, decoder: Decoder) -> Decoder:
        self._by_video.setdefault(video, []).append(decoder)
        self._by_age[decoder] = video
        self._used.add(decoder)
        return decoder

    def end_call(self) -> None:
        self._most = max(self._most, len(self._used))
        self._used.clear()
        for decoder in list(self._by_age)[: -self._most]:
            own = self._by_video[video := self._by_age.pop(decoder)]
            own.remove(decoder)
            if not own:
                del self._by_video[video]
            decoder.close()
