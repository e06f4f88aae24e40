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
_FLV = b"FLV\x01"
_FLV_FILE_SIZE = b"\x00\x08filesize\x00"
_MXF = bytes.fromhex("060e2b34020501010d0102010102")
_ASF = bytes.fromhex("3026b2758e66cf11")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf11")
_MPEG_PACK = b"\x00\x00\x01\xba"
_UNKNOWN_64_BIT_SIZE = 1 << 62
_HEAD = 4096
_CAF_CHUNK = struct.Struct(">4sQ")
ID3V1_SIZE = 128
_APE_FOOTER = struct.Struct("<8s4xI4xI8x")  # Its mark, the tag's size, and flags.
_APE_HAS_HEADER = 1 << 31


def is_video(file: bytes) -> bool:
    """By its start. AVIF, HEIC and M4A files have the boxes of an MP4 too."""
    is_movie = file[4:8] in _FIRST_BOXES and file[8:12] not in _NO_VIDEO_BRANDS
    is_avi = file[:4] == b"RIFF" and file[8:12] == b"AVI "
    return is_movie or is_avi or file.startswith((_EBML, _FLV, _MXF, _MPEG_PACK))


def end_of_sound(content: Content, head: bytes) -> int:
    """Returns where the APE tag of an MP3 or AAC file begins, or else the file's size.

    FFmpeg would look for frames in the tag, and a cover picture has bytes that pass for some.
    """
    if not head.startswith((b"ID3", b"\xff")):
        return len(content)
    end = len(content)
    tail = content[-(_APE_FOOTER.size + ID3V1_SIZE) :]
    if tail[-ID3V1_SIZE:].startswith(b"TAG"):
        end -= ID3V1_SIZE
        tail = tail[:-ID3V1_SIZE]
    footer = tail[-_APE_FOOTER.size :]
    if len(footer) < _APE_FOOTER.size or not footer.startswith(b"APETAGEX"):
        return len(content)
    _, size, flags = _APE_FOOTER.unpack(footer)
    if flags & _APE_HAS_HEADER:
        size += _APE_FOOTER.size
    return end - size if size < end else len(content)


def check_length(content: Content) -> None:
    if not len(content):
        raise BadMedia("the file is empty")
    head = content[:_HEAD]
    if head[:4] == b"RIFF" and (size := int.from_bytes(head[4:8], "little")) < _UNKNOWN_RIFF_SIZE:
        _require(content, size - 1)  # Writers disagree on whether the header and a pad byte count.
    elif head[:4] == b"FORM":
        _require(content, int.from_bytes(head[4:8], "big"))
    elif head[:4] == _EBML and (at := head.find(_SEGMENT) + 4) > 4 and at + 8 <= len(head):
        width = min(9 - head[at].bit_length(), 8)
        unknown = (1 << 7 * width) - 1
        if (size := int.from_bytes(head[at : at + width], "big") & unknown) != unknown:
            _require(content, at + width + size)
    elif head[:4] == b"OggS" and not _has_last_page(content[-_LARGEST_OGG_PAGE:]):
        raise BadMedia("the file is cut off: its last Ogg page is missing")
    elif head[4:8] in _FIRST_BOXES:
        sample_data(content)
    elif (size := _stated_size(head)) < _UNKNOWN_64_BIT_SIZE:
        _require(content, size)


def _stated_size(head: bytes) -> int:
    """Returns the least size that a header asks for. A writer that cannot seek leaves it 0."""
    if head.startswith(b"RF64") and head[12:16] == b"ds64":
        return int.from_bytes(head[20:28], "little")
    if head.startswith(b"riff"):  # Wave64. Writers disagree on whether its padding counts.
        return int.from_bytes(head[16:24], "little") - 7
    if head.startswith(b"caff"):
        return _end_of_caf_data(head)
    if head.startswith(_ASF) and _ASF_FILE_PROPERTIES in head:
        at = head.index(_ASF_FILE_PROPERTIES) + 40
        return int.from_bytes(head[at : at + 8], "little")
    if head.startswith(_FLV) and _FLV_FILE_SIZE in head[:-8]:
        (size,) = struct.unpack_from(">d", head, head.index(_FLV_FILE_SIZE) + len(_FLV_FILE_SIZE))
        return int(size) if 0 < size < _UNKNOWN_64_BIT_SIZE else 0
    if head.startswith(_MXF) and len(head) > 16:
        length_bytes = head[16] - 0x80 if head[16] > 0x80 else 0
        at = 17 + length_bytes + 24  # Where the header says that the footer lies.
        return int.from_bytes(head[at : at + 8], "big")
    return 0


def _end_of_caf_data(head: bytes) -> int:
    at = 8
    while at + _CAF_CHUNK.size <= len(head):
        kind, size = _CAF_CHUNK.unpack_from(head, at)
        at += _CAF_CHUNK.size + size
        if kind == b"data":
            return at
    return 0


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
