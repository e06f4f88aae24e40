"""Finds the size that `Decode` will give an image file, and reads as little of it as it can."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from raydl.errors import BadImage
from raydl.imaging import encoded
from raydl.imaging.jpeg.structure import START
from raydl.imaging.ops import Size

_LOCAL_BLOCK = 4 << 10
_REMOTE_BLOCK = 32 << 10  # A request costs more than this many bytes do.
_GROWTH = 4
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_PNG_CHUNK_OVERHEAD = 12
_MOST_CHUNKS = 64  # It is quicker to read a file that needs more steps whole.
_WEBP_HAS_METADATA = 0b1100


class Sliceable(Protocol):
    """A file's bytes, which are read when they are sliced."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> bytes: ...


class _Irregular(Exception):
    """Only the whole file can tell its size, or that it has none."""


class _Chunk(NamedTuple):
    kind: bytes
    start: int  # Of its content.
    stop: int


def upright_size(file: Sliceable, is_remote: bool = False) -> Size:
    """Returns the height and width after the EXIF turn. Raises `BadImage` if there are none."""
    blocks = _Blocks(file, _REMOTE_BLOCK if is_remote else _LOCAL_BLOCK)
    start = blocks[:12]
    try:
        if start.startswith(START):
            return _of_jpeg(blocks)
        if start.startswith(_PNG[:4]):
            return _of_png(blocks)
        if start.startswith(b"RIFF") and start.endswith(b"WEBP"):
            return _of_webp(blocks)
    except (_Irregular, BadImage, struct.error):
        header = encoded.read_header(blocks[:])
        return turned(header.size, header.orientation)
    return _by_pillow(blocks)


def turned(size: Size, orientation: int) -> Size:
    height, width = size
    return (width, height) if orientation >= 5 else size


class _Blocks:
    """Reads a file in blocks, and keeps the latest one."""

    def __init__(self, file: Sliceable, least: int) -> None:
        self.least = least
        self._file = file
        self._length = len(file)
        self._start = 0
        self._held = b""

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._length)
        if start >= stop:
            return b""
        if not self._start <= start <= self._start + len(self._held):
            self._start = start
            self._held = b""
        end = self._start + len(self._held)
        if stop > end:
            self._held += self._file[end : max(stop, end + self.least)]
        return self._held[start - self._start : stop - self._start]


def _of_jpeg(file: _Blocks) -> Size:
    """Profiles and thumbnails of any length may come before the size."""
    length = file.least
    while length < len(file):
        if header := encoded.header_of_jpeg(file[:length]):
            return turned(header.size, header.orientation)
        length *= _GROWTH
    raise _Irregular


def _of_png(file: _Blocks) -> Size:
    kind, width, height = struct.unpack(">4sII", file[12:24])
    if kind != b"IHDR" or not (width and height):
        raise _Irregular
    before, pixels = _png_metadata(file, len(_PNG), until=b"IDAT")
    after, _ = _png_metadata(file, _late_pixel_chunk(file, pixels), until=b"IEND")
    if not (before or after):
        return height, width
    # Pillow finds an orientation only by decoding, so it gets the same metadata around one pixel.
    parts = [
        _PNG,
        _png_chunk(b"IHDR", struct.pack(">IIB4x", 1, 1, 8)),
        before,
        _png_chunk(b"IDAT", zlib.compress(bytes(2))),
        after,
        _png_chunk(b"IEND", b""),
    ]
    return turned((height, width), encoded.read_header(b"".join(parts)).orientation)


def _png_metadata(file: _Blocks, at: int, until: bytes) -> tuple[bytes, _Chunk]:
    """Returns the chunks that may hold an orientation, and the first chunk of the kind `until`."""
    found = b""
    for _ in range(_MOST_CHUNKS):
        length, kind = struct.unpack(">I4s", file[at : at + 8])
        if kind == until:
            return found, _Chunk(kind, at + 8, at + 8 + length)
        following = at + length + _PNG_CHUNK_OVERHEAD
        if kind in _PNG_METADATA:
            found += file[at:following]
        at = following
    raise _Irregular


def _late_pixel_chunk(file: _Blocks, first: _Chunk) -> int:
    """Returns where the last chunk of pixels starts if all are equally long, or else the first."""
    start = first.start - 8
    stride = first.stop - first.start + _PNG_CHUNK_OVERHEAD
    most_before = (len(file) - start - 2 * _PNG_CHUNK_OVERHEAD) // stride
    for count in (most_before, most_before - 1):  # Metadata may be longer than a last, short one.
        at = start + count * stride
        if count > 0 and file[at + 4 : at + 8] == b"IDAT":
            return at
    return start


def _png_chunk(kind: bytes, content: bytes) -> bytes:
    return (
        struct.pack(">I", len(content))
        + kind
        + content
        + struct.pack(">I", zlib.crc32(kind + content))
    )


def _of_webp(file: _Blocks) -> Size:
    """Pillow would read all of it."""
    kind, content = struct.unpack("4s4x10s", file[12:30])
    if kind == b"VP8 " and content[3:6] == b"\x9d\x01\x2a":
        width, height = (side & 0x3FFF for side in struct.unpack("<6xHH", content))
        if width and height:
            return height, width
    elif kind == b"VP8L" and content[0] == 0x2F:
        bits = int.from_bytes(content[1:5], "little")
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    elif kind == b"VP8X":
        width = int.from_bytes(content[4:7], "little") + 1
        height = int.from_bytes(content[7:10], "little") + 1
        if content[0] & _WEBP_HAS_METADATA:
            return turned((height, width), _webp_orientation(file, flags=content[0]))
        return height, width
    raise _Irregular


def _webp_orientation(file: _Blocks, flags: int) -> int:
    from PIL import Image

    wanted = {b"EXIF": "exif"} if flags & 0b1000 else {}
    if flags & 0b100:
        wanted[b"XMP "] = "xmp"
    holder = Image.new("L", (1, 1))
    for kind, start, stop in _webp_chunks(file):
        if kind in wanted:
            holder.info.setdefault(wanted[kind], file[start:stop])
    return encoded.orientation_of(holder)


def _webp_chunks(file: _Blocks) -> Iterator[_Chunk]:
    at = 12
    for _ in range(_MOST_CHUNKS):
        if at >= len(file):
            return
        kind, length = struct.unpack("<4sI", file[at : at + 8])
        yield _Chunk(kind, at + 8, at + 8 + length)
        at += 8 + length + length % 2
    raise _Irregular


def _by_pillow(file: _Blocks) -> Size:
    stream = _Stream(file)
    try:
        image = encoded.open_stream(io.BufferedReader(stream, buffer_size=1 << 10))
        return turned(encoded.stored_size(image), encoded.orientation_of(image))
    finally:
        if stream.error:  # Pillow takes trouble with the storage for damage.
            raise stream.error


class _Stream(io.RawIOBase):
    def __init__(self, file: _Blocks) -> None:
        self.error: Exception | None = None
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, len(self._file))[whence] + offset, 0)
        return self._position

    def readall(self) -> bytes:
        return self._take(len(self._file))

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, count: int) -> bytes:
        try:
            data = self._file[self._position : self._position + count]
        except Exception as error:
            self.error = error
            raise
        self._position += len(data)
        return data
