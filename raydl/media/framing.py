"""Reads just the outermost lengths of a container, since FFmpeg plays a cut file up to the cut."""

import struct
from collections.abc import Iterator

from raydl.errors import BadMedia
from raydl.media import Content

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_NO_VIDEO_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"mif1", b"M4A ", b"M4B ")
_WHOLE_BOXES = (b"moov", b"moof", b"mdat")
_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_OGG_HEADER, _LARGEST_OGG_PAGE, _OGG_LAST_PAGE = 27, 65307, 4
_UNKNOWN_RIFF_SIZE = 0x7FFF0000  # A program that writes to a pipe claims about 2 or 4 GiB.
_MOST_BOXES = 100_000


def is_video(file: bytes) -> bool:
    """By its start. AVIF, HEIC and M4A files have the boxes of an MP4 too."""
    is_movie = file[4:8] in _FIRST_BOXES and file[8:12] not in _NO_VIDEO_BRANDS
    return is_movie or file[:4] == _EBML or (file[:4], file[8:12]) == (b"RIFF", b"AVI ")


def check_length(content: Content) -> None:
    if not len(content):
        raise BadMedia("the file is empty")
    head = content[:256]
    if head[:4] == b"RIFF" and (size := int.from_bytes(head[4:8], "little")) < _UNKNOWN_RIFF_SIZE:
        _require(content, size - 1)  # Writers disagree on whether the header and a pad byte count.
    elif head[:4] == b"FORM":
        _require(content, int.from_bytes(head[4:8]))
    elif head[:4] == _EBML and (at := head.find(_SEGMENT) + 4) > 4 and at + 8 <= len(head):
        width = min(9 - head[at].bit_length(), 8)
        unknown = (1 << 7 * width) - 1
        if (size := int.from_bytes(head[at : at + width]) & unknown) != unknown:
            _require(content, at + width + size)
    elif head[:4] == b"OggS" and not _has_last_page(content[-_LARGEST_OGG_PAGE:]):
        raise BadMedia("the file is cut off: its last Ogg page is missing")
    elif head[4:8] in _FIRST_BOXES:
        sample_data(content)


def sample_data(content: Content) -> list[range]:
    """Where the `mdat` boxes of an MP4 or MOV file hold their bytes."""
    found = []
    for kind, body in _boxes(content):
        if kind in _WHOLE_BOXES:
            _require(content, body.stop)
        if kind == b"mdat":
            found.append(body)
        if kind == b"moof":  # A request for each fragment would cost more than it saves.
            break
    return found


def _boxes(content: Content) -> Iterator[tuple[bytes, range]]:
    at = 0
    for _ in range(_MOST_BOXES):
        if len(header := content[at : at + 16]) < 16:
            return
        size, kind, long_size = struct.unpack(">I4sQ", header)
        body = at + (16 if size == 1 else 8)
        at += long_size if size == 1 else size or len(content) - at
        if at < body:
            return
        yield kind, range(body, at)


def _has_last_page(tail: bytes) -> bool:
    at = tail.rfind(b"OggS\0")
    if at < 0 or at + _OGG_HEADER > len(tail):
        return False
    table = at + _OGG_HEADER
    body = table + tail[table - 1]
    return bool(tail[at + 5] & _OGG_LAST_PAGE) and body + sum(tail[table:body]) <= len(tail)


def _require(content: Content, size: int) -> None:
    if size > len(content):
        raise BadMedia(f"the file is cut off: it has {len(content):,} of {size:,} bytes")
