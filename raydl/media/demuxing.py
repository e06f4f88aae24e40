"""Opens a container, and nothing that it refers to."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

import av
from av.container import InputContainer
from av.stream import Stream

from raydl.errors import BadMedia
from raydl.media import MAX_FRAME_PIXELS, Content
from raydl.media.framing import check_length

# Playlists, DASH manifests and concat scripts have demuxers of their own, which are not here.
_VIDEO_FORMATS = (
    "mov,matroska,avi,mpeg,mpegts,flv,live_flv,asf,mxf,nut,dv,gif,ivf,yuv4mpegpipe,h264,hevc,"
    "m4v,mpegvideo"
)
_AUDIO_FORMATS = "wav,w64,aiff,caf,au,nistsphere,flac,wv,tta,mp3,ogg,aac,ac3,eac3"
_FORMATS = f"{_VIDEO_FORMATS},{_AUDIO_FORMATS}"
# Before PyAV 19, a tag that is not UTF-8 would make the whole file unreadable.
_ANY_TAGS: dict[str, Any] = {}
if int(av.__version__.partition(".")[0]) < 19:
    _ANY_TAGS["metadata_errors"] = "replace"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_READ_AHEAD = (32 << 10, 4 << 20)  # It doubles for as long as reading goes straight on.


class ContentFile(io.RawIOBase):
    """FFmpeg takes any error for damage or the file's end, so a storage error is kept for later."""

    def __init__(self, content: Content, size: int | None = None) -> None:
        """With a `size`, the file seems to end there."""
        self.content = content
        self.size = len(content) if size is None else size
        self.error: Exception | None = None
        self.blank: Sequence[range] = ()  # These parts read as zeros, and are not fetched.
        self._position = 0
        self._held_at = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self.size)[whence] + offset, 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        if blank := next((part for part in self.blank if start in part), None):
            data = bytes(min(size, blank.stop - start))
        else:
            data = self.at(start, size)
        self._position += len(data)
        return data

    def at(self, start: int, size: int) -> bytes:
        stop = min(start + size, self.size)
        if isinstance(self.content, bytes):
            return self.content[start:stop]
        if start < stop and (start < self._held_at or stop > self._held_at + len(self._held)):
            self._fetch(start, stop)
        if self.error or start >= stop:
            return b""
        return self._held[start - self._held_at : stop - self._held_at]

    def _fetch(self, start: int, stop: int) -> None:
        if self.error:
            return
        ahead, most = _READ_AHEAD
        if self._held_at <= start <= self._held_at + len(self._held):
            ahead = min(max(2 * len(self._held), ahead), most)
        try:
            self._held = self.content[start : min(max(stop, start + ahead), self.size)]
            self._held_at = start
        except Exception as error:
            self.error = error


@contextlib.contextmanager
def demuxed(
    content: Content, max_pixels: int = MAX_FRAME_PIXELS, size: int | None = None
) -> Iterator[tuple[InputContainer, ContentFile]]:
    check_length(content)
    file = ContentFile(content, size)
    options = {"max_pixels": str(max_pixels), "threads": "1"}  # Opening may decode some frames.
    with as_bad_media(file):
        try:
            container = av.open(file, "r", options=options, container_options=_OPTIONS, **_ANY_TAGS)
        except av.FFmpegError as error:
            raise BadMedia(
                "it is no video or audio file in a format that raydl reads, or a damaged one "
                f"({error.strerror}). Playlists and other files that refer to others are never "
                "opened"
            ) from None
        with container:
            yield container, file


def packet_of(data: bytes) -> av.Packet:
    packet = av.Packet(len(data))  # Only memory of FFmpeg's own has the padding that it needs.
    packet.update(data)
    return packet


def packets_in(container: InputContainer, stream: Stream) -> Iterator[av.Packet]:
    """Yields a stream's packets, and then an empty one that drains a decoder."""
    # After those, PyAV may or may not trip over a stream that began in mid-file, as in broadcasts.
    with contextlib.suppress(IndexError):
        yield from container.demux(stream)


@contextlib.contextmanager
def as_bad_media(file: ContentFile | None = None) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:  # Even its MemoryError, which absurd sizes cause.
        raise BadMedia(f"it is damaged ({error.strerror})") from None
    finally:
        if file and file.error:
            raise file.error from None
